"""Every order and refusal recorded from torch 2.13.0 and Megatron-core 0.16.1."""

import gzip
import json
import re
from pathlib import Path

import pytest

import pipesim

NAMES = {
    "ScheduleGPipe": "gpipe",
    "Schedule1F1B": "1f1b",
    "1F1B": "1f1b",
    "ScheduleInterleaved1F1B": "interleaved",
    "Interleaved1F1B": "interleaved",
    "ScheduleLoopedBFS": "looped-bfs",
    "ScheduleInterleavedZeroBubble": "interleaved-zb",
    "ScheduleZBVZeroBubble": "zb-v",
    "ScheduleDualPipeV": "dualpipe-v",
}
with gzip.open(Path(__file__).parents[1] / "data" / "orders.jsonl.gz", "rt") as lines:
    RECORDS = [json.loads(line) for line in lines]


def simulate(entry, ranks, microbatches, framework):
    unit = entry["chunks"]
    scenario = {
        "parallel": {"pp": ranks},
        "training": {"microbatches": microbatches, "framework": framework},
        "costs": {"forward": unit, "backward_input": unit, "backward_weight": unit},
        "schedules": [entry],
    }
    return pipesim.simulate(scenario, engine="fast").results[0]


def replay(record):
    entry = {"name": NAMES[record["schedule"]], "chunks": record["chunks"]}
    entry |= {"group": record["group"]} if "group" in record else {}
    framework = record["framework"].removesuffix("-core")
    return simulate(entry, record["ranks"], record["microbatches"], framework)


def sizes(record):
    return {key: value for key, value in record.items() if key != "order"}


def passes_in(cells):
    """Each pass, and whether it is the first of a pair."""
    return [(text, bool(end)) for text, end in re.findall(r"(\d+[FBIW]\d+)(;?)", ",".join(cells))]


@pytest.mark.parametrize("schedule", NAMES)
def test_orders_match_action_for_action(schedule):
    records = [r for r in RECORDS if r["schedule"] == schedule and "order" in r]
    if schedule == "ScheduleInterleaved1F1B":  # with one chunk pipesim follows Megatron: plain 1F1B
        records = [record for record in records if record["chunks"] > 1]
    assert records
    for record in records:
        result = replay(record)
        for rank, cells in enumerate(record["order"]):
            row = result.schedule.rows[rank].tolist()
            ours = [(f"{stage}{'FBIW'[kind]}{j}", paired) for kind, stage, j, paired, _ in row]
            assert ours == passes_in(cells), sizes(record)
        assert result.step_time_s == record["makespan"], sizes(record)
        assert [rank.peak_in_flight for rank in result.memory] == record["peak_in_flight"]
        assert not result.warnings, sizes(record)


def test_each_refusal_is_a_warning_or_has_no_valid_order():
    outcomes = set()
    for record in (record for record in RECORDS if "error" in record):
        is_v = NAMES[record["schedule"]] in ("zb-v", "dualpipe-v")
        if is_v and record["chunks"] != 2:
            with pytest.raises(pipesim.ScenarioError, match="chunks"):
                replay(record)
            outcomes.add("chunks")
            continue
        try:
            (warning,) = replay(record).warnings
        except pipesim.ScenarioError as error:
            assert "deadlock" in str(error) and "group" in record, sizes(record)
            outcomes.add("deadlock")
        else:
            assert record["framework"].removesuffix("-core") in warning.lower(), sizes(record)
            outcomes.add("warning")
    assert outcomes == {"chunks", "deadlock", "warning"}


MINDSPORE_LAST_RANK = (
    "F0a F1a F2a F0b B0b F1b B1b F2b B2b F3a B0a F4a B1a F3b B2a F4b B3b B4b B3a B4a"
)
MINDSPORE_GPIPE = "F0a F1a F2a F0b F1b F2b B0b B1b B2b B0a B1a B2a"


@pytest.mark.parametrize(
    ("name", "microbatches", "rows"),
    [
        (
            "interleaved",
            5,
            [
                "F0a F1a F2a F0b F1b F2b B0b F3a B1b F4a B2b F3b B0a F4b B1a B2a B3b B4b B3a B4a",
                MINDSPORE_LAST_RANK,
            ],
        ),
        (
            "interleaved-low-memory",
            5,
            [
                "F0a F1a F2a F0b F1b B0b F2b B1b F3a B2b F4a B0a F3b B1a F4b B2a B3b B4b B3a B4a",
                MINDSPORE_LAST_RANK,
            ],
        ),
        ("looped-bfs", 3, [MINDSPORE_GPIPE, MINDSPORE_GPIPE]),
    ],
)
def test_mindspore_orders(name, microbatches, rows):
    result = simulate({"name": name, "chunks": 2}, 2, microbatches, "mindspore")
    for rank, row in enumerate(rows):
        actions = result.schedule.actions(rank)
        assert [
            f"{a.kind.letter}{a.microbatch}{'ab'[a.stage // 2]}" for a in actions
        ] == row.split()
    assert result.step_time_s == 3 * (2 * microbatches + 1)
    assert not result.warnings
