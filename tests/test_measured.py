"""A verdict on memory agrees with the real run that the scenario holds, whatever is changed."""

import shlex
from pathlib import Path

import pytest

import pipesim
from pipesim.formats.scenario_yaml import dump_scenario
from pipesim.report.bars import memory_bars
from pipesim.spec.settings import with_changes
from pipesim.ui.requests import findings_of, settings_of
from tests.builders import only_result, small_model

QUICK = ("--no-verify", "--no-report", "--json")
CRASHED = small_model({"measured.out_of_memory": True, "training.seq_len": 8192})
NO_SMALLER = {"training.global_batch": 32}


@pytest.fixture
def job(cli):
    Path("job.yaml").write_text(dump_scenario(CRASHED))
    return "job.yaml"


def test_a_change_that_saves_no_memory_does_not_mend_a_crash():
    assert only_result(CRASHED | {"measured": None}).fits
    on_the_page = settings_of(dump_scenario(CRASHED), ["training.global_batch=32"])
    results = [
        only_result(pipesim.load(CRASHED, NO_SMALLER)),
        only_result(pipesim.load(pipesim.load(CRASHED), NO_SMALLER)),
        only_result(pipesim.load(CRASHED).changed(NO_SMALLER)),
        findings_of(dump_scenario(on_the_page)).best,
    ]
    assert not any(result.fits for result in results)
    assert only_result(pipesim.load(CRASHED, NO_SMALLER | {"measured": None})).fits


def test_a_key_that_the_file_lacks_may_be_supplied_beside_a_change():
    partial = CRASHED | {"cluster": {"devices": 8}}
    assert not only_result(pipesim.load(partial, {"cluster.accelerator": "h100"} | NO_SMALLER)).fits


@pytest.mark.parametrize(
    "left_open", [{}, {"training.recompute": "auto"}, {"parallel.layers_per_stage": "balanced"}]
)
def test_a_crash_does_not_fit_and_its_advice_holds_when_it_is_applied(cli, job, left_open):
    Path(job).write_text(dump_scenario(with_changes(CRASHED, left_open)))
    found = cli("run", job, "--explain", *QUICK).json
    advice = found["explanation"]["advice"]
    assert advice and not found["results"][0]["fits"]
    for each in advice:
        applied = cli("run", job, *shlex.split(each["set"]), *QUICK).json
        (result,) = applied["results"]
        assert result["fits"] and result["step_time_s"] == pytest.approx(each["step_time_s"])
        assert result["marginal"] == ("barely" in each["description"])


def test_the_page_takes_a_change_that_saves_memory():
    changed = settings_of(dump_scenario(CRASHED), ["training.recompute=full"])
    assert findings_of(dump_scenario(changed)).best.fits


def test_plan_avoids_what_crashed_and_export_warns_of_it(cli, job):
    opened = ("--set", "training.recompute=null", "--fill-memory")
    assert "unexplained" in cli("plan", job, *opened, "--no-report", "-o", "best.yaml").out
    best = pipesim.load("best.yaml")
    assert best.measured.unexplained_gib == pipesim.load(job).measured.unexplained_gib
    assert not best.measured.out_of_memory and only_result(best).fits
    exported = cli("export", job, "--to", "megatron", "--set", "training.global_batch=32")
    assert "not to fit" in exported.err


def test_the_rank_that_crashed_does_not_fit_though_another_is_fuller():
    heavy = {"what_if.stages": [{"stage": 0, "weights_gib": 100}]}
    crashed = pipesim.load(CRASHED, heavy | {"measured.crash.rank": 2})
    assert not only_result(crashed).memory[2].fits


@pytest.mark.parametrize("entry", [{"name": "1f1b", "recompute": "auto"}, "auto"])
def test_loading_again_adds_nothing(entry):
    once = pipesim.load(CRASHED | {"schedules": [entry]})
    assert pipesim.load(once).measured == once.measured


def test_a_job_that_ran_fits_and_a_smaller_one_needs_a_positive_amount():
    large = small_model({"training.seq_len": 2**21})
    assert not only_result(large).fits
    ran = large | {"measured": {"step_time_s": 9}}
    assert only_result(pipesim.load(ran, NO_SMALLER)).fits
    for result in (only_result(ran), only_result(pipesim.load(ran, {"training.seq_len": 512}))):
        for bar, memory in zip(memory_bars(result), result.memory, strict=True):
            assert memory.device_bytes > 0
            assert bar.total == pytest.approx(memory.device_bytes)


def test_a_peak_far_above_the_prediction_leaves_no_room_for_a_larger_job():
    job, larger = small_model({"training.seq_len": 2**16}), {"training.micro_batch": 2}
    assert only_result(pipesim.load(job, larger)).fits
    full = job | {"measured": {"peak_memory_gib": 78, "memory_kind": "allocated"}}
    assert only_result(full).fits and not only_result(pipesim.load(full, larger)).fits


def test_a_peak_within_the_error_bar_changes_nothing():
    predicted_gib = max(rank.peak_bytes for rank in only_result(small_model()).memory) / 2**30
    close = pipesim.load(small_model({"measured.peak_memory_gib": predicted_gib + 0.1}))
    assert close.measured.unexplained_gib is None


def test_a_job_that_has_run_needs_no_trial(cli):
    full = small_model({"measured.peak_memory_gib": 78, "measured.step_time_s": 1})
    Path("job.yaml").write_text(dump_scenario(full))
    run = ("run", "job.yaml", "--no-verify", "--no-report")
    assert "try a short run" not in cli(*run).out
    assert "try a short run" in cli(*run, "--set", "training.global_batch=32").out


def test_a_correction_of_ones_own_does_not_move_the_crash_to_the_changed_job():
    changes = {"measured.unexplained_gib": 20, "training.recompute": "full"}
    scenario = pipesim.load(CRASHED, changes)
    assert scenario.measured.unexplained_gib == 20 and only_result(scenario).fits


def test_plan_refuses_a_wrong_key_of_the_run():
    with pytest.raises(pipesim.ScenarioError, match=r"measured\.peak: unknown key"):
        pipesim.plan(CRASHED, {"measured.peak": 70})


def test_a_rank_with_its_own_accelerator_is_corrected_too():
    mixed = {"what_if.ranks": [{"rank": 0, "accelerator": "h200"}], "measured.crash.rank": 0}
    once = pipesim.load(CRASHED, mixed)
    assert not only_result(once).memory[0].fits
    assert pipesim.load(once).measured == once.measured


def test_plan_finds_a_job_that_ran_though_its_state_was_predicted_not_to_fit():
    alone = {"cluster.devices": 1, "parallel.pp": 1, "training.recompute": "full"}
    ran = small_model(alone | {"model": "llama3-8b", "measured.step_time_s": 9})
    assert pipesim.plan(ran, fill_memory=True).plans
