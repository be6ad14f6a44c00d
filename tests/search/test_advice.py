import shlex

import pytest
from hypothesis import given, settings

import pipesim
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.search.advice import advise
from tests.builders import direct, model_scenarios, small_model, uneven_scenarios


def advice_for(settings):
    comparison = pipesim.simulate(settings)
    return comparison, advise(comparison.scenario, comparison.results)


def applied(settings, advice):
    """The result of passing the printed options on the command line."""
    changes = parse_changes(shlex.split(advice.set_options)[1::2])
    results = pipesim.simulate(pipesim.load(settings, changes)).results
    return next(result for result in results if result.label == advice.new_label)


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
