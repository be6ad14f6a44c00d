"""Reductions, the tied exchange, the update and gathers, on times worked out by hand."""

from dataclasses import replace

import pytest

import pipesim
from pipesim.cost.price import price
from pipesim.cost.table import Bucket, RankCost, StageSync
from pipesim.sim.graphs import graph_of
from pipesim.sim.timeline import time_graph
from tests.builders import direct

PASSES_S = 9  # 1F1B on two ranks with two micro-batches; rank 1 ends two seconds earlier


def step_time(sync_optimizer=True, **changes):
    (job,) = pipesim.load(direct(2, 2, "1f1b")).jobs
    costs = replace(price(job), **changes)
    return time_graph(graph_of(job, costs.step_options(sync_optimizer)), costs).step_time_s


def on_both(**fields):
    return (StageSync(**fields),) * 2


def test_a_reduction_follows_the_last_backward():
    assert step_time(syncs=on_both(buckets=(Bucket(1.5),))) == PASSES_S + 1.5


def test_a_later_stage_hides_its_reduction_in_the_drain():
    assert step_time(syncs=(StageSync(), StageSync((Bucket(2.5),)))) == PASSES_S + 0.5


@pytest.mark.parametrize(("overlap", "exposed_s"), [(False, 1.0), (True, 0.25)])
def test_buckets_hide_behind_the_last_backward(overlap, exposed_s):
    buckets = tuple(Bucket(0.25, ready_share=n / 4) for n in range(1, 5))
    assert step_time(syncs=on_both(buckets=buckets), overlap_reduce=overlap) == PASSES_S + exposed_s


def test_the_tied_exchange_waits_for_both_reductions():
    syncs = (StageSync(), StageSync((Bucket(3),)))
    assert step_time(syncs=syncs, tied_exchange_s=0.5) == PASSES_S + 1 + 0.5


@pytest.mark.parametrize(("sync_optimizer", "expected_s"), [(True, PASSES_S + 4), (False, 6 + 4)])
def test_ranks_update_together_unless_told_otherwise(sync_optimizer, expected_s):
    assert step_time(sync_optimizer, ranks=(RankCost(), RankCost(update_s=4))) == expected_s


@pytest.mark.parametrize("sync_optimizer", [True, False])
@pytest.mark.parametrize(("overlap", "exposed_s"), [(False, 1.0), (True, 0.25)])
def test_an_overlapped_gather_exposes_only_its_lead(overlap, exposed_s, sync_optimizer):
    syncs = on_both(gather_s=1.0, gather_lead_s=0.25)
    assert step_time(sync_optimizer, syncs=syncs, overlap_gather=overlap) == PASSES_S + exposed_s


def test_each_closing_task_waits_for_its_own_rank_and_the_exchange_for_both():
    """Ranks step alone, so no barrier hides a task that waits for the wrong one."""
    (job,) = pipesim.load(direct(2, 2, "1f1b")).jobs
    syncs = (StageSync((Bucket(1),), gather_s=1), StageSync((Bucket(2),), gather_s=1))
    ranks = (RankCost(update_s=1), RankCost(update_s=3))
    costs = replace(price(job), syncs=syncs, ranks=ranks, tied_exchange_s=0.5)
    timeline = time_graph(graph_of(job, costs.step_options(sync_optimizer=False)), costs)
    tasks = map(str, timeline.graph.tasks(range(len(timeline.graph))))
    start = dict(zip(tasks, timeline.start, strict=True))
    names = ("REDUCE", "EXCHANGE_TIED", "UPDATE", "GATHER")
    assert [start[f"0{name}"] for name in names] == [9, 10, 10.5, 11.5]
    assert [start[f"1{name}"] for name in names] == [7, 10, 10.5, 13.5]
