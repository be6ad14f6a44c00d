import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipesim
from benchmarks.exact_solver import optimum, random_case
from pipesim.resolve import simulate_job
from pipesim.schedule.actions import KIND, STAGE, Pass
from pipesim.schedule.torch_csv import format_schedule
from tests.builders import direct, model_scenarios, only_result, small_model, uneven_scenarios
from tests.schedule.random_orders import random_rows
from tests.schedule.test_named import PAPER, paper_scenario


def with_effort(scenario, effort):
    """A share of the usual search, to be quick. `benchmarks/synthesis.py` runs all of it."""
    (job,) = pipesim.load(scenario).jobs
    return simulate_job(job, effort=effort)


def quick_auto(scenario, **entry):
    return with_effort(scenario | {"schedules": [{"name": "auto", **entry}]}, 0.01)


def activations(result):
    """The most that any rank holds, in micro-batches of its whole share."""
    held = np.array([sum(stage.held) for stage in result.costs.stages])
    kept = np.minimum([sum(stage.kept_for_weight) for stage in result.costs.stages], held)
    change = np.array([held, -held, kept - held, -kept])
    peaks = [change[row[:, KIND], row[:, STAGE]].cumsum().max() for row in result.schedule.rows]
    return max(peaks / np.bincount(result.job.placement, held))


@pytest.mark.parametrize("row", PAPER, ids=lambda row: f"{row['model']}-{row['microbatches']}")
@pytest.mark.parametrize("factor", [1, 2])
def test_it_beats_the_zero_bubble_paper_unless_the_paper_is_optimal(row, factor):
    budget = factor * int(row["stages"])
    result = with_effort(paper_scenario(row, {"name": "auto", "max_in_flight": budget}), 0.3)
    rate, papers = round(result.bubble_fraction, 4), float(row[f"rate_zb_{factor}p"])
    assert rate < papers or (rate == papers and result.step_time_s == result.lower_bound_s)
    assert activations(result) <= budget + 1e-9


def test_no_forward_delays_a_first_gradient_that_is_shorter_than_it():
    costs = {"forward": 100, "backward_input": 80, "backward_weight": 56, "transfer": 1}
    scenario = {
        "parallel": {"pp": 8},
        "training": {"microbatches": 27, "sync_optimizer": False},
        "costs": costs | {"kept_for_weight": 0.25},
        "schedules": [{"name": "auto", "max_in_flight": 12}],
    }
    assert with_effort(scenario, 0.3).step_time_s == 6546  # as by the Zero Bubble authors' code


@pytest.mark.parametrize(
    ("seed", "ranks", "microbatches", "chunks"),
    [(1, 2, 6, 1), (2, 3, 4, 1), (1, 3, 5, 1), (0, 4, 4, 1), (3, 4, 6, 1), (1, 2, 3, 2)],
)
def test_it_is_within_one_percent_of_an_exact_solver(seed, ranks, microbatches, chunks):
    case = random_case(seed, ranks, microbatches, chunks)
    result = with_effort(case, 0.05)
    best = optimum(case, at_most=result.step_time_s)
    assert result.lower_bound_s <= best <= result.step_time_s <= 1.01 * best


@settings(max_examples=25)
@given(uneven_scenarios() | model_scenarios())
def test_it_is_never_worse_than_a_named_schedule_with_that_ones_memory(scenario):
    named = only_result(
        scenario | {"schedules": [scenario["schedules"][0] | {"transfers": "async"}]}
    )
    chunks, budget = named.job.shape.chunks, max(1, activations(named))
    result = quick_auto(scenario, chunks=chunks, max_in_flight=budget)
    assert result.lower_bound_s <= result.step_time_s
    assert activations(result) <= budget * (1 + 1e-9)
    if result.job.placement == named.job.placement:
        assert result.step_time_s <= named.step_time_s


