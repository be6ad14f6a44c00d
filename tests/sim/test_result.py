"""Whether a result fits, how surely, and how its time spreads."""

import pytest

from tests.builders import only_result, small_model

GIB = 2**30


def with_memory(size_bytes):
    return only_result(small_model({"cluster.accelerator.memory_gib": size_bytes / GIB}))


def test_fitting_is_decided_by_device_memory_and_is_marginal_near_the_limit():
    ranks = only_result(small_model()).to_dict()["ranks"]
    fullest = max(ranks, key=lambda rank: rank["device_memory_bytes"])
    allocated, needed = fullest["peak_memory_bytes"], fullest["device_memory_bytes"]
    sizes = (allocated + 1, needed - 1000, needed + 1000, 2 * needed)
    verdicts = [(result.fits, result.marginal) for result in map(with_memory, sizes)]
    assert verdicts == [(False, False), (False, True), (True, True), (True, False)]


def test_a_small_device_overflows_though_another_rank_holds_more():
    small = {"rank": 2, "accelerator": {"preset": "h100", "memory_gib": 1}}
    result = only_result(small_model({"what_if.ranks": small}))
    assert result.memory[2].device_bytes < result.memory[0].device_bytes
    assert (result.fullest_rank, result.fits) == (2, False)


def test_without_spread_every_sample_is_the_usual_step_shared_ports_included():
    crowded = {"cluster.devices_per_node": 1, "cluster.network_gbit": 1}
    scenario = small_model(crowded | {"what_if.jitter": {"spread": 0, "samples": 3}})
    result = only_result(scenario)
    assert result.step_time_s > only_result(scenario, "fast").step_time_s
    assert result.jitter.p99_s == pytest.approx(result.step_time_s, rel=1e-12)
