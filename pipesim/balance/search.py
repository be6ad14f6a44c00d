"""The split with the shortest simulated step that fits in memory.

A few simulations teach a `Forecast`, whose best guess is simulated in turn. Then every split that
its bounds cannot rule out is simulated, if they are few enough: that proves the result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipesim.balance.forecast import ROUNDING, Forecast
from pipesim.balance.paths import critical_chain
from pipesim.balance.proposals import contenders, descend, first_guesses
from pipesim.balance.rates import rates_of
from pipesim.cost.price import price
from pipesim.cost.table import Costs, ErrorBars, RankCost
from pipesim.frameworks import framework_of
from pipesim.graph.tasks import TaskGraph
from pipesim.schedule.actions import Ints
from pipesim.schedule.catalog import AUTO
from pipesim.sim.graphs import graph_of
from pipesim.sim.memory import rank_memories
from pipesim.sim.result import Result
from pipesim.sim.timeline import time_graph
from pipesim.spec.job import Job, Workload

# Effort is counted in tasks of the fast engine, never in seconds, so that results repeat.
BALANCE_EFFORT = 6_000_000
SIMPY_EFFORT = 10  # per task
_STAGE_EFFORT, _TRIAL_EFFORT = 150, 3000  # pricing and bookkeeping
ROUNDS = 32
_LEAST_REACH = 2


class Limit(NamedTuple):
    """What a search may use: a share of each device's memory, less the error's if `has_room`."""

    share: float = 1.0
    has_room: bool = False

    def allocatable_bytes(self, rank: RankCost, bars: ErrorBars | None) -> float:
        if rank.capacity_bytes is None:
            return math.inf
        room = bars.memory[1] + ROUNDING if self.has_room and bars else 0
        usable_bytes = self.share * rank.capacity_bytes * (1 - room)
        return max((usable_bytes - rank.overhead_bytes) / (1 + rank.fragmentation), 1.0)


FULL, ROOMY = Limit(), Limit(has_room=True)


def balance(job: Job, effort: float = 1.0) -> Job:
    """The job with counts for a balanced split and for automatic recomputation.

    With `effort` 0, the split is the best of a few guesses and is not proven.
    """
    assert isinstance(job.work, Workload)
    rounds = round(effort * ROUNDS)
    search = SplitSearch(job)
    search.improve(rounds or 2, BALANCE_EFFORT)
    if not search.best.fits:
        search.improve(ROUNDS, BALANCE_EFFORT)
    if job.work.balance and effort:
        search.settle(effort * BALANCE_EFFORT)
    if search.best.fits or not job.work.balance:
        return replace(job, work=search.best.job.work)
    recompute = "full" if job.work.recompute == "auto" else job.work.recompute
    unlimited = SplitSearch(
        replace(job, work=replace(job.work, recompute=recompute)), Limit(math.inf)
    )
    unlimited.improve(rounds, BALANCE_EFFORT)
    warning = "found no split that fits in memory; this is the fastest without that limit"
    return replace(job, work=unlimited.best.job.work, warnings=(*job.warnings, warning))


@dataclass(eq=False)
class Trial:
    """`time_s` is from the fast engine, and so a lower bound, until `result` is there."""

    job: Job
    split: Ints
    costs: Costs
    fullness: float  # of the fullest rank: 1 is the limit
    time_s: float = math.inf
    result: Result | None = None

    @property
    def fits(self) -> bool:
        return self.fullness <= 1


class SplitSearch:
    """`uniform` recomputes alike on every stage."""

    def __init__(self, job: Job, limit: Limit = FULL, uniform: bool = False) -> None:
        assert isinstance(job.work, Workload)
        self._job, self._work = with_stand_in(job), job.work
        self._trials: dict[bytes, Trial] = {}
        self.effort = 0
        self._reach = 4 * _LEAST_REACH  # how many layers one round may move
        self._rates = rates_of(self._job)
        self._least = _least_layers(job, self._rates.layers)
        costs = self._priced(np.array(self._work.layers_per_stage), None)[1]
        graph = self._graph_for(costs)
        self._schedule = graph.schedule
        self._trial_effort = len(graph) + _STAGE_EFFORT * len(job.placement) + _TRIAL_EFFORT
        limits = np.array([limit.allocatable_bytes(rank, costs.error_bars) for rank in costs.ranks])
        self._forecast = Forecast(graph, self._rates, self._work.recompute, uniform, limits)
        self.effort += 2 * self._trial_effort
        self._try(self._starts[0])

    @staticmethod
    def first_effort(job: Job) -> int:
        """About what it takes to set a search up, with its first trial."""
        stages = len(job.placement)
        visits = stages * job.shape.microbatches * job.shape.splits
        return 3 * (4 * visits + _STAGE_EFFORT * stages + _TRIAL_EFFORT)

    @property
    def best(self) -> Trial:
        """The fastest that fits, or else the nearest miss. SimPy's figures come before bounds."""
        trials = self._trials.values()
        return min(trials, key=lambda t: (max(t.fullness, 1), t.result is None, t.time_s))

    def improve(self, rounds: int, effort: float = math.inf) -> None:
        """Simulate the forecast's favourite, until it is one that was simulated before."""
        if not self._work.balance or effort <= 0:
            return
        stop = self.effort + effort
        for split in self._starts:
            self._try(split)
        for _ in range(rounds):
            split = descend(self._forecast, self.best.split, self._least, max_steps=self._reach)
            self.effort += self._trial_effort
            if split.tobytes() in self._trials or self.effort > stop:
                return
            self._try(split)
            if self.best.split is split:
                self._reach = min(2 * self._reach, self._rates.layers)
            else:  # the forecast is wrong this far from what it has seen
                moved = int(abs(split - self.best.split).sum()) // 2
                self._reach = max(_LEAST_REACH, min(self._reach, moved) // 2)

    def confirm(self) -> None:
        """Time the best on SimPy."""
        self._confirm(math.inf, stop=0)

    def settle(self, effort: float, cutoff_s: float = math.inf) -> bool:
        """Time the best on SimPy. True if no split is faster than it, or than `cutoff_s`."""
        stop = self.effort + effort
        cutoff_s = self._confirm(cutoff_s, stop)
        splits = (
            contenders(self._forecast, self._least, cutoff_s)
            if self._work.balance
            else self.best.split[None]
        )
        self.effort += 30 * _TRIAL_EFFORT if splits is None else _TRIAL_EFFORT + 4 * len(splits)
        if splits is None:
            return False
        splits = splits[[split.tobytes() not in self._trials for split in splits]]
        patience = ROUNDS // 2
        while len(splits := self._undecided(splits, cutoff_s)) and self.effort < stop:
            chains_s, fullness = self._forecast.outlook(splits, "likely")
            likely_s = np.where(fullness.max(axis=1) <= 1, chains_s.max(axis=1), math.inf)
            if self.effort + len(splits) * self._trial_effort > stop:  # no proof is in reach
                patience -= 1
                if likely_s.min() >= min(cutoff_s, self._fastest_s()) * (1 - 1e-6) or not patience:
                    return False
            chosen = int(likely_s.argmin())
            self._try(splits[chosen])
            self.effort += 4 * len(splits)
            splits = np.delete(splits, chosen, axis=0)
            cutoff_s = self._confirm(cutoff_s, stop)
        return not len(splits) and not self._unconfirmed(cutoff_s)

    def _undecided(self, splits: Ints, cutoff_s: float) -> Ints:
        if not len(splits):
            return splits
        chains_s, fullness = self._forecast.outlook(splits, "certain")
        faster = chains_s.max(axis=1) < cutoff_s * (1 - ROUNDING)
        undecided: Ints = splits[faster & (fullness.max(axis=1) <= 1 + ROUNDING)]
        return undecided

    def _fastest_s(self) -> float:
        return min(trial.time_s for trial in self._trials.values())

    def _unconfirmed(self, cutoff_s: float) -> list[Trial]:
        waiting = (trial for trial in self._trials.values() if trial.result is None)
        return [trial for trial in waiting if trial.time_s < cutoff_s * (1 - ROUNDING)]

    def _confirm(self, cutoff_s: float, stop: float) -> float:
        """Run on SimPy the trials that may beat `cutoff_s`, and return the new time to beat."""
        if self.best.result:
            cutoff_s = min(cutoff_s, self.best.time_s)
        while waiting := self._unconfirmed(cutoff_s):
            if self.effort >= stop and self.best.result:
                break
            trial = min(waiting, key=lambda trial: trial.time_s)
            graph = self._graph_for(trial.costs)
            trial.result = Result(trial.job, time_graph(graph, trial.costs))
            trial.time_s = trial.result.step_time_s
            cutoff_s = min(cutoff_s, trial.time_s)
            self.effort += SIMPY_EFFORT * len(graph)
        return cutoff_s

    @cached_property
    def _starts(self) -> list[Ints]:
        given = np.array(self._work.layers_per_stage)
        if not self._work.balance:
            return [given]
        return [*first_guesses(self._rates, self._job.placement, self._least), given]

    def _try(self, split: Ints) -> None:
        """Recompute as little as fits, and time the split if it does."""
        if split.tobytes() in self._trials:
            return
        forecast, splits = self._forecast, split[None]
        levels, top = forecast.levels(splits, "certain"), forecast.top_levels(splits)
        while True:
            recomputed = forecast.recomputed(splits, levels)
            job, costs = self._priced(split, recomputed[0])
            contents = self._rates.contents(splits, recomputed)[0]
            memories = rank_memories(self._schedule, costs)
            forecast.learn_peaks(memories, contents)
            fullness = np.array([[rank.peak_bytes for rank in memories]]) / forecast.limits_bytes
            rising = forecast.raised(fullness > 1) & (levels < top)
            self.effort += self._trial_effort // 2
            if not rising.any():
                break
            levels = np.maximum(levels + rising, forecast.levels(splits, "certain"))
        trial = self._trials[split.tobytes()] = Trial(job, split, costs, float(fullness.max()))
        if trial.fits:
            timeline = time_graph(self._graph_for(costs), costs, "fast")
            trial.time_s = timeline.step_time_s
            forecast.learn_chain(critical_chain(timeline, self._rates, contents))
            self.effort += self._trial_effort // 2

    def _priced(self, split: Ints, recomputed: Ints | None) -> tuple[Job, Costs]:
        recompute = self._work.recompute
        if recompute == "auto" or isinstance(recompute, tuple):
            recompute = "none" if recomputed is None else tuple(recomputed.tolist())
        counts = tuple(split.tolist())
        work = replace(self._work, layers_per_stage=counts, balance=False, recompute=recompute)
        job = replace(self._job, work=work)
        return job, price(job)

    def _graph_for(self, costs: Costs) -> TaskGraph:
        return graph_of(self._job, costs.step_options(self._job.sync_optimizer))


def _least_layers(job: Job, layers: int) -> Ints:
    least = np.zeros(len(job.placement), np.int64)
    least[1:-1] = not framework_of(job.framework).empty_stages and len(least) - 2 <= layers
    return least


def with_stand_in(job: Job) -> Job:
    """`auto` has no order until its costs are known: take the named schedule most like it."""
    if job.schedule != AUTO:
        return job
    if job.shape.chunks > 1:
        return replace(job, schedule="zb-v")
    is_roomy = (job.max_in_flight or 0) >= 2 * job.shape.ranks - 1
    return replace(job, schedule="zb-h2" if is_roomy else "zb-h1")