@pytest.mark.parametrize("change", [{"parallel.tp": 2}, {"training.recompute": "full"}])
def test_zb_h1_fits_a_budget_of_pp_even_where_a_pending_weight_gradient_holds_more(change):
    scenario = small_model(change | {"schedules": ["zb-h1"]})
    named = only_result(scenario)
    assert quick_auto(scenario, max_in_flight=4).step_time_s <= named.step_time_s


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.booleans())
def test_the_bound_holds_for_any_order_of_microbatches(seed, together):
    times = np.random.default_rng(seed).uniform(0, 3, (3, 2)).tolist()
    costs = dict(zip(("forward", "backward_input", "backward_weight"), times, strict=True))
    rows = sorted(random_rows(seed, 2, 2, 3))
    scenario = direct(2, 3, {"rows": rows}, transfer=seed % 3, kept_for_weight=0.5, **costs)
    scenario["training"]["sync_optimizer"] = together
    other = only_result(scenario)
    bound_s = quick_auto(scenario, max_in_flight=activations(other)).lower_bound_s
    assert bound_s <= other.step_time_s * (1 + 1e-12)


def test_a_v_with_little_more_than_half_the_memory_of_1f1b_is_optimal_and_faster():
    result = only_result(direct(8, 24, {"name": "auto", "chunks": 2, "max_in_flight": 5}))
    assert result.step_time_s == result.lower_bound_s < 6 * (24 + 7)
    assert activations(result) == 5


def test_without_a_budget_it_stays_within_the_devices_memory():
    scenario = small_model({"training.global_batch": 32, "schedules": ["1f1b", "zb-h2"]})
    lean, greedy = (
        max(rank.device_bytes for rank in result.memory)
        for result in pipesim.simulate(scenario).results
    )
    gib = (lean + greedy) / 2 / 2**30
    scenario["cluster"] |= {"accelerator": {"preset": "h100", "memory_gib": gib}}
    plain, hungry = pipesim.simulate(scenario).results
    result = quick_auto(scenario)
    assert (plain.fits, hungry.fits, result.fits) == (True, False, True)
    assert result.step_time_s < plain.step_time_s


def test_where_nothing_fits_it_needs_the_least_memory():
    result = quick_auto(small_model({"cluster.accelerator": {"preset": "h100", "memory_gib": 1}}))
    assert result.fits is False
    assert [rank.peak_in_flight for rank in result.memory] == [1] * 4


def test_memory_that_buys_no_time_stays_unused():
    result = only_result(direct(3, 30, "auto", forward=[1, 1.4, 1], transfer=0.1))
    assert result.step_time_s < 1.001 * result.lower_bound_s
    assert activations(result) <= 6


def test_it_keeps_backwards_whole_where_splitting_costs_time():
    scenario = small_model({"parallel.tp": 2, "training.global_batch": 32})
    result = with_effort(scenario | {"schedules": ["auto"]}, 0.1)
    _, whole, input_grad, weight_grad = (time.total_s for time in result.costs.stages[-1].times)
    assert whole < input_grad + weight_grad
    assert (result.schedule.rows[-1][:, KIND] == Pass.BACKWARD).any()


def test_it_plans_for_microbatches_of_different_lengths():
    lengths = {"what_if.seq_lens": [2048, 256, 256, 1024, 2048, 256, 512, 256]}
    scenario = small_model(lengths | {"schedules": ["zb-h1"]})
    named = only_result(scenario)
    result = quick_auto(scenario, max_in_flight=4)
    assert result.lower_bound_s < result.step_time_s < 0.97 * named.step_time_s


def test_it_is_deterministic():
    case = random_case(1, 4, 6)
    first, second = (quick_auto(case, max_in_flight=3).schedule for _ in range(2))
    assert format_schedule(first) == format_schedule(second)


def test_a_budget_below_one_microbatch_is_refused():
    with pytest.raises(pipesim.ScenarioError, match=r"schedules\.0\.max_in_flight.*1 or more"):
        only_result(direct(2, 4, {"name": "auto", "max_in_flight": 0.5}))


def test_a_size_past_the_limit_is_refused():
    with pytest.raises(pipesim.ScenarioError, match=r"training\.microbatches.*use at most 125000"):
        only_result(direct(4, 125_001, "auto"))
