"""Spends a fixed effort on list scheduling under many policies, and then on annealing.

Effort is counted in passes handled and never in seconds, so the outcome is the same everywhere.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from math import inf
from random import Random

import numpy as np
from numpy.typing import NDArray

from pipesim.schedule.actions import Pass, Schedule
from pipesim.synthesis.anneal import Annealer
from pipesim.synthesis.bound import lower_bound_s
from pipesim.synthesis.greedy import Dispatcher, Policy
from pipesim.synthesis.passes import Passes, Rows
from pipesim.synthesis.policies import FIRST_STYLES, Style, nudged, policy_of, random_style
from pipesim.synthesis.problem import Problem, one_at_a_time
from pipesim.synthesis.timing import time_rows

FULL_EFFORT = 700_000  # in passes timed: about a second
CLOSE_ENOUGH = 1e-5  # to the bound, as a share of it
_OVERHEAD = 8  # the effort of building and judging the candidates, for each of their passes
_MOST_ANNEALED = 1500  # passes; with more, trying further policies gains more
_TRIM_TOLERANCE = 5e-4  # the share of the step time that is given up to leave memory unused
_HEAT = 70.0  # the first temperature is a mean pass's time, times this over the number of passes
_FEWEST_ROUNDS = 4  # of annealing; a tiny case settles early, and has time for more
_SWEEPS_PER_ROUND = 700
_RUNS_PER_CHOICE = 8


def search(problem: Problem, seeds: list[Schedule], effort: float, trims: bool) -> Schedule | None:
    """With `trims`, memory that buys no time is left unused. None if no policy fits the memory."""
    bound_s = lower_bound_s(problem)
    passes = 3 * problem.stages * problem.microbatches
    anneal_share = 0.8 * max(0.0, 1 - passes / _MOST_ANNEALED)
    left = (1 - anneal_share) * effort * FULL_EFFORT - _OVERHEAD * passes
    runs = int(left / (3 * passes + 200))
    choices = _whole_backwards(problem, bound_s)[: max(1, runs // 4)]
    climbs = [_Climb(Passes(problem, whole), bound_s) for whole in choices]
    trim_runs = min(6, max(0, runs // 4)) if trims else 0
    runs -= trim_runs
    while len(climbs) > 1:  # half of the choices drop out in each round
        each_runs = min(_RUNS_PER_CHOICE, max(1, runs // 3 // len(climbs)))
        for climb in climbs:
            climb.vary(each_runs)
        runs -= each_runs * len(climbs)
        climbs = sorted(climbs, key=lambda climb: climb.step_s)[: (len(climbs) + 1) // 2]
    best, aim_runs = climbs[0], min(5, max(0, runs // 5))
    style_runs = max(2, int(0.4 * runs), min(runs - aim_runs, 20))
    best.vary(style_runs)
    best.aim(aim_runs)
    best.nudge(runs - style_runs - aim_runs)
    if best.step_s == inf:  # there is no room for a pending weight gradient
        best = _Climb(Passes(problem, np.ones_like(best.passes.whole)), bound_s)
        best.vary(2)
    if best.step_s < inf:
        best = _trimmed(best, trim_runs)
    if anneal_share and effort:
        best.anneal(seeds, anneal_share * effort * FULL_EFFORT)
    return best.passes.to_schedule(best.rows) if best.step_s < inf else None


def _whole_backwards(problem: Problem, bound_s: float) -> list[NDArray[np.bool_]]:
    """Choices of the backwards that stay whole, best first. None need to if splitting is free."""
    forward_s, whole_s, input_s, weight_s = problem.seconds
    _, whole_need, input_need, weight_need = problem.need
    split_need = np.maximum(input_need, problem.change[Pass.INPUT_GRAD] + weight_need)
    none = np.zeros(whole_s.shape, dtype=np.bool_)
    if (input_s + weight_s <= whole_s * (1 + 1e-9)).all() and (split_need <= whole_need).all():
        return [none]
    # While the last gradient travels back to stage 0, weight gradients are all a rank has to do.
    return_s = (input_s + problem.send_s[1]).mean(axis=1).cumsum()
    later_s = weight_s[:, ::-1].cumsum(axis=1)[:, ::-1] - weight_s
    early = later_s >= return_s[:, None]
    rank_of = np.array(problem.placement)
    work_s = np.bincount(rank_of, (forward_s + input_s + weight_s).sum(axis=1))
    work_s += forward_s.mean(axis=1).cumsum()[: problem.ranks] * problem.together
    is_busiest = (work_s >= min(bound_s, 0.995 * work_s.max()))[rank_of, None]
    choices = [early & is_busiest, ~none, none, early]
    return list({choice.tobytes(): choice for choice in choices}.values())


class _Climb:
    """The best policy and rows so far, for one choice of whole backwards and one room."""

    def __init__(self, passes: Passes, bound_s: float) -> None:
        self.passes, self.bound_s = passes, bound_s
        self.goal_s = bound_s * (1 + CLOSE_ENOUGH) - passes.problem.opening_s
        self.step_s: float = inf
        self.rows: Rows = []
        self.style = FIRST_STYLES[0]
        self.policy = policy_of(self.style, passes, bound_s)
        self._dispatcher, self._random, self._runs = Dispatcher(passes), Random(0), 0

    def vary(self, runs: int) -> None:
        """Try the first styles, and then variations on the best."""
        is_v = self.passes.problem.stages > self.passes.problem.ranks
        for _ in self._until_goal(runs):
            is_first = self._runs < len(FIRST_STYLES)
            self._try(
                FIRST_STYLES[self._runs] if is_first else self.style.varied(self._random, is_v)
            )

    def aim(self, runs: int) -> None:
        """Bisect on the step time that ranks aim for. Too low an aim does as much harm as none."""
        pass_s, missed = float(self.passes.seconds_by_level.mean()), 0.0
        for _ in self._until_goal(runs if self.step_s < inf else 0):
            before_s = self.step_s
            slack = (missed + (before_s - self.goal_s) / pass_s) / 2
            self._try(self.style._replace(slack=slack))
            missed = missed if self.step_s < before_s else slack

    def nudge(self, runs: int) -> None:
        for _ in self._until_goal(runs):
            self.keeps(nudged(self.policy, self.passes, self._random))

    def _until_goal(self, runs: int) -> Iterator[int]:
        return takewhile(lambda _: self.step_s > self.goal_s, range(runs))

    def _try(self, style: Style) -> None:
        if self.keeps(policy_of(style, self.passes, self.bound_s)):
            self.style = style

    def keeps(self, policy: Policy) -> bool:
        """Run the policy, and keep it unless it is worse, so that the climb crosses plateaus."""
        self._runs += 1
        step_s, rows = self._dispatcher.run(policy)
        if step_s > self.step_s:
            return False
        self.policy, self.step_s, self.rows = policy, step_s, rows
        return True

    def anneal(self, seeds: list[Schedule], effort: float) -> None:
        """Every other round starts from an unrelated policy, in case the best is in a dead end."""
        passes = self.passes
        for rows in map(passes.from_schedule, seeds):
            if passes.problem.fits(passes.to_schedule(rows)) and (timed := time_rows(passes, rows)):
                self._offer(timed.step_s, rows)
        annealer = Annealer(passes, self._random)
        heat_s = float(passes.seconds_by_level.mean()) * min(1.0, _HEAT / passes.count)
        rounds = max(_FEWEST_ROUNDS, int(effort / (_SWEEPS_PER_ROUND * passes.count)))
        for turn in range(rounds):
            if not self.goal_s < self.step_s < inf:
                return
            rows = self._fresh_rows() if turn % 2 and passes.count < 4 * _HEAT else self.rows
            self._offer(*annealer.run(rows, int(effort / rounds), heat_s, self.goal_s))

    def _fresh_rows(self) -> Rows:
        policy = policy_of(random_style(self._random), self.passes, self.bound_s)
        most = np.minimum(policy.most_in_flight, self._random.randint(2, self.passes.stride))
        step_s, rows = self._dispatcher.run(replace(policy, most_in_flight=most))
        return rows if step_s < inf else self.rows

    def _offer(self, step_s: float, rows: Rows) -> None:
        if step_s < self.step_s:
            self.step_s, self.rows = step_s, rows


def _trimmed(best: _Climb, runs: int) -> _Climb:
    """Bisect on the bytes that every rank leaves unused. A policy takes all that it is given."""
    problem, whole = best.passes.problem, best.passes.whole
    room = np.where(np.isfinite(problem.room), problem.room, 0.0)  # without a limit, count down
    fine = (room - problem.peaks(best.passes.to_schedule(best.rows))).min()
    too_much = (room - problem.peaks(one_at_a_time(problem))).min()
    limit_s = best.step_s * (1 + _TRIM_TOLERANCE)
    for _ in range(runs):
        unused = (fine + too_much) / 2
        trial = _Climb(Passes(replace(problem, room=room - unused), whole), best.bound_s)
        trial.keeps(replace(best.policy, most_in_flight=trial.policy.most_in_flight))
        if trial.step_s <= limit_s:
            best, fine = trial, unused
        else:
            too_much = unused
    return best
