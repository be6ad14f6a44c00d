"""Spends a fixed effort on list scheduling under many policies, and then on annealing.

Effort is counted in passes handled and never in seconds, so the outcome is the same everywhere.
"""

from __future__ import annotations

from math import inf
from random import Random

from pipesim.synthesis.anneal import Annealer
from pipesim.synthesis.greedy import Dispatcher
from pipesim.synthesis.passes import Passes, Rows
from pipesim.synthesis.policies import FIRST_STYLES, nudged, policy_of

_STYLE_SHARE = 0.4
_ROUNDS = 3
_HEAT = 0.3
_COST_OF_DISPATCH = 3  # a pass dispatched, in passes timed


class Search:
    """Keeps the best rows so far, and stops once they reach `goal_s`."""

    def __init__(self, passes: Passes, bound_s: float, goal_s: float) -> None:
        self.passes, self.bound_s = passes, bound_s
        self.goal_s = goal_s - passes.problem.opening_s
        self.random = Random(0)
        self.best_s: float = inf
        self.rows: Rows = []
        self._dispatcher = Dispatcher(passes)

    def offer(self, step_s: float, rows: Rows) -> None:
        if step_s < self.best_s * (1 - 1e-12):
            self.best_s, self.rows = step_s, rows

    def dispatch(self, effort: float) -> None:
        """Climb from the best of the first styles: by style, and then rank by rank."""
        runs = max(2, int(effort / (_COST_OF_DISPATCH * self.passes.count + 150)))
        style, climbed_s = FIRST_STYLES[0], inf
        policy = policy_of(style, self.passes, self.bound_s)
        for run in range(runs):
            if self.best_s <= self.goal_s:
                return
            if run < max(runs * _STYLE_SHARE, len(FIRST_STYLES)):
                tried = FIRST_STYLES[run] if run < len(FIRST_STYLES) else style.varied(self.random, self.passes.problem.stages > self.passes.problem.ranks)
                trial = policy_of(tried, self.passes, self.bound_s)
            else:
                trial = nudged(policy, self.passes, self.random)
            step_s, rows = self._dispatcher.run(trial)
            self.offer(step_s, rows)
            if step_s <= climbed_s:
                style, policy, climbed_s = tried, trial, step_s

    def anneal(self, effort: float) -> None:
        annealer = Annealer(self.passes, self.random)
        pass_s = float(self.passes.seconds_by_level.mean())
        rounds = _ROUNDS
        heat = _HEAT * min(1, 72 / self.passes.count)
        for _ in range(rounds):
            if self.goal_s < self.best_s < inf:
                self.offer(
                    *annealer.run(self.rows, int(effort / rounds), heat * pass_s, self.goal_s)
                )
