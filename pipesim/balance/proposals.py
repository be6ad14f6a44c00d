"""Which splits to simulate: good first guesses, better neighbours, and all that might still win.

Each of them gives every stage its count in `least`, or more.
"""

from __future__ import annotations

import heapq

import numpy as np

from pipesim.balance.forecast import ROUNDING, Forecast
from pipesim.balance.rates import FIXED, LAYERS, OCCUPIED, Rates
from pipesim.graph.tasks import Kind
from pipesim.schedule.actions import Ints
from pipesim.sim.durations import Floats

MAX_PARTIAL_CELLS = 1_500_000  # partial splits × (stages + chains) that `contenders` may hold
_SOFTNESS = 1e-3  # chains within this share of the longest count too, so that ties can be left
_MOVED_STAGES = 8  # a step of the descent tries moves among this many givers and takers


def first_guesses(rates: Rates, placement: tuple[int, ...], least: Ints) -> list[Ints]:
    """Level ranks with their spare layers in late stages, or in early ones; and level stages."""
    seconds = rates.seconds[:, :, 0][..., [Kind.FORWARD, Kind.BACKWARD]].sum(axis=2)
    kinds = rates.kinds_before[-1] / rates.layers
    fixed, layer = seconds[:, FIXED], seconds[:, LAYERS : LAYERS + len(kinds)] @ kinds
    fixed, spare = fixed + least * layer, rates.layers - int(least.sum())
    rank_of = np.array(placement)
    totals = level_out(
        np.bincount(rank_of, fixed).astype(np.float64),
        np.bincount(rank_of, layer) / np.bincount(rank_of),
        spare,
    )
    guesses = [np.zeros_like(rank_of), np.zeros_like(rank_of)]
    for rank, total in enumerate(totals):
        own = np.flatnonzero(rank_of == rank)
        for guess, stages in zip(guesses, (own, own[::-1]), strict=True):
            guess[stages] = level_out(fixed[stages], layer[stages], total)
    return [least + guess for guess in (*guesses, np.array(level_out(fixed, layer, spare)))]


def level_out(fixed: Floats, each: Floats, count: int) -> list[int]:
    """Deal out `count` items so that the largest load is least. Later places win ties."""
    dealt = [0] * len(fixed)
    steps = each.tolist()
    loads = [(load, -place) for place, load in enumerate((fixed + each).tolist())]
    heapq.heapify(loads)
    for _ in range(count):
        load, negated = loads[0]
        dealt[-negated] += 1
        heapq.heapreplace(loads, (load + steps[-negated], negated))
    return dealt


def descend(forecast: Forecast, split: Ints, least: Ints, max_steps: int) -> Ints:
    """Move one layer at a time for as long as the forecast improves."""
    unit = np.eye(len(split), dtype=np.int64)
    for _ in range(max_steps):
        givers, takers = np.flatnonzero(split > least), np.arange(len(split))
        if not len(givers):
            break
        if len(split) > _MOVED_STAGES:
            changed = _scores(forecast, np.concatenate([split - unit[givers], split + unit]))
            takers = changed[len(givers) :].argsort(kind="stable")[:_MOVED_STAGES]
            givers = givers[changed[: len(givers)].argsort(kind="stable")[:_MOVED_STAGES]]
        moved = (split - unit[givers, None] + unit[takers]).reshape(-1, len(split))
        scores = _scores(forecast, np.concatenate([split[None], moved]))
        if scores.min() > scores[0] - ROUNDING:
            break
        split = moved[scores[1:].argmin()]
    return split


def _scores(forecast: Forecast, splits: Ints) -> Floats:
    """The logarithm of the step time; what does not fit is far worse, and ranked by overflow."""
    chains_s, fullness = forecast.outlook(splits, "likely")
    overflow = np.maximum(fullness - 1, 0)
    times = _soft_max(np.log(np.maximum(chains_s, 1e-30)))
    return np.where(overflow.any(axis=1), 100 + np.linalg.norm(overflow, 8, axis=1), times)


def _soft_max(values: Floats) -> Floats:
    top = values.max(axis=1)
    soft: Floats = top + _SOFTNESS * np.log(np.exp((values - top[:, None]) / _SOFTNESS).sum(axis=1))
    return soft


def contenders(forecast: Forecast, least: Ints, cutoff_s: float) -> Ints | None:
    """Every split that no bound rules out of fitting and beating `cutoff_s`; None if too many.

    Splits are built stage by stage. Each chain and each memory peak is a linear constraint, with
    every layer taken at the rate of its cheapest kind.
    """
    limits = np.concatenate([forecast.chains["certain"] / cutoff_s, forecast.memory_constraints()])
    room = 1 + ROUNDING - (limits[..., FIXED] + np.minimum(limits[..., OCCUPIED], 0)).sum(axis=1)
    slopes, layers = limits[..., LAYERS:].min(axis=2).T, forecast.rates.layers
    cheapest_from = np.minimum.accumulate(slopes[::-1])[::-1]
    spare, dearer = room - layers * cheapest_from[0], slopes - cheapest_from[0]
    splits = np.zeros((1, 0), np.int64)
    if (spare < 0).any():
        return np.zeros((0, len(least)), np.int64)
    most = np.minimum((spare / np.maximum(dearer, 1e-30)).min(axis=1), layers).astype(np.int64)
    most_after = most.sum() - most.cumsum()
    left, rooms = np.array([layers]), room[None]
    for stage, slope in enumerate(slopes):
        low = np.maximum(left - most_after[stage], least[stage])
        choices = np.maximum(np.minimum(left, most[stage]) - low + 1, 0)
        if choices.sum() * (len(slopes) + len(room)) > MAX_PARTIAL_CELLS:
            return None
        parent = np.repeat(np.arange(len(left)), choices)
        count = np.arange(len(parent)) - (choices.cumsum() - choices - low)[parent]
        left, rooms = left[parent] - count, rooms[parent] - count[:, None] * slope
        rest = cheapest_from[min(stage + 1, len(slopes) - 1)]
        alive = (rooms >= left[:, None] * rest).all(axis=1)
        splits = np.column_stack([splits[parent[alive]], count[alive]])
        left, rooms = left[alive], rooms[alive]
    return splits
