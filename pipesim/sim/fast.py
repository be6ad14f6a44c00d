"""The same graph without SimPy, for searches: one pass in topological order.

It gives every transfer its port to itself, so it equals the reference engine to the bit where no
port is shared, and never gives a later end elsewhere.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from pipesim.graph.tasks import TaskGraph
from pipesim.schedule.actions import Ints
from pipesim.sim.durations import Floats


def run_fast(graph: TaskGraph, seconds: Floats) -> Floats:
    """The end time of every task."""
    order, place, previous, needs = graph.renumbered
    if graph.is_wide:
        return _run_by_level(graph, previous, needs, seconds[order]).take(place)
    return _run_in_turn(previous, needs, seconds[order]).take(place)


def _run_in_turn(previous: Ints, needs: Ints, seconds: Floats) -> Floats:
    end = [0.0]
    for before, need, duration in zip(previous.data, needs.data, seconds.data, strict=True):
        lane_free, input_ready = end[before], end[need]
        # Not max(), whose call would cost more than the rest of the loop.
        end.append((lane_free if lane_free > input_ready else input_ready) + duration)
    return np.fromiter(end, np.float64, len(end))


def _run_by_level(graph: TaskGraph, previous: Ints, needs: Ints, seconds: Floats) -> Floats:
    end = np.zeros(len(graph) + 1)
    own = end[1:]
    for first, stop in pairwise(np.bincount(graph.levels.astype(np.int64)).cumsum().tolist()):
        starts = np.maximum(end[previous[first:stop]], end[needs[first:stop]])
        np.add(starts, seconds[first:stop], out=own[first:stop])
    return end


def run_many(graph: TaskGraph, seconds: Floats) -> Floats:
    """As `run_fast`, with a column of `seconds` per case. It pays from about 16 cases."""
    needs, previous = graph.needs.tolist(), graph.previous.tolist()
    end = np.zeros((len(graph) + 1, seconds.shape[1]))
    for task in graph.order:
        row = end[task]
        np.maximum(end[previous[task]], end[needs[task]], out=row)
        row += seconds[task]
    return end[:-1]
