"""Copies of a stage, pieces of a sequence and a shared head, priced for a model."""

import pytest

import pipesim
from pipesim.cost.pieces import piece_bounds
from pipesim.graph.tasks import Kind
from pipesim.sim.breakdown import time_parts
from tests.builders import direct, only_result, small_model


def run(entry, engine="fast", **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return only_result(small_model({"schedules": [entry]} | changes), engine)


def weights(result):
    return [rank.peak_parts["weights"] for rank in result.memory]


def test_dualpipe_holds_both_ends_weights_and_sums_their_gradients():
    plain, dual = run("1f1b"), run("dualpipe")
    mirrored = zip(weights(plain), weights(plain)[::-1], strict=True)
    assert weights(dual) == pytest.approx(list(map(sum, mirrored)))
    sums = dual.timeline.seconds[dual.timeline.graph.kind == Kind.SUM_COPIES]
    assert len(sums) == 8 and sums.min() > 0
    assert dual.mfu * dual.step_time_s == pytest.approx(plain.mfu * plain.step_time_s)


def test_a_slow_rank_slows_its_passes_on_both_routes_and_no_others():
    usual, slow = (run("dualpipe", what_if={"ranks": [{"rank": 1, "speed": s}]}) for s in (1, 0.5))
    ratios = slow.timeline.busy_s / usual.timeline.busy_s
    assert ratios[1] > 1.4 and ratios[[0, 2, 3]] == pytest.approx(1)


@pytest.mark.parametrize("paired", [2.0, 2.5, 3.0])
def test_a_pairs_given_time_gives_the_published_bubble(paired):
    """DualPipe's README: (p/2 - 1)(F&B + B - 3W), on the rank that idles longest."""
    result = only_result(direct(8, 20, "dualpipe", paired=paired))
    assert result.step_time_s - result.timeline.busy_s.min() == pytest.approx(3 * (paired + 2 - 3))
    assert sum(time_parts(result.timeline).values()) == pytest.approx(result.step_time_s)


def test_a_csv_may_place_a_stage_on_two_ranks():
    rows = ["0F0,1F1,1B1,0B0", "0F1,1F0,1B0,0B1"]
    result = only_result(direct(2, 2, {"rows": rows}, forward=[1, 2], transfer=0.5))
    assert result.schedule.holders == ((0, 1), (1, 0))
    assert result.step_time_s == 1 + 0.5 + 2 + 2 + 0.5 + 2


def test_pieces_do_a_sequences_flops_and_balanced_ones_do_equal_shares():
    whole = run("1f1b", training__seq_len=65536)
    for pieces, spread in (("equal", (1.5, 9)), ("balanced", (1, 1.1))):
        result = run({"name": "seq1f1b", "splits": 4, "pieces": pieces}, training__seq_len=65536)
        assert result.costs.ideal_s == pytest.approx(whole.costs.ideal_s)
        assert result.costs.tokens == whole.costs.tokens
        forwards_s = [stages[1].times[0].total_s for stages in result.costs.variants]
        assert spread[0] < max(forwards_s) / min(forwards_s) < spread[1]
        assert result.memory[0].peak_bytes < whole.memory[0].peak_bytes
    assert piece_bounds(result.job, result.workload)[1] > 65536 / 4


def test_more_pieces_than_tokens_are_refused():
    with pytest.raises(pipesim.ScenarioError, match=r"schedules\.0\.splits.*at most 4"):
        run({"name": "seqpipe", "splits": 8}, training__seq_len=4)


def test_a_shared_vocabulary_evens_out_the_ranks():
    changes = {"model__vocab": 262144, "training__global_batch": 64}
    plain, shared = (run({"name": "1f1b", "vocab_parallel": on}, **changes) for on in (False, True))
    assert weights(shared) == pytest.approx([sum(weights(plain)) / 4] * 4, rel=1e-4)
    assert shared.costs.ideal_s == pytest.approx(plain.costs.ideal_s)
    assert shared.timeline.busy_s.std() < 1e-9 and shared.step_time_s < 0.75 * plain.step_time_s
    assert sum(time_parts(shared.timeline).values()) == pytest.approx(shared.step_time_s)


@pytest.mark.parametrize("backward", [1.2, 1.8, 2.0, 2.7])
def test_the_heads_passes_are_placed_so_that_the_steady_phase_never_waits(backward):
    costs = {"backward_input": backward, "backward_weight": 0, "vocabulary": 0.3, "transfer": 0.02}
    entry = {"name": "1f1b", "vocab_parallel": True}
    short, long = (only_result(direct(8, m, entry, **costs), "fast") for m in (20, 30))
    assert long.step_time_s - short.step_time_s == pytest.approx(10 * (1.3 + backward), rel=0.004)
