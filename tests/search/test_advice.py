import shlex

import pytest
from hypothesis import given, settings

import pipesim
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.frameworks import obstacles
from pipesim.search.advice import advise
from pipesim.search.changes import speed_ups
from tests.builders import direct, model_scenarios, small_model, uneven_scenarios


def advice_for(settings):
    comparison = pipesim.simulate(settings)
    return comparison, advise(comparison.scenario, comparison.results, comparison.best)


def applied(settings, advice):
    """The result of passing the printed options on the command line."""
    changes = parse_changes(shlex.split(advice.set_options)[1::2])
    results = pipesim.simulate(pipesim.load(settings, changes)).results
    return next(result for result in results if result.label == advice.new_label)


@pytest.mark.parametrize(("chip", "has_own"), [("h100", True), ("ascend-910b", False)])
def test_only_dispatchers_of_the_chip_are_advised_or_planned(chip, has_own):
    job = {"model": {"preset": "qwen3-30b-a3b", "layers": 4}, "cluster.accelerator": chip}
    job |= {"cluster.devices": 16, "parallel": {"pp": 1, "tp": 1, "cp": 1, "etp": 1}}
    comparison = pipesim.simulate(small_model(job | {"parallel.ep": 16}))
    advised = str(list(speed_ups(comparison.scenario, comparison.results[0])))
    planned = pipesim.plan(small_model(job | {"parallel.zero": 1})).plans
    assert ("hybridep" in advised) == has_own
    assert any(plan.result.workload.dispatcher != "alltoall" for plan in planned) == has_own


def test_a_job_that_waits_for_the_host_is_told_of_graphs():
    job = small_model({"training.seq_len": 128, "training.global_batch": 2, "parallel.pp": 4})
    assert "training.cuda_graphs" in str([piece.set_options for piece in advice_for(job)[1]])


def rate(result):
    return result.tokens_per_s or result.job.shape.microbatches / result.step_time_s


@settings(max_examples=20)
@given(uneven_scenarios() | model_scenarios())
def test_each_piece_of_advice_delivers_its_gain(scenario):
    comparison, pieces = advice_for(scenario)
    assert len(pieces) <= 3
    for advice in pieces:
        after = applied(scenario, advice)
        assert after.step_time_s == advice.step_time_s
        assert 1 - rate(comparison.results[0]) / rate(after) == pytest.approx(advice.gain)
        assert advice.gain > 0
        assert after.fits is not False


def test_more_microbatches_gain_what_the_closed_form_says():
    _, pieces = advice_for(direct(4, 4, "gpipe"))
    gains = {tuple(advice.changes): advice.gain for advice in pieces}
    assert gains["training.microbatches",] == pytest.approx(1 - (11 / 8) / (7 / 4))
    assert ("schedules",) in gains


def test_needless_recomputation_is_found():
    _, pieces = advice_for(
        small_model({"training.recompute": "full", "training.global_batch": 128})
    )
    assert {"schedules.0.recompute": "none"} in [advice.changes for advice in pieces]


def test_a_schedule_that_does_not_fit_gets_a_change_that_makes_it_fit():
    scenario = pipesim.load("llama8", {"schedules": ["gpipe", "1f1b"]}).settings
    comparison, pieces = advice_for(scenario)
    (fix,) = (advice for advice in pieces if advice.makes_fit)
    assert (fix.label, comparison.results[0].fits) == ("gpipe", False)
    assert applied(scenario, fix).fits
    everything = pipesim.load(scenario, {"training.recompute": "full"})
    assert fix.step_time_s < pipesim.simulate(everything).results[0].step_time_s


def test_a_schedule_that_barely_fits_is_offered_what_is_no_fuller():
    tight = {"schedules": "1f1b", "cluster.accelerator": {"preset": "h100", "memory_gib": 48}}
    comparison, pieces = advice_for(pipesim.load("llama8", tight).settings)
    assert comparison.best.marginal
    (larger,) = (advice for advice in pieces if "training.global_batch" in advice.changes)
    assert larger.description.endswith("which barely fits")


def test_of_two_that_tie_the_verdicts_schedule_is_sped_up():
    _, pieces = advice_for(direct(4, 8, "gpipe") | {"schedules": ["gpipe", "1f1b"]})
    assert {advice.label for advice in pieces} == {"1f1b"}


def test_schedules_between_commas_get_the_advice_of_a_list():
    listed, typed = (
        advice_for(pipesim.load("llama8", {"schedules": schedules}).settings)[1]
        for schedules in (["gpipe", "1f1b"], "gpipe,1f1b")
    )
    assert [a.step_time_s for a in typed] == [a.step_time_s for a in listed]


def test_a_last_resort_says_that_it_ends_selective_recomputation():
    scenario = {
        "model": "llama3-8b",
        "cluster": {"accelerator": "h100", "devices": 1},
        "parallel": {"pp": 1},
        "training": {"seq_len": 1024, "global_batch": 2, "recompute": "selective"},
        "schedules": ["1f1b"],
    }
    _, (fix,) = advice_for(scenario)
    assert fix.description == "offload the optimizer to the host, recomputing nothing"
    assert applied(scenario, fix).fits


@pytest.mark.parametrize(
    "changes",
    [
        {"training.framework": "torch", "training.recompute": "full", "training.seq_len": 16384},
        {
            "training.recompute_modules": ["layernorm"],
            "training.seq_len": 65536,
            "cluster.devices": 8,
        },
    ],
)
def test_the_framework_can_launch_the_recomputation_that_advice_settles_on(changes):
    scenario = pipesim.load("llama8", {"schedules": "1f1b", **changes}).settings
    comparison, pieces = advice_for(scenario)
    assert pieces and not obstacles(comparison[0].job)
    assert not any(obstacles(applied(scenario, advice).job) for advice in pieces)


@pytest.mark.parametrize(
    "changes", [{"cluster.accelerator": "ascend-910b"}, {"what_if.seq_lens": [[128], [256]]}]
)
def test_cuda_graphs_are_not_advised_where_they_cannot_run(changes):
    job = small_model({"training.seq_len": 256, "training.framework": "megatron"})
    _, advice = advice_for(pipesim.load(job, changes))
    assert not any("graphs" in each.description for each in advice)
