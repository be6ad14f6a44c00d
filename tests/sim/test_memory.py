import pytest

import pipesim
from tests.builders import direct, only_result, small_model


@pytest.mark.parametrize(("kept", "peak"), [(1, 4), (0.25, 1.75), (0, 1)])
def test_an_input_gradient_frees_all_but_what_the_weight_gradient_keeps(kept, peak):
    row = [f"0{kind}{n}" for n in range(4) for kind in "FI"] + [f"0W{n}" for n in range(4)]
    (memory,) = only_result(direct(1, 4, {"rows": [row]}, kept_for_weight=kept)).memory
    assert (memory.peak_bytes, memory.peak_in_flight, memory.after[-1]) == (peak, 4, 0)


def test_the_parts_are_those_of_the_peak():
    result = only_result(small_model({"schedules": ["gpipe"]}))
    for rank, stage in zip(result.to_dict()["ranks"], result.costs.stages, strict=True):
        parts = rank["memory_bytes"]
        assert sum(parts.values()) == rank["peak_memory_bytes"] < rank["device_memory_bytes"]
        assert parts["activations"] == pytest.approx(8 * stage.held.activations, rel=0.05)
        assert (parts["logits"] > 0) == (stage is result.costs.stages[-1])


@pytest.mark.parametrize(
    ("schedule", "recompute", "warns"),
    [("zb-h1", "full", True), ("zb-h1", "none", False), ("1f1b", "full", False)],
)
def test_recomputing_a_split_backward_gets_a_warning(schedule, recompute, warns):
    result = only_result(small_model({"schedules": [schedule], "training.recompute": recompute}))
    assert any("split backward" in warning for warning in result.warnings) == warns


def test_a_pair_frees_layer_by_layer_what_its_forward_takes():
    job = {
        "model": {"preset": "qwen3-30b-a3b", "layers": 8},
        "cluster": {"accelerator": "h100", "devices": 8},
        "parallel": {"pp": 1, "ep": 8},
        "training": {"seq_len": 4096, "global_batch": 32},
        "schedules": "1f1b",
    }
    plain, paired = (
        pipesim.simulate(pipesim.load(job, {"parallel.ep_overlap": flag}))[0].memory[0].peak_parts
        for flag in (False, True)
    )
    assert paired["activations"] == pytest.approx(plain["activations"] * 9 / 8, rel=0.02)
