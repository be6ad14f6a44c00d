"""The problem as flat lists with one entry per pass, which is what plain Python reads fastest.

A micro-batch goes through *levels*: its forwards down the stages, then its input gradients back
up, and beside those, its weight gradients. Every level takes the micro-batches in order, which
loses nothing while they cost the same, and is what PyTorch needs of the last stage. A pass has the
number `level * stride + microbatch`; `stride` leaves one spare entry between levels.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pipesim.schedule.actions import Pass, Schedule, passes
from pipesim.sim.durations import Floats
from pipesim.synthesis.problem import Problem

Rows = list[list[int]]  # the passes of each rank, in order
_KINDS = np.array([Pass.FORWARD, Pass.INPUT_GRAD, Pass.WEIGHT_GRAD])


class Passes:
    """Where `whole[stage, microbatch]`, the input gradient stands for the whole backward, and
    the weight gradient is an empty pass that the schedule leaves out."""

    def __init__(self, problem: Problem, whole: NDArray[np.bool_]) -> None:
        self.problem, self.whole = problem, whole
        self.stride: int = problem.microbatches + 1
        stages = problem.stages
        down = np.arange(stages)
        self.stage_of_level = np.concatenate([down, down[::-1], down[::-1]])
        self.rank_of_level: list[int] = np.array(problem.placement)[self.stage_of_level].tolist()
        self.first_weight: int = 2 * stages * self.stride  # the weight gradients start here
        self.count = 3 * stages * problem.microbatches

        self.seconds_by_level = self._by_level(problem.seconds)
        self.change_by_level = self._by_level(problem.change)
        self.need_by_level = self._by_level(problem.need)
        self.send_by_level = np.vstack([problem.send_s[0], problem.send_s[1, ::-1], 0 * whole])
        self.seconds = self.flat(self.seconds_by_level)
        self.change = self.flat(self.change_by_level)
        self.need = self.flat(self.need_by_level)
        self.send_s = self.flat(self.send_by_level)
        crosses = np.diff(self.rank_of_level[: 2 * stages]) != 0
        self.sends = self.flat(np.pad(crosses, (0, stages + 1))[:, None])  # to another rank
        self.no_arrivals = self.flat(-1.0 * np.pad(crosses, (1, stages))[:, None])  # -1: awaited
        self.room: list[float] = problem.room.tolist()
        self.closing_s: list[float] = (problem.closing_s - self._uncounted_s()).tolist()

    def flat(self, by_level: NDArray[np.generic]) -> list[float]:
        table = np.zeros((len(self.rank_of_level), self.stride))
        table[:, :-1] = by_level
        return table.ravel().tolist()

    def levels_of(self, rank: int) -> list[int]:
        return [level for level, home in enumerate(self.rank_of_level) if home == rank]

    def to_schedule(self, rows: Rows) -> Schedule:
        return Schedule.of(map(self._actions, rows))

    def from_schedule(self, schedule: Schedule) -> Rows:
        """The same order of passes, with whole backwards split and micro-batches ascending."""
        return [self._numbers(row.tolist()) for row in schedule.rows]

    def _by_level(self, by_pass: Floats) -> Floats:
        forward, whole, input_grad, weight_grad = by_pass
        first_half = np.where(self.whole, whole, input_grad)
        return np.vstack([forward, first_half[::-1], np.where(self.whole, 0.0, weight_grad)[::-1]])

    def _uncounted_s(self) -> Floats:
        """By rank: the wait for its first input, which is no part of a step taken alone."""
        problem = self.problem
        hops_s = (self.seconds_by_level + self.send_by_level)[: problem.ranks - 1, 0]
        return np.concatenate([[0.0], hops_s.cumsum() * (not problem.together)])

    def _actions(self, row: list[int]) -> NDArray[np.int64]:
        level, microbatch = np.divmod(row, self.stride)
        stage = self.stage_of_level[level]
        kind = _KINDS[level // self.problem.stages]
        whole = self.whole[stage, microbatch]
        kind[whole & (kind == Pass.INPUT_GRAD)] = Pass.BACKWARD
        return passes(kind, stage, microbatch)[~(whole & (kind == Pass.WEIGHT_GRAD))]  # type: ignore[no-any-return]

    def _numbers(self, actions: Iterable[list[int]]) -> list[int]:
        stages, seen, row = self.problem.stages, [0] * len(self.rank_of_level), []
        for kind, stage, *_ in actions:
            up = 2 * stages - 1 - stage
            for level in ((stage,), (up, up + stages), (up,), (up + stages,))[kind]:
                row.append(level * self.stride + seen[level])
                seen[level] += 1
        return row
