import numpy as np
import pytest
from hypothesis import given, settings

from pipesim.sim.breakdown import critical_path, time_parts
from tests.builders import direct, model_scenarios, only_result, small_model, uneven_scenarios


def parts_of(scenario):
    return {part: s for part, s in time_parts(only_result(scenario).timeline).items() if s > 1e-12}


@settings(max_examples=80)
@given(uneven_scenarios() | model_scenarios())
def test_the_parts_sum_to_the_step_time(scenario):
    result = only_result(scenario)
    parts = time_parts(result.timeline)
    assert min(parts.values()) >= 0
    assert sum(parts.values()) == pytest.approx(result.step_time_s, rel=1e-9)


def test_each_cause_lands_in_its_own_part():
    even = {"compute": 3 * 8, "fill_and_drain": 3 * 3}
    assert parts_of(direct(4, 8, "gpipe")) == even
    assert parts_of(direct(4, 8, "gpipe", transfer=0.5)) == even | {"pipeline_traffic": 6 * 0.5}
    # The eight forwards go at the pace of the slowest stage, 1.5 s above the mean. That stage
    # fills the pipeline once the others are done, so the fill is 1.5 s shorter.
    uneven = direct(4, 8, "gpipe", forward=[0.5, 0.5, 0.5, 2.5])
    assert parts_of(uneven) == even | {"imbalance": 8 * 1.5, "fill_and_drain": 3 * 3 - 1.5}


def test_waiting_for_long_microbatches_is_not_blamed_on_the_head():
    plain = {
        "cluster.devices": 4,
        "model.hidden": 4096,
        "model.vocab": 8192,
        "training.seq_len": 8192,
        "training.fused_loss": True,
    }
    fixed = parts_of(small_model(plain))
    varied = parts_of(small_model(plain | {"what_if.seq_lens": [8192, 512, 512, 512]}))
    assert "uneven_microbatches" not in fixed
    assert varied["uneven_microbatches"] > 5 * varied["imbalance"]
    shares = (parts["imbalance"] / parts["compute"] for parts in (fixed, varied))
    assert next(shares) == pytest.approx(next(shares), rel=0.3)


def test_a_models_parts_appear_with_their_features():
    plain = {"cluster.devices": 4, "parallel.zero": 0}
    features = {"recomputation", "tensor_traffic", "data_traffic"}
    assert not features & set(parts_of(small_model(plain)))
    full = {"cluster.devices": 16, "parallel.tp": 2, "training.recompute": "full"}
    assert features <= set(parts_of(small_model(full)))


@settings(max_examples=40)
@given(uneven_scenarios() | model_scenarios())
def test_the_critical_path_has_no_gap(scenario):
    timeline = only_result(scenario).timeline
    path = critical_path(timeline)
    assert timeline.start[path[0]] == 0
    assert np.array_equal(timeline.end[path[:-1]], timeline.start[path[1:]])
    assert timeline.end[path[-1]] == timeline.windows[np.diff(timeline.windows).argmax(), 1]


def test_without_a_pipeline_all_idle_time_is_the_reduction_and_the_gather():
    result = only_result(small_model({"parallel.pp": 1, "parallel.dp_overlap": False}))
    idle_s = result.bubble_fraction * result.step_time_s
    assert idle_s > 0
    assert time_parts(result.timeline)["data_traffic"] == pytest.approx(idle_s)
