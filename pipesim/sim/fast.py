"""The same graph without SimPy, for searches: one pass in topological order.

It gives every transfer its port to itself, so it equals the reference engine to the bit where no
port is shared, and never gives a later end elsewhere.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from pipesim.graph.tasks import NOTHING, TaskGraph
from pipesim.sim.durations import Floats


def run_fast(graph: TaskGraph, seconds: Floats) -> Floats:
    """The end time of every task."""
    if graph.is_wide:
        return _run_by_level(graph, seconds)
    needs, previous, durations = graph.needs.tolist(), graph.previous.tolist(), seconds.tolist()
    end = [0.0] * (len(graph) + 1)  # the last entry is the one that NOTHING indexes
    for task in graph.order:
        lane_free, input_ready = end[previous[task]], end[needs[task]]
        # Not max(), whose call would cost more than the rest of the loop.
        end[task] = (lane_free if lane_free > input_ready else input_ready) + durations[task]
    return np.array(end[:-1])


def _run_by_level(graph: TaskGraph, seconds: Floats) -> Floats:
    levels = graph.levels.astype(np.min_scalar_type(int(graph.levels.max())))  # for a radix sort
    order = levels.argsort(kind="stable")
    place = np.full(len(graph) + 1, NOTHING)
    place[order] = np.arange(len(graph))
    previous, needs, durations = (
        place[graph.previous[order]],
        place[graph.needs[order]],
        seconds[order],
    )
    end = np.zeros(len(graph) + 1)
    for first, stop in pairwise(np.bincount(levels).cumsum().tolist()):
        starts = np.maximum(end[previous[first:stop]], end[needs[first:stop]])
        np.add(starts, durations[first:stop], out=end[first:stop])
    return end.take(place[:-1])


def run_many(graph: TaskGraph, seconds: Floats) -> Floats:
    """As `run_fast`, with a column of `seconds` per case. It pays from about 16 cases."""
    needs, previous = graph.needs.tolist(), graph.previous.tolist()
    end = np.zeros((len(graph) + 1, seconds.shape[1]))
    for task in graph.order:
        row = end[task]
        np.maximum(end[previous[task]], end[needs[task]], out=row)
        row += seconds[task]
    return end[:-1]
