"""The fastest split of layers whose times were measured. They say nothing of memory."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from itertools import permutations

import numpy as np

from pipesim.balance.search import BALANCE_EFFORT, with_stand_in
from pipesim.cost.price import price
from pipesim.sim.graphs import graph_of
from pipesim.sim.timeline import time_graph
from pipesim.spec.job import Job, even_split
from pipesim.spec.layer_costs import LayerCosts

_PRICING_EFFORT = 3000


def balance_direct(job: Job) -> Job:
    """From the split with the lightest heaviest stage, move layers while the step gets shorter."""
    costs, stages = job.layer_costs, len(job.placement)
    assert costs

    @cache
    def step_s(split: tuple[int, ...]) -> float:
        trial = replace(with_stand_in(job), work=costs.split(split))
        priced = price(trial)
        graph = graph_of(trial, priced.step_options(job.sync_optimizer))
        return time_graph(graph, priced, "fast").step_time_s

    best = min(_level_split(costs, stages), even_split(len(costs.seconds), stages), key=step_s)
    most_trials = BALANCE_EFFORT / (4 * stages * job.shape.microbatches + _PRICING_EFFORT)
    moves, before = sorted(permutations(range(stages), 2), key=lambda m: abs(m[0] - m[1])), None
    while best != before:
        before = best
        for giver, taker in moves:
            if best[giver] > (0 < giver < stages - 1) and step_s.cache_info().misses < most_trials:
                moved = tuple(n - (s == giver) + (s == taker) for s, n in enumerate(best))
                best = min(best, moved, key=step_s)
    return replace(job, work=costs.split(best), layer_costs=None)


def _level_split(costs: LayerCosts, stages: int) -> tuple[int, ...]:
    """The least sum of high powers of the stages' times, by dynamic programming."""
    before_s = np.append(0, costs.seconds.sum(axis=1).cumsum())
    spans_s = before_s[None] - before_s[:, None]  # by first layer and end
    first_s, last_s = costs.ends_s.sum(axis=1)
    least, starts = np.where(np.arange(len(before_s)) == 0, 0, np.inf), []
    for stage in range(stages):
        is_first, is_last = stage == 0, stage == stages - 1
        loads = (spans_s + is_first * first_s + is_last * last_s) / (before_s[-1] or 1)
        allowed = np.triu(np.ones_like(loads, bool), not (is_first or is_last))
        totals = least[:, None] + np.where(allowed, loads**8, np.inf)
        least = totals.min(axis=0)
        starts.append(totals.argmin(axis=0))
    ends = [len(before_s) - 1]
    for start_of in reversed(starts):
        ends.append(int(start_of[ends[-1]]))
    return tuple(np.diff(ends[::-1]).tolist())
