import numpy as np
import pytest

import pipesim
from pipesim.execute import clock
from pipesim.execute.prediction import LayerTimes, layer_times, predict
from pipesim.execute.timing import ScheduleTiming, Timing, timed_twins
from pipesim.resolve import simulate_scenario
from pipesim.runtime.processes.mailbox import Span


@pytest.fixture(scope="module")
def twins():
    scenario = {
        "parallel": {"pp": 2},
        "training": {"microbatches": 4},
        "costs": {"forward": 1, "backward_input": 1, "backward_weight": 1},
        "schedules": ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"],
    }
    results = simulate_scenario(pipesim.load(scenario), "fast")
    return dict(zip((result.label for result in results), timed_twins(results), strict=True))


def test_one_schedules_task_times_give_the_closed_forms_of_the_others(twins):
    given = LayerTimes(np.array([[2.0] * 4, [3.0] * 4, [1.0] * 4]), np.zeros(4), 0.0)
    times = layer_times(twins["zb-h1"], predict(twins["zb-h1"], given))
    share_s = 2 * (2 + 3 + 1)
    for label, bubble in (("gpipe", 1), ("1f1b", 1), ("interleaved", 1 / 2)):
        assert predict(twins[label], times).seconds == pytest.approx((4 + bubble) * share_s)


def test_uneven_layers_transfers_and_updates_are_read_back(twins):
    given = LayerTimes(np.arange(1.0, 13).reshape(3, 4), np.array([0.5, 0.25, 0.25, 0.5]), 0.125)
    step = predict(twins["zb-v"], given)
    spans, free_s = [[], []], [0.0, 0.0]
    for task, start_s, end_s, _ in step.tasks:
        spans[task.rank].append(Span(task, 100 + end_s, start_s - free_s[task.rank]))
        free_s[task.rank] = end_s
    ranks = [clock._RankStep(100, 100 + end, own) for end, own in zip(free_s, spans, strict=True)]
    measured = clock._merged(ranks)
    times = layer_times(twins["zb-v"], measured)
    assert measured.seconds == pytest.approx(step.seconds)
    np.testing.assert_allclose(times.passes_s, given.passes_s)
    np.testing.assert_allclose([*times.update_s, times.transfer_s], [*given.update_s, 0.125])


def test_the_uncertainty_is_about_the_standard_error_of_a_median():
    samples = np.random.default_rng(0).normal(1, 0.1, (400, 49))

    def uncertainty(seconds):
        steps = tuple(clock.TimedStep(s, ()) for s in seconds)
        return Timing("a", (ScheduleTiming("a", None, steps, steps),)).uncertainty

    stated = np.mean(list(map(uncertainty, samples)))
    assert stated == pytest.approx(np.median(samples, axis=1).std(), rel=0.15)
