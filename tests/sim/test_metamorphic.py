"""What must hold between two simulations, whatever their figures are."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipesim.sim.breakdown import time_parts
from pipesim.spec.settings import with_changes
from tests.builders import model_scenarios, only_result, uneven_scenarios

ROUNDING = 1e-9
SHARING = 2e-4  # a message that is late can leave a shared port to a more urgent one
MORE_ENTRIES = [
    {"name": "dualpipe"},
    {"name": "v-min"},
    {"name": "seq1f1b", "splits": 3},
    {"name": "seqsmartvpp", "splits": 2},
    {"name": "1f1b", "vocab_parallel": True},
]


@st.composite
def pipelines(draw):
    scenario = draw(
        (model_scenarios() | uneven_scenarios()).filter(lambda s: s["parallel"]["pp"] > 1)
    )
    if "model" in scenario and draw(st.booleans()):
        scenario["schedules"] = [draw(st.sampled_from(MORE_ENTRIES))]
    rank = draw(st.integers(0, scenario["parallel"]["pp"] - 2))
    return scenario, rank


def step_s(scenario, engine="simpy", **what_if):
    return only_result(with_changes(scenario, {"what_if": what_if}), engine).step_time_s


@settings(max_examples=30, derandomize=True)
@given(pipelines())
def test_a_neutral_what_if_changes_nothing(drawn):
    scenario, rank = drawn
    neutral = {
        "ranks": [{"rank": rank, "speed": 1}],
        "links": [{"between": [rank, rank + 1], "latency_s": 1e-15}],
        "stages": [{"stage": rank, "forward_s": 1e-15}],
    }
    if "model" in scenario:
        neutral["seq_lens"] = [scenario["training"]["seq_len"]] * 2
        neutral["ranks"][0]["accelerator"] = scenario["cluster"]["accelerator"]
    usual = only_result(scenario)
    assert step_s(scenario, **neutral) == pytest.approx(usual.step_time_s, rel=ROUNDING)
    assert sum(time_parts(usual.timeline).values()) == pytest.approx(usual.step_time_s)


@settings(max_examples=30, derandomize=True)
@given(pipelines(), st.sampled_from([1e-5, 1e-3, 0.05, 1]), st.sampled_from(["simpy", "fast"]))
def test_a_slower_link_or_device_never_speeds_up_a_fixed_schedule(drawn, delay, engine):
    scenario, rank = drawn
    scenario["training"]["sync_optimizer"] = True  # or a late start shortens a rank's own span
    usual_s = step_s(scenario, engine)
    least_s = usual_s * (1 - (SHARING if engine == "simpy" else ROUNDING))
    link = {"between": [rank, rank + 1], "latency_s": delay * usual_s / 10}
    assert step_s(scenario, engine, links=[link]) >= least_s
    device = {"rank": rank, "speed": 1 / (1 + delay)}
    assert step_s(scenario, engine, ranks=[device]) >= least_s
