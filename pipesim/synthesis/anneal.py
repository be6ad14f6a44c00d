"""Simulated annealing over the order of each rank, as for a job shop.

Only a change at the edge of a run of critical passes can shorten the step, so moves are drawn
there. With each pass's earliest start and its longest path to the end at hand, a move is judged
from the few passes that it shifts, and the step is timed again only for the moves that are kept.
"""

from __future__ import annotations

from itertools import accumulate
from math import inf, log
from random import Random

from pipesim.synthesis.passes import Passes, Rows
from pipesim.synthesis.timing import Timing, time_rows

_COST_OF_A_TRY = 14  # in passes timed, which is the unit of effort


class Annealer:
    def __init__(self, passes: Passes, random: Random) -> None:
        self.passes, self.random = passes, random
        stages = passes.problem.stages
        levels = [*range(2 * stages), *range(stages, 2 * stages)]
        self._progress: list[int] = [level for level in levels for _ in range(passes.stride)]

    def run(self, rows: Rows, effort: int, heat_s: float, goal_s: float) -> tuple[float, Rows]:
        """The best step time and rows found. The temperature falls from `heat_s` to nothing."""
        passes, random, rows = self.passes, self.random, list(rows)
        timing = time_rows(passes, rows)
        if timing is None:
            return inf, rows
        used = [self._used(row) for row in rows]
        best_s, best_rows, left = timing.step_s, list(rows), effort
        runs = timing.critical_runs(rows, random)
        while left > 0 and best_s > goal_s:
            left -= _COST_OF_A_TRY
            rank, first, last = self._draw(rows, runs)
            old = rows[rank]
            window = self._reordered(old[first : last + 1], used[rank][first], rank)
            if window is None:
                continue
            limit_s = timing.step_s * (1 + 1e-12) - heat_s * left / effort * log(
                1 - random.random()
            )
            if timing.estimate_s(rank, old, first, window) > limit_s:
                continue
            rows[rank] = old[:first] + window + old[last + 1 :]
            left -= passes.count
            trial: Timing | None = time_rows(passes, rows)
            if trial is None or trial.step_s > limit_s:
                rows[rank] = old
                continue
            timing, used[rank] = trial, self._used(rows[rank])
            runs = timing.critical_runs(rows, random)
            if timing.step_s < best_s * (1 - 1e-12):
                best_s, best_rows = timing.step_s, list(rows)
        return best_s, best_rows

    def _used(self, row: list[int]) -> list[float]:
        return list(accumulate(map(self.passes.change.__getitem__, row), initial=0.0))

    def _draw(self, rows: Rows, runs: list[tuple[int, int, int]]) -> tuple[int, int, int]:
        """A rank and two positions in its row, whose passes are to change their order."""
        draw = self.random.random
        reach = 1 + int(-(1.5 if draw() < 0.8 else 6.0) * log(1 - draw()))  # mostly short
        if not runs or draw() < 0.1:  # elsewhere: this may free the memory that a later move needs
            rank = int(draw() * len(rows))
            first = int(draw() * (len(rows[rank]) - 1))
            return rank, first, min(first + reach, len(rows[rank]) - 1)
        rank, first, last = runs[int(draw() * len(runs))]
        if draw() < 0.5:
            return rank, first, min(first + reach, last)
        return rank, max(last - reach, first), last

    def _reordered(self, window: list[int], used: float, rank: int) -> list[int] | None:
        """The window with its last pass before its first, if dependencies and memory allow."""
        if self._precedes(window[0], window[-1]):
            return None
        front: list[int]
        if self.random.random() < 0.5:  # the first goes to the back, with all that depends on it
            front, back = [], window[:1]
            for number in window[1:]:
                follows = any(self._precedes(other, number) for other in back)
                (back if follows else front).append(number)
        else:  # the last goes to the front, with all that it depends on
            front, back = window[-1:], []
            for number in window[-2::-1]:
                leads = any(self._precedes(number, other) for other in front)
                (front if leads else back).insert(0, number)
        order = self._within_memory(front + back, used, rank)
        return None if order == window else order

    def _within_memory(self, wanted: list[int], used: float, rank: int) -> list[int] | None:
        """Where the next pass does not fit, bring forward one that frees memory."""
        need, change, room = self.passes.need, self.passes.change, self.passes.room[rank]
        order = []
        while wanted:
            place = 0
            if used + need[wanted[0]] > room:
                ready = [
                    (number < self.passes.first_weight, place)
                    for place, number in enumerate(wanted)
                    if used + need[number] <= room
                    and not any(self._precedes(other, number) for other in wanted[:place])
                ]
                if not ready:
                    return None
                place = min(ready)[1]
            order.append(wanted.pop(place))
            used += change[order[-1]]
        return order

    def _precedes(self, one: int, other: int) -> bool:
        """Whether `one` comes before `other` in every valid order."""
        stride = self.passes.stride
        if one % stride > other % stride:
            return False
        if one >= self.passes.first_weight:
            return one // stride == other // stride
        return self._progress[one] <= self._progress[other]
