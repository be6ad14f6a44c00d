"""Chains of tasks as linear functions of the split.

A step lasts as long as its longest chain of dependent tasks. Which tasks form a chain does not
depend on the split, so a chain found for one split bounds the step of every other from below.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipesim.balance.rates import FIXED, Rates, sync_seconds
from pipesim.cost.table import Costs
from pipesim.graph.tasks import DIRECTION, IS_DATA_TRAFFIC, IS_PASS, IS_SEND, Kind, TaskGraph
from pipesim.schedule.actions import Ints
from pipesim.sim.durations import Floats
from pipesim.sim.timeline import Timeline

_TRAFFIC = (Kind.REDUCE, Kind.GATHER, Kind.EXCHANGE_TIED)
# Tasks are counted by kind, and then the forwards and the backwards among them that are paired.
_PAIRED = Kind.SEND_GRADIENT + 1
_COLUMNS = _PAIRED + 2


class Chain(NamedTuple):
    """Seconds by stage and content."""

    certain: Floats  # never above the step time, whatever the split
    likely: Floats  # equal to it for the split that the chain was found in
    closing: Floats  # the part of `likely` in data-parallel traffic and the optimizer


def rank_chains(graph: TaskGraph, rates: Rates) -> Floats:
    """Each rank's passes, with the way to its first and from its last."""
    passes = list(map(graph.passes_of, range(graph.schedule.ranks)))
    counts = np.array([_counts(graph, rates, own) for own in passes])
    if graph.options.sync_optimizer:  # else a rank's step starts with its own first pass
        backward = Kind.INPUT_GRAD if (graph.kind == Kind.INPUT_GRAD).any() else Kind.BACKWARD
        pairs = graph.paired.any()
        for rank, own in enumerate(passes):
            first, last = graph.tasks(own[[0, -1]])
            fill = counts[rank, : first.stage, rates.variants(first.index, first.piece)]
            fill[:, [Kind.FORWARD, Kind.SEND_ACTIVATION]] += 1
            fill[:, _PAIRED] -= pairs
            if last.kind == Kind.BACKWARD:
                drain = counts[rank, :, rates.variants(last.index, last.piece)]
                drain[: last.stage, backward] += 1
                drain[: last.stage, _PAIRED + 1] -= pairs
                drain[1 : last.stage + 1, Kind.SEND_GRADIENT] += 1
    return _seconds(counts, rates)


def critical_chain(timeline: Timeline, rates: Rates, contents: Floats) -> Chain:
    """The chain that sets the step time of a split with these contents."""
    graph = timeline.graph
    if graph.options.sync_optimizer:
        tasks = timeline.chain_to(int(timeline.end.argmax()))
        passes = _seconds(_counts(graph, rates, tasks), rates)
        certain = passes.copy()
    else:  # a span is the difference of two chains, which bounds nothing
        rank = int(np.diff(timeline.windows).argmax())
        tasks = timeline.chain_to(int(graph.lane_starts[rank + 1]) - 1)
        before = timeline.chain_to(int(graph.passes_of(rank)[0]))[1:]
        passes = _seconds(_counts(graph, rates, tasks) - _counts(graph, rates, before), rates)
        certain = np.zeros_like(passes)
    kind, stage = graph.kind[tasks], graph.stage[tasks]
    updated = np.isin(rates.holdings[1], graph.rank[tasks[kind == Kind.UPDATE]])
    update = np.zeros_like(passes)
    np.add.at(update, rates.holdings[0, updated], rates.update_s[updated])
    syncs = IS_DATA_TRAFFIC[kind]
    exposed_s = np.bincount(stage[syncs], timeline.seconds[tasks[syncs]], len(update))
    exposed_share = exposed_s / np.maximum(sync_seconds(timeline.costs), 1e-30)
    closing = update + rates.sync_s * exposed_share[:, None]
    closing[0, FIXED] += timeline.step_time_s - ((passes + closing) * contents).sum()
    if graph.options.sync_optimizer:
        certain += update
        certain[0, FIXED] += _least_closing_s(timeline, rates.empty, tasks)
    return Chain(certain, passes + closing, closing)


def _least_closing_s(timeline: Timeline, empty: Costs, tasks: Ints) -> float:
    """The chain's data-parallel traffic without layers, which can only add to it."""
    graph, total_s = timeline.graph, 0.0
    for kind, stage, index, *_ in graph.tasks(tasks[np.isin(graph.kind[tasks], _TRAFFIC)]):
        sync = empty.syncs[stage]
        if kind == Kind.EXCHANGE_TIED:
            total_s += empty.tied_exchange_s
        elif len(sync.buckets) != graph.options.buckets[stage]:
            continue  # the user's buckets, which more layers cut differently
        elif kind == Kind.GATHER:
            total_s += sync.gather_lead_s * (index == 0)
        else:
            total_s += sync.buckets[index].seconds
    return total_s


def _seconds(counts: Floats, rates: Rates) -> Floats:
    """By stage and content."""
    each = np.concatenate([rates.seconds, rates.hidden_s], axis=-1)
    return np.asarray(np.einsum("...svc,sdvc->...sd", counts, each))


def _counts(graph: TaskGraph, rates: Rates, tasks: Ints) -> Floats:
    """How many of these tasks are in each column, by stage and variant."""
    tasks = tasks[(IS_PASS | IS_SEND)[graph.kind[tasks]]]
    stages, _, variants, _ = rates.seconds.shape
    size, kind, paired = stages * variants * _COLUMNS, graph.kind[tasks], graph.paired[tasks]
    variant = rates.variants(graph.index[tasks], graph.piece[tasks])
    row = _COLUMNS * (graph.stage[tasks] * variants + variant)
    hidden = np.bincount((row + _PAIRED + DIRECTION[kind])[paired], minlength=size)
    counts = np.bincount(row + kind, minlength=size) - hidden
    return counts.reshape(stages, variants, _COLUMNS).astype(np.float64)
