"""A quick stand-in for simulating a run again with other constants.

The critical path is held fixed, as a count of each kind of task, so that only the price list has
to be made anew. It is exact at the constants that it was made with.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pipesim.accuracy.constants import Values, with_values
from pipesim.accuracy.prediction import counted_gib
from pipesim.accuracy.runs import Run
from pipesim.cost.price import price
from pipesim.graph.tasks import HAS_MICROBATCH, Lane, TaskGraph
from pipesim.schedule.actions import Ints
from pipesim.sim.breakdown import critical_path
from pipesim.sim.durations import task_seconds
from pipesim.sim.memory import RankMemory, rank_memories
from pipesim.sim.result import Result
from pipesim.sim.timeline import Timeline


class StandIn:
    def __init__(self, run: Run, result: Result) -> None:
        self.run, self._job = run, result.job
        self._schedule = result.schedule
        self._samples, self._counts = _path_by_kind(result.timeline)
        self._scale = result.step_time_s / (
            self._counts @ task_seconds(self._samples, result.costs)
        )

    def step_time_s(self, values: Values) -> float:
        costs = price(with_values(self._job, values))
        return float(self._scale * (self._counts @ task_seconds(self._samples, costs)))

    def memory_gib(self, values: Values) -> float:
        return counted_gib(self.run, self._memories(values))

    def fullness(self, values: Values) -> float:
        ranks = self._memories(values)
        return max(rank.device_bytes / (rank.cost.capacity_bytes or math.inf) for rank in ranks)

    def _memories(self, values: Values) -> tuple[RankMemory, ...]:
        return rank_memories(self._schedule, price(with_values(self._job, values)))


def _path_by_kind(timeline: Timeline) -> tuple[TaskGraph, Ints]:
    """A graph of one task for each price on the critical path, and how often each occurs there."""
    graph, variants = timeline.graph, timeline.costs.variant_of_microbatch
    path = np.array(critical_path(timeline))
    opens = timeline.windows[np.diff(timeline.windows).argmax(), 0]
    path = path[timeline.end[path] > opens]
    index = graph.index[path] * (~HAS_MICROBATCH[graph.kind[path]] | (variants is not None))
    prices = np.stack([graph.kind[path], graph.stage[path], graph.paired[path], index])
    prices = np.vstack([prices, graph.piece[path]])
    _, first, counts = np.unique(prices, axis=1, return_index=True, return_counts=True)
    # The final backwards come along, uncounted, since filling a bucket is a share of one.
    tasks = np.concatenate([graph.final_backwards, path[first]])
    samples = replace(
        graph,
        lanes=tuple(Lane("compute", rank) for rank in graph.rank[tasks].tolist()),
        lane_starts=np.arange(len(tasks) + 1),
        final_backwards=np.arange(len(graph.final_backwards)),
        **{
            name: getattr(graph, name)[tasks]
            for name in ("kind", "stage", "index", "piece", "paired", "needs")
        },
    )
    return samples, np.concatenate([np.zeros_like(graph.final_backwards), counts])
