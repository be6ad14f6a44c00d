"""The reference engine: one SimPy process per lane. Only here do lanes compete for a port."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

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
    needs, durations, port_of = graph.needs.tolist(), seconds.tolist(), ports.tolist()
    shared: dict[int, SharedPort] = defaultdict(lambda: SharedPort(env))
    end: list[float | None] = [None] * len(graph)
    end.append(0.0)  # the entry that NOTHING indexes
    awaited: dict[int, simpy.Event] = defaultdict(env.event)  # made on demand: events are costly

    def lane(tasks: range) -> Iterator[simpy.Event]:
        for task in tasks:
            if end[needs[task]] is None:
                yield awaited[needs[task]]
            if duration := durations[task]:
                port = port_of[task]
                yield env.timeout(duration) if port == NOTHING else shared[port].transfer(duration)
            end[task] = env.now
            if task in awaited:
                awaited.pop(task).succeed()

    for first, stop in pairwise(graph.lane_starts.tolist()):
        env.process(lane(range(first, stop)))  # type: ignore[arg-type]
    env.run()
    if awaited:  # SimPy returns quietly when processes are stuck
        raise RuntimeError(f"the simulation stopped before {graph.task(min(awaited))}")
    return np.array(end[:-1], dtype=np.float64)
