"""`auto`: the fastest schedule found within the memory, and a bound that none can beat."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

import numpy as np

from pipesim.cost.table import Costs
from pipesim.graph.lower import lower
from pipesim.graph.tasks import TaskGraph
from pipesim.schedule.actions import Pass, Schedule
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.sim.timeline import Engine, time_graph
from pipesim.spec.job import Job
from pipesim.synthesis.bound import lower_bound_s
from pipesim.synthesis.passes import Passes
from pipesim.synthesis.problem import Problem, one_at_a_time, pose
from pipesim.synthesis.search import Search
from pipesim.synthesis.timing import time_rows

FULL_EFFORT = 700_000  # passes timed: about a second
_DISPATCH_SHARE = 0.3
_CLOSE_ENOUGH = 1e-5  # of the bound


def synthesise(
    job: Job, costs: Costs, engine: Engine = "simpy", effort: float = 1.0
) -> tuple[Schedule, float]:
    """The schedule and the lower bound in seconds. With `effort` 0 it tries only a few policies."""
    problem = pose(job, costs)
    bound_s = lower_bound_s(problem)
    named = [schedule for schedule in _named(job) if problem.fits(schedule)]
    found = _search(problem, named, bound_s, effort * FULL_EFFORT)
    options = costs.step_options(job.sync_optimizer)
    graphs = [lower(each, options) for each in [*named, *found] or [one_at_a_time(problem)]]
    step_s, schedule = _fastest(graphs, costs, engine)
    return schedule, min(bound_s, step_s) if bound_s < step_s * (1 + 1e-9) else bound_s


def _named(job: Job) -> Iterator[Schedule]:
    """Each distinct named schedule that has the job's placement."""
    shape, seen = job.shape, []
    for name, family in FAMILIES.items():
        takes_chunks = family.any_chunks or family.chunks == shape.chunks
        if takes_chunks and family.placement(shape.ranks, shape.chunks) == job.placement:
            schedule = generate(name, shape)
            if (order := np.concatenate(schedule.rows).tobytes()) not in seen:
                seen.append(order)
                yield schedule


def _search(
    problem: Problem, named: list[Schedule], bound_s: float, effort: float
) -> list[Schedule]:
    goal_s = bound_s * (1 + _CLOSE_ENOUGH)
    searches = [
        Search(Passes(problem, whole), bound_s, goal_s) for whole in _ways_to_split(problem)
    ]
    for search in searches:
        for schedule in named:
            rows = search.passes.from_schedule(schedule)
            if problem.fits(search.passes.to_schedule(rows)) and (
                timing := time_rows(search.passes, rows)
            ):
                search.offer(timing.step_s, rows)
        search.dispatch(_DISPATCH_SHARE * effort / len(searches))
    best = min(searches, key=lambda search: search.best_s)
    best.anneal((1 - _DISPATCH_SHARE) * effort)
    return [best.passes.to_schedule(best.rows)] if best.best_s < inf else []


def _ways_to_split(problem: Problem) -> Iterator[np.ndarray]:
    """Which backwards stay whole. Splitting all is best unless it costs time or memory."""
    _, whole_s, input_s, weight_s = problem.seconds
    none = np.zeros(whole_s.shape, dtype=np.bool_)
    yield none
    _, whole_need, input_need, weight_need = problem.need
    split_need = np.maximum(input_need, problem.change[Pass.INPUT_GRAD] + weight_need)
    if (input_s + weight_s > whole_s * (1 + 1e-9)).any() or (split_need > whole_need).any():
        yield ~none


def _fastest(graphs: list[TaskGraph], costs: Costs, engine: Engine) -> tuple[float, Schedule]:
    """Sharing a port only adds time, so SimPy need not run a graph that is slower without that."""
    times_s = [time_graph(graph, costs, "fast").step_time_s for graph in graphs]
    best_s, best = inf, graphs[0]
    for number in np.argsort(times_s, kind="stable"):
        if times_s[number] >= best_s:
            break
        shares = engine != "fast" and len(graphs) > 1 and any(s.port for s in costs.syncs)
        shares |= engine != "fast" and any(c.send_activation.port for c in costs.stages)
        step_s = time_graph(graphs[number], costs).step_time_s if shares else times_s[number]
        if step_s < best_s:
            best_s, best = step_s, graphs[number]
    return best_s, best.schedule
