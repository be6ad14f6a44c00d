import pytest

import pipesim
from pipesim.accuracy.constants import stated_constants
from pipesim.cost.evidence import evidence
from pipesim.spec.profiles import Accelerator, Framework
from pipesim.spec.section import preset, preset_names
from tests.builders import only_result, small_model

DATASHEET = {"bf16_tflops": 312, "memory_gib": 80, "memory_gb_per_s": 2039, "link_gb_per_s": 300}


def test_every_constant_lies_in_its_range_and_has_a_source():
    constants = list(stated_constants())
    assert len(constants) > 100
    for constant in constants:
        entry = preset(constant.folder, constant.profile)[constant.name]
        assert entry["low"] <= min(entry["value"], entry["prior"]), constant
        assert entry["high"] >= max(entry["value"], entry["prior"]), constant
        assert entry["source"]


@pytest.mark.parametrize("name", preset_names("accelerators"))
def test_only_accelerators_without_runs_carry_a_note(name):
    notes = only_result(small_model({"cluster.accelerator": name})).costs.notes
    assert any(f"the accelerator {name}" in note for note in notes) == (
        name not in evidence()["accelerators"]
    )


@pytest.mark.parametrize(
    "change", [{"cluster.accelerator": "l40s"}, {"cluster.accelerator": DATASHEET}]
)
def test_what_was_never_measured_gets_a_note_and_a_wider_range(change):
    usual, unmeasured = (only_result(small_model(c)).costs for c in ({}, change))
    assert "no measured run" in unmeasured.notes[0]
    assert unmeasured.error_bars.time[0] < usual.error_bars.time[0] < 1


def test_a_datasheet_is_enough_and_predicts_like_the_preset():
    own, known = (
        only_result(small_model({"model.hidden": 4096, "cluster.accelerator": accelerator}))
        for accelerator in (DATASHEET, "a100-80g")
    )
    assert own.step_time_s == pytest.approx(known.step_time_s, rel=0.05)
    assert "the accelerator custom" in own.costs.notes[0]


def test_presets_inherit_and_take_changes():
    h100, h200 = Accelerator.parse("H100"), Accelerator.parse({"preset": "h200", "memory_gib": 58})
    assert (h200.name, h200.memory_gib, h200.memory_gb_per_s) == ("h200", 58, 4800)
    assert h200.matmul_efficiency == h100.matmul_efficiency
    assert Framework.parse({"preset": "torch", "launch_us": "5"}).launch_us == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cluster.accelerator": "h1000"}, "cluster.accelerator: unknown name 'h1000'"),
        ({"cluster.accelerator.matmul_efficiency": 1.2}, "matmul_efficiency: expected a number"),
        ({"cluster.accelerator": {"bf16_tflops": "fast"}}, "memory_gib: missing"),
        ({"calibration": {"version": 3, "new": 1}}, "calibration.version: 3 is newer"),
        ({"calibration": {"version": 1, "accelerators": {"b200": {}}}}, "made for b200, not h100"),
        (
            {"calibration": {"version": 1, "accelerators": {"h100": {"sped": 1}}}},
            "calibration.accelerators.h100.sped: unknown constant; did you mean speed",
        ),
        (
            {"calibration": {"version": 1, "frameworks": {"megatron": {"step_ms": -1}}}},
            "calibration.frameworks.megatron.step_ms: expected a number",
        ),
    ],
)
def test_bad_profiles_are_refused(changes, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.load(small_model(changes))


def test_a_calibration_of_version_1_keeps_its_meaning():
    """Its launch_us was all of the host's time, and it took the 910B's peak as 320 TFLOP/s."""
    stored = {
        "version": 1,
        "accelerators": {"ascend-910b": {"matmul_efficiency": 0.6}},
        "frameworks": {"megatron": {"launch_us": 30}},
    }
    result = only_result(small_model({"cluster.accelerator": "ascend-910b", "calibration": stored}))
    device = result.workload.accelerator
    assert device.matmul_efficiency * device.bf16_tflops == pytest.approx(0.6 * 320)
    assert result.job.framework.launch_us / device.host_speed == 30
