"""Simulated times against closed forms, published rates and Megatron's recorded calls."""

import csv
import json

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipesim.schedule.catalog import generate
from pipesim.schedule.shape import Shape
from tests.builders import DATA, direct, only_result

PROGRAMS = [
    program
    for program in map(json.loads, (DATA / "megatron_programs.jsonl").read_text().splitlines())
    if not program["overlap_p2p_comm"]
]
RATES = list(csv.DictReader((DATA / "zero_bubble_rates.csv").read_text().splitlines()))
seconds = st.floats(0.01, 10)


@given(st.integers(1, 12), st.integers(1, 40), seconds, seconds, st.sampled_from(["gpipe", "1f1b"]))
def test_one_chunk_has_the_textbook_bubble(p, m, forward, backward, name):
    result = only_result(direct(p, m, name, forward=forward, backward_input=backward))
    assert result.bubble_fraction == pytest.approx((p - 1) / (m + p - 1), abs=1e-12)
    expected = [m if name == "gpipe" else min(m, p - rank) for rank in range(p)]
    assert [rank.peak_in_flight for rank in result.memory] == expected


@given(st.integers(1, 10), st.integers(2, 5), st.integers(1, 40))
def test_interleaving_has_the_textbook_bubble(p, v, m):
    result = only_result(direct(p, m, {"name": "interleaved", "chunks": v}))
    idle = (p - 1) + (v - 1) * max(0, p - m)
    assert result.bubble_fraction == pytest.approx(idle / (v * m + idle), abs=1e-12)
    group = p + m % p if m >= p else m
    expected = [min(m * v, (v - 1) * group + 2 * (p - 1 - rank) + 1) for rank in range(p)]
    assert [rank.peak_in_flight for rank in result.memory] == expected


@pytest.mark.parametrize("row", RATES, ids=lambda row: f"{row['model']}-{row['microbatches']}")
def test_published_1f1b_bubble_rates(row):
    scenario = direct(
        row["stages"],
        row["microbatches"],
        "1f1b",
        forward=row["t_f_ms"],
        backward_input=row["t_b_ms"],
        backward_weight=row["t_w_ms"],
        transfer=row["t_comm_ms"],
    )
    scenario["training"]["sync_optimizer"] = False
    assert f"{only_result(scenario).bubble_fraction:.4f}" == row["rate_1f1b"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"name": "1f1b"}, [105, 118, 121.75]),
        ({"name": "interleaved", "chunks": 2}, [201, 204.5, 219.25]),
    ],
)
def test_free_asynchronous_and_blocking_transfers(entry, expected):
    modes = [(0, "async"), (0.25, "async"), (0.25, "blocking")]
    scenarios = [direct(4, 32, entry | {"transfers": mode}, transfer=time) for time, mode in modes]
    assert [only_result(scenario).step_time_s for scenario in scenarios] == expected


def message_of(call):
    """Both ends of a transfer under one name, that of its send."""
    stage, _, rest = call.partition("RECV_")
    return f"{int(stage) + (-1 if rest[0] == 'F' else 1)}SEND_{rest}" if rest else call


def replay(program, forward, backward, transfer):
    """The longest path through the recorded calls; a transfer runs once both ends have posted."""
    graph = nx.DiGraph()
    for rank, calls in enumerate(program):
        for step, call in enumerate(calls):
            verb, *cells = call.split()
            stage, kind, _ = verb.partition("F") if "F" in verb else verb.partition("B")
            took = {"F": forward, "B": backward}[kind][int(stage)] if kind else 0
            graph.add_edge((rank, step), (rank, step + 1), weight=took)
            for message in map(message_of, cells):
                if verb == "post":
                    graph.add_edge((rank, step), message, weight=0)
                else:
                    graph.add_edge(message, (rank, step + 1), weight=transfer)
    return nx.dag_longest_path_length(graph)


def sizes(program):
    return "-".join(str(program[key]) for key in ("ranks", "chunks", "microbatches"))


@pytest.mark.parametrize("program", PROGRAMS, ids=sizes)
@pytest.mark.parametrize("transfer", [0, 0.25, 3])
def test_blocking_takes_the_time_of_megatrons_calls(program, transfer):
    ranks, chunks = program["ranks"], program["chunks"]
    forward = [1 + 0.37 * (stage * 7 % 5) for stage in range(ranks * chunks)]
    backward = [2 + 0.21 * (stage * 3 % 4) for stage in range(ranks * chunks)]
    entry = {"name": "interleaved", "chunks": chunks, "group": program["group"]}
    entry = (entry if chunks > 1 else {"name": "1f1b"}) | {"transfers": "blocking"}
    costs = {"forward": forward, "backward_input": backward, "backward_weight": 0}
    result = only_result(direct(ranks, program["microbatches"], entry, transfer=transfer, **costs))
    assert result.step_time_s == pytest.approx(
        replay(program["program"], forward, backward, transfer)
    )


@pytest.mark.parametrize("program", PROGRAMS, ids=sizes)
def test_blocking_posts_megatrons_batches(program):
    shape = Shape(program["ranks"], program["chunks"], program["microbatches"], program["group"])
    schedule = generate("interleaved" if shape.chunks > 1 else "1f1b", shape, blocks=True)
    for calls, exchanges in zip(program["program"], schedule.exchanges, strict=True):
        recorded = [set(map(message_of, c.split()[1:])) for c in calls if c.startswith("post")]
        assert recorded == [
            {f"{m.stage}SEND_{m.direction.letter}{m.microbatch}" for m in sends + receives}
            for _, sends, receives in exchanges
        ]


@given(st.integers(1, 6), st.integers(2, 4), st.integers(0, 3), st.integers(1, 3), st.booleans())
def test_blocking_never_deadlocks_in_megatrons_groups(p, v, spare, groups, short_last):
    m = (p + spare) * groups + p * short_last
    entry = {"name": "interleaved", "chunks": v, "group": p + spare, "transfers": "blocking"}
    assert only_result(direct(p, m, entry)).step_time_s == 3 * (v * m + p - 1)


@pytest.mark.parametrize("transfer", [0, 0.5])
def test_a_pair_releases_its_activation_only_at_its_end(transfer):
    rows = ["0F0,(0F1;0B0)OVERLAP_F_B,0B1", "1F0,1B0,1F1,1B1"]
    # Nothing overlaps: four forwards of 1, four backwards of 2, and four messages.
    result = only_result(direct(2, 2, {"rows": rows}, transfer=transfer))
    assert result.step_time_s == 12 + 4 * transfer
