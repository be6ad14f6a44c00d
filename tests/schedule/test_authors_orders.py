"""The orders that the authors' code gave for DualPipe, sequence splits, V shapes and vocab-2.

Each record names its repository, commit and path. A pass takes 1, and a whole backward 2.
"""

import gzip
import json
import re

import pytest

import pipesim
from pipesim.graph.tasks import IS_WORK, Kind
from pipesim.schedule.torch_csv import format_schedule
from tests.builders import DATA, direct, only_result

with gzip.open(DATA / "more-orders.jsonl.gz", "rt") as lines:
    RECORDS = [json.loads(line) for line in lines]
RENAMED = {
    "seq1f1b-interleaved": {"name": "seq1f1b"},
    "vocab-2": {"name": "1f1b", "vocab_parallel": True},
}


def replay(record, engine):
    entry = {"name": record["schedule"]} | RENAMED.get(record["schedule"], {})
    entry |= {key: record[key] for key in ("splits", "chunks") if key in record}
    unit = entry.get("splits", 1) * entry.get("chunks", 1 + entry["name"].startswith("v-"))
    costs = dict.fromkeys(("forward", "backward_input", "backward_weight"), unit)
    return only_result(direct(record["pp"], record["microbatches"], entry, **costs), engine)


def cells(result):
    graph = result.timeline.graph
    rows = [[] for _ in range(result.schedule.ranks)]
    for task in graph.tasks((IS_WORK[graph.kind] & (graph.kind != Kind.UPDATE)).nonzero()[0]):
        rows[task.rank].append(str(task))
    return rows


@pytest.mark.parametrize("schedule", sorted({record["schedule"] for record in RECORDS}))
def test_makespans_peaks_and_orders_are_the_authors(schedule):
    for record in RECORDS:
        if record["schedule"] != schedule or record["makespan"] is None:
            continue
        sizes = record["pp"], record["microbatches"], record.get("splits"), record.get("chunks")
        result = replay(record, "fast")
        assert result.step_time_s == record["makespan"], sizes
        assert [rank.peak_in_flight for rank in result.memory] == record["peak_in_flight"], sizes
        if record["pp"] <= 4:
            assert replay(record, "simpy").step_time_s == record["makespan"], sizes
        if schedule == "dualpipe":
            assert format_schedule(result.schedule).split() == list(map(",".join, record["orders"]))
        elif not schedule.startswith("v-"):
            surplus = ".0" * (record.get("splits") == 1)
            orders = [[cell.removesuffix(surplus) for cell in row] for row in record["orders"]]
            assert cells(result) == orders, sizes


@pytest.mark.parametrize(
    ("ranks", "microbatches", "entry", "reason"),
    [
        (3, 6, {"name": "dualpipe"}, "even pp"),
        (4, 9, {"name": "dualpipe"}, "9 is odd"),
        (4, 8, {"name": "seq1f1b", "chunks": 2, "splits": 3}, "mismatches pieces"),
        (4, 6, {"name": "seq1f1b", "chunks": 2, "splits": 2}, "multiples of pp"),
        (2, 4, {"name": "seqvpp", "splits": 3}, "at most pp = 2"),
        (5, 5, {"name": "seqvpp", "splits": 3}, "deadlock"),
        (2, 4, {"name": "zb-v", "splits": 2}, "applies only to seq1f1b"),
        (2, 4, {"name": "gpipe", "vocab_parallel": True}, "only for 1f1b"),
    ],
)
def test_sizes_without_a_valid_order_are_refused(ranks, microbatches, entry, reason):
    with pytest.raises(pipesim.ScenarioError, match=re.escape(reason)) as refusal:
        only_result(direct(ranks, microbatches, entry), "fast")
    assert "schedules.0" in str(refusal.value)
