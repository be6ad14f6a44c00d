"""Collects tasks in any order, in bulk, and sorts them onto their lanes."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from pipesim.graph.tasks import NOTHING, Kind, Lane, StepOptions, TaskGraph
from pipesim.schedule.actions import Ints, Schedule

# A task's `place` orders its lane; equal places keep the order in which they were added.
# Each action has four: blocking exchanges, vocabulary passes, waits, then the pass itself.
AT_EXCHANGE, AT_VOCAB, BEFORE_PASS, AT_PASS = range(4)
STEP_END = 2**31


def place(action: Ints | int, moment: int) -> Ints | int:
    """By the number of the action; what follows a whole row goes by the next row's first."""
    return 4 * action + moment


@dataclass
class GraphBuilder:
    """The numbers that `add` returns hold until `finish`, which renumbers the tasks by lane."""

    schedule: Schedule
    lanes: list[Lane] = field(init=False)
    _blocks: list[Ints] = field(default_factory=list)
    _new_needs: list[tuple[Ints, Ints]] = field(default_factory=list)
    _count: int = 0

    def __post_init__(self) -> None:
        self.lanes = [Lane("compute", rank) for rank in range(self.schedule.ranks)]

    def add_lane(self, lane: Lane) -> int:
        self.lanes.append(lane)
        return len(self.lanes) - 1

    def add(
        self,
        kind: Kind | Ints,
        lane: ArrayLike,
        place: ArrayLike = STEP_END,
        *,
        stage: ArrayLike = 0,
        index: ArrayLike = 0,
        piece: ArrayLike = 0,
        needs: ArrayLike = NOTHING,
    ) -> Ints:
        """Add one task, or as many as the arguments broadcast to."""
        columns = (kind, lane, place, stage, index, piece, needs)
        block = np.empty((len(columns), np.broadcast(*columns).size), dtype=np.int64)
        for row, values in zip(block, columns, strict=True):
            row[:] = values
        self._blocks.append(block)
        self._count += block.shape[1]
        return np.arange(self._count - block.shape[1], self._count)

    def require(self, tasks: Ints, needs: Ints) -> None:
        """Say what tasks need, where that was added after them."""
        self._new_needs.append((tasks, needs))

    def finish(self, options: StepOptions, paired: Ints, final_backwards: Ints) -> TaskGraph:
        kind, lane, places, stage, index, piece, needs = np.concatenate(self._blocks, axis=1)
        for tasks, needed in self._new_needs:
            needs[tasks] = needed
        by_lane = np.argsort(lane * (2 * STEP_END) + places, kind="stable")
        renumbered = np.full(self._count + 1, NOTHING)  # the spare entry maps NOTHING to itself
        renumbered[by_lane] = np.arange(self._count)
        is_paired = np.zeros(self._count, dtype=np.bool_)
        is_paired[renumbered[paired]] = True
        sizes = np.bincount(lane)
        used = np.flatnonzero(sizes)  # a rank without parameters has no collectives
        return TaskGraph(
            self.schedule,
            options,
            tuple(self.lanes[number] for number in used),
            lane_starts=np.concatenate([[0], sizes[used].cumsum()]),
            kind=kind[by_lane],
            stage=stage[by_lane],
            index=index[by_lane],
            piece=piece[by_lane],
            paired=is_paired,
            needs=renumbered[needs[by_lane]],
            final_backwards=renumbered[final_backwards],
        )
