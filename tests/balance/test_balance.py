"""The balanced split against brute force, and its bounds against simulation."""

from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipesim
from pipesim.balance.proposals import level_out
from pipesim.balance.search import Limit, SplitSearch, balance
from pipesim.resolve import simulate_job
from pipesim.units import GIB

DENSE = {"layers": 7, "hidden": 2048, "heads": 16, "vocab": 100_000}
MIXED = DENSE | {"experts": 8, "dense_layers": 2, "expert_ffn_hidden": 2048, "vocab": 32_000}
WINDOWED = DENSE | {"sliding_window": 256, "full_attention_every": 3, "tied_embeddings": True}


def job_of(schedule="1f1b", model=DENSE, **changes):
    scenario = {
        "model": model,
        "cluster": {"accelerator": "h100", "devices": 6, "devices_per_node": 2},
        "parallel": {"pp": 3, "layers_per_stage": "balanced"},
        "training": {"seq_len": 4096, "global_batch": 12},
        "schedules": [schedule],
    }
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return pipesim.load(scenario, changes).jobs[0]


def every_split(layers, stages):
    for bars in combinations(range(layers + stages - 1), stages - 1):
        yield tuple(b - a - 1 for a, b in pairwise((-1, *bars, layers + stages - 1)))


def with_split(job, split, **work):
    return replace(job, work=replace(job.work, layers_per_stage=split, balance=False, **work))


def least_recomputation(job, split):
    """For one stage a rank: raise the count of each rank that does not fit, one at a time."""
    counts = [0] * len(split)
    while True:
        result = simulate_job(with_split(job, split, recompute=tuple(counts)))
        raised = [
            min(count + (not rank.fits), layers)
            for count, rank, layers in zip(counts, result.memory, split, strict=True)
        ]
        if raised == counts:
            return result
        counts = raised


TWO_RANKS = {"parallel__pp": 2, "cluster__devices": 4, "training__global_batch": 8}
CASES = {
    "1f1b": {},
    "gpipe": {"schedule": "gpipe"},
    "zb-h1, ranks step alone": {"schedule": "zb-h1", "training__sync_optimizer": False},
    "interleaved": {"schedule": "interleaved", "model": DENSE | {"layers": 5}, **TWO_RANKS},
    "zb-v": {"schedule": "zb-v", "model": WINDOWED | {"layers": 5}, **TWO_RANKS},
    "pairs": {
        "schedule": "dualpipe-v",
        "model": MIXED | {"layers": 5},
        "parallel__ep": 2,
        **TWO_RANKS,
    },
    "dense and routed layers": {"model": MIXED, "parallel__ep": 2},
    "slow network": {
        "model": WINDOWED,
        "cluster__network_gbit": 10,
        "cluster__devices_per_node": 1,
    },
    "buckets": {"parallel__bucket_mib": 150},
    "slow rank": {"what_if__ranks": {"rank": 1, "speed": 0.4}},
    "encoder": {"what_if__stages": {"stage": 0, "forward_s": 0.01, "backward_s": 0.02}},
    "lengths": {"what_if__seq_lens": [4096, 512, 1024]},
}


@pytest.mark.parametrize("case", CASES)
def test_balanced_equals_the_best_of_all_splits(case):
    job = job_of(**CASES[case], training__recompute="none")
    splits = every_split(job.work.model.layers, len(job.placement))
    best_s = min(simulate_job(with_split(job, split)).step_time_s for split in splits)
    assert simulate_job(job).step_time_s == pytest.approx(best_s, rel=1e-9)


def memory_of(gib):
    return {"preset": "h100", "memory_gib": gib}


@pytest.mark.parametrize("gib", [8])
def test_under_a_memory_limit_it_equals_the_best_of_all_splits_that_fit(gib):
    job = job_of(model=DENSE | {"vocab": 8000}, cluster__accelerator=memory_of(gib))
    job = replace(job, work=replace(job.work, seq_len=16384))
    results = [least_recomputation(job, split) for split in every_split(7, 3)]
    best = min((r for r in results if r.fits), key=lambda result: result.step_time_s)
    found = simulate_job(job)
    assert found.fits and any(found.workload.recompute)
    assert found.step_time_s == pytest.approx(best.step_time_s, rel=1e-9)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zb-v"])
