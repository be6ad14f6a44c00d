"""A task graph with its times."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from pipesim.cost.table import Costs
from pipesim.graph.tasks import IS_WORK, NOTHING, Kind, TaskGraph
from pipesim.schedule.actions import Ints
from pipesim.sim.durations import Floats, task_ports, task_seconds
from pipesim.sim.fast import run_fast

Engine = Literal["simpy", "fast"]


@dataclass(frozen=True, eq=False)
class Timeline:
    graph: TaskGraph
    costs: Costs
    seconds: Floats  # each task's own time; a transfer on a shared port lasts longer
    end: Floats

    @cached_property
    def start(self) -> Floats:
        end = np.append(self.end, 0.0)  # the entry that NOTHING indexes
        start: Floats = np.maximum(end[self.graph.previous], end[self.graph.needs])
        return start

    @cached_property
    def windows(self) -> Floats:
        """For each rank, the start and end of the time that counts as its step.

        If ranks step together, that is the whole timeline. If each goes on to its next step
        alone, it is the rank's span from its first pass, and the gather that precedes it.
        """
        graph = self.graph
        ranks = graph.schedule.ranks
        if graph.options.sync_optimizer:
            return np.tile([0.0, self.end.max()], (ranks, 1))
        first = np.array([graph.passes_of(rank)[0] for rank in range(ranks)])
        starts = self.start[first]
        if graph.options.gather == "overlapped":
            starts -= [self.costs.syncs[stage].gather_lead_s for stage in graph.stage[first]]
        ends = np.zeros(ranks)
        closing = np.flatnonzero((graph.kind == Kind.UPDATE) | (graph.kind == Kind.GATHER))
        np.maximum.at(ends, graph.rank[closing], self.end[closing])
        return np.stack([starts, ends], axis=1)

    @property
    def step_time_s(self) -> float:
        return float(np.diff(self.windows).max())

    @cached_property
    def busy_s(self) -> Floats:
        """Per rank, the time in passes and in the optimizer."""
        graph = self.graph
        return np.add.reduceat(
            self.seconds * IS_WORK[graph.kind], graph.lane_starts[: graph.schedule.ranks]
        )

    @property
    def bubble_fraction(self) -> float:
        return max(0.0, 1 - float(self.busy_s.mean()) / self.step_time_s)

    def chain_to(self, task: int) -> Ints:
        """From the task back to the start, always by the predecessor that ended last."""
        graph, end = self.graph, np.append(self.end, -1.0)  # the entry that NOTHING indexes
        cause = np.where(end[graph.previous] >= end[graph.needs], graph.previous, graph.needs).data
        chain = []
        while task != NOTHING:
            chain.append(task)
            task = cause[task]
        return np.array(chain)

    def execution_order(self) -> list[int]:
        """The tasks by start time, with ties in an order that respects their dependencies."""
        order = np.array(self.graph.order)
        return order[np.argsort(self.start[order], kind="stable")].tolist()  # type: ignore[no-any-return]


def time_graph(graph: TaskGraph, costs: Costs, engine: Engine = "simpy") -> Timeline:
    seconds = task_seconds(graph, costs)
    if engine == "fast":
        return Timeline(graph, costs, seconds, run_fast(graph, seconds))
    from pipesim.sim.engine import run_simpy

    return Timeline(graph, costs, seconds, run_simpy(graph, seconds, task_ports(graph, costs)))
