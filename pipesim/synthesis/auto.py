"""`auto`: the fastest schedule found within the memory, and a bound that none can beat.

The search times its candidates by a model of its own, which knows only passes and links. The last
word belongs to the engine that reports the result, where the named schedules compete too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import inf, isclose

import numpy as np

from pipesim.cost.table import Costs
from pipesim.graph.lower import lower
from pipesim.graph.tasks import NOTHING
from pipesim.schedule.actions import Schedule
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.sim.durations import task_ports
from pipesim.sim.timeline import Engine, Timeline, time_graph
from pipesim.spec.job import Job
from pipesim.synthesis.bound import lower_bound_s
from pipesim.synthesis.problem import Problem, one_at_a_time, pose
from pipesim.synthesis.search import CLOSE_ENOUGH, search

_ROUNDING = 1e-9
_NOTABLE_SHARING = 0.005  # of the step time
_SHARED_SLOWDOWN = 2.0  # of a message that meets another at its port


def best_timeline(
    job: Job, costs: Costs, engine: Engine = "simpy", effort: float = 1.0
) -> tuple[Timeline, float]:
    """The timed schedule and the lower bound in seconds. `effort` 0 tries only two policies."""
    problem = pose(job, costs)
    bound_s = lower_bound_s(problem, shares_ports=engine != "fast")
    named = [schedule for schedule in _named(job) if problem.fits(schedule)]
    contest = _Contest(problem, costs, engine)
    for schedule in named or [one_at_a_time(problem)]:
        contest.enter(schedule)
    trims = job.max_in_flight is None
    goal_s = bound_s * (1 + CLOSE_ENOUGH)
    if contest.unshared_s > goal_s or contest.winner().step_time_s > goal_s:
        contest.enter(search(problem, named, effort, trims))
    if effort and contest.winner().step_time_s > contest.unshared_s * (1 + _NOTABLE_SHARING):
        crowded = replace(problem, send_s=_SHARED_SLOWDOWN * problem.send_s)
        contest.enter(search(crowded, [], effort / 3, trims))
    winner = contest.winner()
    meets_bound = isclose(winner.step_time_s, bound_s, rel_tol=_ROUNDING)
    return winner, winner.step_time_s if meets_bound else bound_s


def _named(job: Job) -> Iterator[Schedule]:
    """Each distinct named schedule that has the job's placement."""
    shape, seen = job.shape, set()
    for name, family in FAMILIES.items():
        takes_chunks = family.any_chunks or family.chunks == shape.chunks
        same_places = family.placement(shape.ranks, shape.chunks) == job.placement
        if takes_chunks and same_places and family.fits_csv:
            schedule = generate(name, shape)
            if (order := np.concatenate(schedule.rows).tobytes()) not in seen:
                seen.add(order)
                yield schedule


@dataclass
class _Contest:
    """Sharing a port only adds time, so SimPy runs only the entries that could still win."""

    problem: Problem
    costs: Costs
    engine: Engine
    _entries: list[Timeline] = field(default_factory=list)  # from the fast engine, fastest first
    _reported: dict[Timeline, Timeline] = field(default_factory=dict)

    def enter(self, schedule: Schedule | None) -> None:
        if schedule is not None:
            graph = lower(schedule, self.costs.step_options(self.problem.together))
            self._entries.append(time_graph(graph, self.costs, "fast"))
            self._entries.sort(key=lambda entry: entry.step_time_s)

    @property
    def unshared_s(self) -> float:
        return self._entries[0].step_time_s

    def winner(self) -> Timeline:
        """Of equally fast schedules, the one that needs least memory."""
        best_s, timed = inf, []
        for entry in self._entries:
            if entry.step_time_s <= best_s:
                timed.append(self._as_reported(entry))
                best_s = min(best_s, timed[-1].step_time_s)
        tied = (entry for entry in timed if entry.step_time_s == best_s)
        return min(tied, key=lambda entry: self.problem.peaks(entry.graph.schedule).max())

    def _as_reported(self, entry: Timeline) -> Timeline:
        """Without ports the two engines agree to the bit."""
        if self.engine == "fast" or (task_ports(entry.graph, self.costs) == NOTHING).all():
            return entry
        if entry not in self._reported:
            self._reported[entry] = time_graph(entry.graph, self.costs, self.engine)
        return self._reported[entry]
