import statistics

import pytest

import pipesim
from pipesim.units import GIB
from tests.builders import direct, only_result, small_model


def with_what_if(scenario, **what_if):
    return only_result(scenario | {"what_if": what_if})


def test_a_slow_rank_sets_the_pace():
    slow = with_what_if(direct(4, 8, "gpipe"), ranks={"rank": 2, "speed": 0.5})
    assert slow.step_time_s == 3 * 3 + 8 * 6


def test_extra_work_equals_the_same_costs_given_directly():
    extra = with_what_if(
        direct(3, 6, "zb-h1"), stages={"stage": -1, "forward_s": 2, "backward_s": 1}
    )
    last = {"forward": [1, 1, 3], "backward_input": [1, 1, 1.5], "backward_weight": [1, 1, 1.5]}
    assert extra.step_time_s == only_result(direct(3, 6, "zb-h1", **last)).step_time_s


def test_extra_memory_counts_once_for_weights_and_per_microbatch_for_activations():
    plain = only_result(small_model())
    loaded = with_what_if(
        small_model(), stages={"stage": 0, "weights_gib": 3, "activations_gib": 1}
    )
    added = [a.peak_bytes - b.peak_bytes for a, b in zip(loaded.memory, plain.memory, strict=True)]
    assert added == pytest.approx([(3 + 4) * GIB, 0, 0, 0])


def test_a_far_link_delays_the_way_out_and_back():
    far = with_what_if(direct(4, 8, "gpipe"), links={"between": [2, 1], "latency_s": 0.75})
    assert far.step_time_s == 33 + 2 * 0.75


def test_a_narrow_link_carries_the_activations_at_its_rate():
    stages = with_what_if(small_model(), links={"between": [1, 2], "gbit": 1}).costs.stages
    expected_s = 2048 * 1024 * 2 * 8 / 1e9
    assert stages[1].send_activation.seconds == stages[2].send_gradient.seconds == expected_s
    assert stages[0].send_activation.seconds < expected_s / 100


def test_each_rank_has_the_speed_and_memory_of_its_own_accelerator():
    mixed = with_what_if(small_model(), ranks={"rank": 1, "accelerator": "a100-40g"})
    fast, slow = (
        only_result(small_model({"cluster.accelerator": a})) for a in ("h100", "a100-40g")
    )
    for rank, uniform in enumerate([fast, slow, fast, fast]):
        assert mixed.timeline.busy_s[rank] == pytest.approx(uniform.timeline.busy_s[rank])
        assert mixed.costs.ranks[rank].capacity_bytes == uniform.costs.ranks[rank].capacity_bytes


def test_each_microbatch_costs_what_its_length_does():
    mixed = with_what_if(small_model(), seq_lens=[2048, 512])
    long, short = (only_result(small_model({"training.seq_len": n})) for n in (2048, 512))
    assert mixed.timeline.busy_s == pytest.approx(
        (long.timeline.busy_s + short.timeline.busy_s) / 2
    )
    assert mixed.costs.tokens == 16 * (2048 + 512) / 2
    assert short.memory[0].peak_bytes < mixed.memory[0].peak_bytes < long.memory[0].peak_bytes


def test_jitter_on_one_rank_follows_the_sum_of_its_passes():
    """With no pipeline the step is a sum of 200 forwards of 1 s and 200 backwards of 2 s."""
    jitter = {"spread": 0.1, "samples": 4000}
    spread = with_what_if(direct(1, 200, "1f1b"), jitter=jitter).jitter
    expected = statistics.NormalDist(600, 0.1 * (200 * (1 + 4)) ** 0.5)
    assert spread.median_s == pytest.approx(expected.median, abs=0.3)
    assert spread.p99_s == pytest.approx(expected.inv_cdf(0.99), abs=0.6)


def test_jitter_is_seeded_and_slows_a_pipeline():
    first, again, other = (
        with_what_if(direct(4, 8, "1f1b"), jitter={"spread": 0.1, "seed": seed})
        for seed in (1, 1, 2)
    )
    assert first.jitter == again.jitter != other.jitter
    assert first.step_time_s < first.jitter.median_s < first.jitter.p99_s


@pytest.mark.parametrize(
    ("what_if", "key"),
    [
        ({"ranks": {"rank": 4}}, "what_if.ranks.0.rank"),
        ({"ranks": [{"rank": 1}, {"rank": 1}]}, "what_if.ranks.1.rank"),
        ({"ranks": {"rank": 1, "speed": 0}}, "what_if.ranks.0.speed"),
        ({"ranks": {"rank": 1, "accelerator": "h100"}}, "what_if.ranks.0.accelerator"),
        ({"links": {"between": [0, 2]}}, "what_if.links.0.between"),
        ({"links": {"between": [0, 1], "gbit": 10}}, "what_if.links.0.gbit"),
        ({"stages": {"stage": 9}}, "what_if.stages.0.stage"),
        ({"seq_lens": [512]}, "what_if.seq_lens"),
    ],
)
def test_what_cannot_apply_is_refused(what_if, key):
    with pytest.raises(pipesim.ScenarioError) as caught:
        pipesim.load(direct(4, 8, "1f1b") | {"what_if": what_if})
    assert caught.value.key == key