def test_no_rank_recomputes_a_layer_more_than_it_needs(schedule):
    changes = {"cluster.accelerator": memory_of(40), "training.recompute": "auto"}
    changes |= {"training.global_batch": 128, "schedules": [schedule]}
    result = simulate_job(job := pipesim.load("llama8", changes).jobs[0])
    counts, split = result.workload.recompute, result.workload.layers_per_stage
    assert split == job.work.layers_per_stage and any(counts)
    for stage in np.flatnonzero(counts):
        fewer = tuple(count - (s == stage) for s, count in enumerate(counts))
        lighter = simulate_job(with_split(job, split, recompute=fewer), "fast")
        assert not lighter.memory[job.placement[stage]].fits


def test_llama8_gains_by_moving_layers_away_from_the_head():
    results = {result.label: result for result in pipesim.simulate("llama8", "fast").results}
    balanced, even = results["1f1b-balanced"], results["1f1b"]
    assert balanced.workload.layers_per_stage[-1] < 4
    assert balanced.step_time_s < 0.92 * even.step_time_s


def test_when_no_split_fits_it_says_so_and_gives_a_fast_one():
    result = simulate_job(job_of(cluster__accelerator=memory_of(4)))
    assert result.fits is False and "no split that fits" in result.warnings[0]
    assert result.workload.recompute == "full" and sum(result.workload.layers_per_stage) == 7


def test_auto_is_balanced_through_a_stand_in():
    job = balance(job_of("auto"))
    assert job.schedule == "auto" and not job.work.balance
    assert job.work.layers_per_stage == balance(job_of("zb-h1")).work.layers_per_stage


def test_the_quick_guess_is_never_slower_than_the_even_split():
    job = job_of("interleaved", model=DENSE | {"layers": 14})
    even = simulate_job(with_split(job, job.work.layers_per_stage), "fast")
    assert simulate_job(balance(job, effort=0), "fast").step_time_s < even.step_time_s


SCHEDULES = ["gpipe", "1f1b", "interleaved", "looped-bfs", "zb-h1", "zb-h2", "zb-v", "dualpipe-v"]


@settings(max_examples=25)
@given(
    schedule=st.sampled_from(SCHEDULES),
    model=st.sampled_from([DENSE, MIXED, WINDOWED]),
    framework=st.sampled_from(["megatron", "torch", "mindspore", "megatron-2022"]),
    zero=st.integers(0, 3),
    batch=st.sampled_from([2, 6, 14]),
    synced=st.booleans(),
    gbit=st.sampled_from([5, 400]),
    seed=st.integers(0, 1000),
)
def test_no_bound_exceeds_the_true_time_or_memory(
    schedule, model, framework, zero, batch, synced, gbit, seed
):
    job = job_of(
        schedule,
        model,
        parallel__zero=zero,
        parallel__ep=2 if "experts" in model else 1,
        cluster__network_gbit=gbit,
        training__framework=framework,
        training__global_batch=batch,
        training__sync_optimizer=synced,
    )
    search = SplitSearch(job, Limit(100))
    search.improve(2)
    forecast, random = search._forecast, np.random.default_rng(seed)
    for _ in range(3):
        split = random.multinomial(7, random.dirichlet(np.ones(len(job.placement))))
        again = random.integers(0, split + 1)
        trial = with_split(job, tuple(split.tolist()), recompute=tuple(again.tolist()))
        result = simulate_job(trial, "fast")
        contents = forecast.rates.contents(split[None], again[None])
        bounds_s = (forecast.chains["certain"] * contents).sum(axis=(1, 2))
        assert 0 < bounds_s.max() <= result.step_time_s * (1 + 1e-9)
        least = forecast.fullness(contents, "certain")[0] * forecast.limits_bytes
        assert (least <= [rank.peak_bytes + GIB * 1e-9 for rank in result.memory]).all()


def test_levelling_finds_the_least_peak():
    fixed, each = np.array([0.5, 0.0, 3.2]), np.array([1.0, 2.0, 1.0])
    best = min(max(fixed + each * split) for split in every_split(9, 3))
    assert max(fixed + each * level_out(fixed, each, 9)) == best


@pytest.mark.parametrize(("framework", "least"), [("megatron", 0), ("torch", 1), ("mindspore", 1)])
def test_an_inner_stage_is_emptied_only_where_that_can_be_launched(framework, least):
    job = job_of(training__framework=framework, what_if__ranks={"rank": 1, "speed": 0.05})
    allowed = [split for split in every_split(7, 3) if split[1] >= least]
    best_s = min(simulate_job(with_split(job, s, recompute="none")).step_time_s for s in allowed)
    found = simulate_job(job)
    assert found.workload.layers_per_stage[1] == least
    assert found.step_time_s == pytest.approx(best_s)
