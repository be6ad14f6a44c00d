"""The reference engine: one SimPy process per lane. Only here do lanes compete for a port."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator
from itertools import pairwise
from typing import Any

import numpy as np
import simpy

from pipesim.graph.tasks import NOTHING, TaskGraph
from pipesim.schedule.actions import Ints
from pipesim.sim.durations import Floats


class SharedPort:
    """Transfers under way share the port's rate equally, as flows on one network adapter do."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._left_s: dict[simpy.Event, float] = {}  # what each would need with the port to itself
        self._settled_at = 0.0
        self._next_end: simpy.Event | None = None

    def transfer(self, seconds: float) -> simpy.Event:
        if self._left_s:
            self._advance((self._env.now - self._settled_at) / len(self._left_s))
        done = self._env.event()
        self._left_s[done] = seconds
        self._await_next_end()
        return done

    def _advance(self, progress_s: float) -> None:
        for done, left_s in list(self._left_s.items()):
            self._left_s[done] = left_s - progress_s
            if left_s <= progress_s:
                del self._left_s[done]
                done.succeed()

    def _await_next_end(self) -> None:
        self._settled_at = self._env.now
        self._next_end = None
        if self._left_s:
            shortest_s = min(self._left_s.values())
            self._next_end = self._env.timeout(shortest_s * len(self._left_s), shortest_s)
            self._next_end.callbacks.append(self._on_end)

    def _on_end(self, end: simpy.Event) -> None:
        if end is self._next_end:  # else a later arrival has moved the end
            self._advance(end.value)  # type: ignore[arg-type]
            self._await_next_end()


def run_simpy(graph: TaskGraph, seconds: Floats, ports: Ints) -> Floats:
    """The end time of every task."""
    env = simpy.Environment()
    timeout, event = env.timeout, env.event
    shared: dict[int, SharedPort] = defaultdict(lambda: SharedPort(env))
    end: list[float | None] = [None] * len(graph)
    end.append(0.0)  # the entry that NOTHING indexes
    # A task's event is its timeout once it runs. Before that, an event made on demand collects
    # those who wait, and hands them over, which saves SimPy a trip through its queue.
    events: list[Any] = [None] * len(graph)

    def lane(first: int, stop: int) -> Generator[simpy.Event, None, None]:
        columns = (column[first:stop].tolist() for column in (graph.needs, seconds, ports))
        for task, need, duration, port in zip(range(first, stop), *columns, strict=True):
            if end[need] is None:
                if events[need] is None:
                    events[need] = event()
                yield events[need]
            waiting = events[task]
            if duration:
                running = timeout(duration) if port == NOTHING else shared[port].transfer(duration)
                if waiting is not None:
                    running.callbacks += waiting.callbacks
                events[task] = running
                yield running
            elif waiting is not None:
                waiting.succeed()
            end[task], events[task] = env.now, None

    lanes = [env.process(lane(*bounds)) for bounds in pairwise(graph.lane_starts.tolist())]
    env.run()
    if any(process.is_alive for process in lanes):  # SimPy returns quietly when they are stuck
        raise RuntimeError(f"the simulation stopped before {graph.task(end.index(None))}")
    return np.array(end[:-1], dtype=np.float64)
