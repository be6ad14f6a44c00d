"""The task graph, which holds neither times nor tensors. Engines give it times, numpy values.

As on a GPU stream, a task starts once the task before it on its lane has ended, and at most one
other task, the one that it `needs`. Where there is more to wait for, WAIT tasks, which take no
time, stand before it on the lane.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipesim.schedule.actions import Ints, Pass, Schedule, cell

NOTHING = -1
WIDE_RANKS = 24  # from here numpy does a level of tasks sooner than Python does each


class Kind(IntEnum):
    """The first four are the schedule's passes, with the same numbers."""

    FORWARD = Pass.FORWARD
    BACKWARD = Pass.BACKWARD
    INPUT_GRAD = Pass.INPUT_GRAD
    WEIGHT_GRAD = Pass.WEIGHT_GRAD
    SEND_ACTIVATION = 4  # from `stage` to the next
    SEND_GRADIENT = 5  # from `stage` to the one before
    FILL_BUCKET = 6  # the part of a stage's last backward that completes bucket `index`
    REDUCE = 7  # bucket `index` of a stage's gradients, over the replicas
    EXCHANGE_TIED = 8  # one of the two ends of the tied embedding's gradient sum
    UPDATE = 9  # the optimizer step of a rank; `stage` is the rank's first
    GATHER = 10  # a stage's sharded weights: `index` 0 is what a forward waits for, 1 the rest
    WAIT = 11
    SUM_COPIES = 12  # one rank's part in adding up the gradients of a stage that is held twice
    VOCAB = 13  # a rank's share of the head: the softmax of `index`, the weight gradient before
    BROADCAST_OUTPUT = 14  # the last stage's output, to the VOCAB of every rank
    SUM_VOCAB = 15  # the softmax's sums and the head's input gradient, over all ranks


def kind_set(*kinds: Kind) -> NDArray[np.bool_]:
    """A table of membership, to be indexed by one kind or by an array of them."""
    return np.isin(list(Kind), kinds)


IS_PASS = kind_set(*map(Kind, Pass))
IS_SEND = kind_set(Kind.SEND_ACTIVATION, Kind.SEND_GRADIENT)
IS_WORK = IS_PASS | kind_set(Kind.UPDATE, Kind.VOCAB)
IS_DATA_TRAFFIC = kind_set(Kind.REDUCE, Kind.GATHER)
IS_VOCAB = kind_set(Kind.VOCAB, Kind.BROADCAST_OUTPUT, Kind.SUM_VOCAB)
HAS_MICROBATCH = IS_PASS | IS_SEND | IS_VOCAB
FEEDS_NEIGHBOUR = kind_set(Kind.FORWARD, Kind.BACKWARD, Kind.INPUT_GRAD)
DIRECTION = 1 - kind_set(Kind.FORWARD, Kind.SEND_ACTIVATION)  # 0 forward, 1 backward


class Lane(NamedTuple):
    """A serial queue of tasks. A rank has a link lane per neighbour and kind of message."""

    role: Literal["compute", "link", "collective", "bucket", "barrier", "vocabulary"]
    rank: int


class Task(NamedTuple):
    """`index` is the micro-batch of a pass or a send; see `Kind` for the others."""

    kind: Kind
    stage: int
    index: int  # type: ignore[assignment]  # hides tuple.index, which nothing needs
    rank: int
    piece: int = 0
    pieces: int = 1

    def __str__(self) -> str:
        """PyTorch's cell for a pass or a send, such as 2F0 or 2SEND_B0."""
        if word := _WORDS.get(self.kind):
            return cell(self.stage, word, self.index, self.piece, self.pieces)
        index = self.index if HAS_MICROBATCH[self.kind] else self.index or ""
        return f"{self.stage}{self.kind.name}{index}"


_WORDS = {Kind(kind): kind.letter for kind in Pass}
_WORDS |= {Kind.SEND_ACTIVATION: "SEND_F", Kind.SEND_GRADIENT: "SEND_B", Kind.VOCAB: "S"}


@dataclass(frozen=True)
class StepOptions:
    """What a step holds besides the schedule's passes."""

    free_transfers: bool = False  # asynchronous sends that take no time need no task
    buckets: tuple[int, ...] = ()  # gradient reductions per stage; empty without replicas
    overlap_reduce: bool = False  # reduce from a stage's last backward on, not after the rank's
    gather: Literal["none", "after_update", "overlapped"] = "none"
    tied_embeddings: bool = False
    sync_optimizer: bool = True
    head_lags: tuple[int, ...] = ()  # where the passes of a shared head suit these times best


@dataclass(frozen=True, eq=False)
class TaskGraph:
    """Parallel arrays, one entry per task. A lane's tasks are contiguous and in its order.

    Lane `r` is the compute lane of rank `r`, and no lane is empty.
    """

    schedule: Schedule
    options: StepOptions
    lanes: tuple[Lane, ...]
    lane_starts: Ints  # lane i has the tasks from lane_starts[i] up to lane_starts[i + 1]
    kind: Ints
    stage: Ints
    index: Ints
    piece: Ints
    paired: NDArray[np.bool_]  # true for both passes of a pair
    needs: Ints  # a task, or NOTHING
    final_backwards: Ints  # per stage, the pass that completes its gradients, on one rank

    def __len__(self) -> int:
        return len(self.kind)

    @cached_property
    def lane(self) -> Ints:
        return np.repeat(np.arange(len(self.lanes)), np.diff(self.lane_starts))

    @cached_property
    def rank(self) -> Ints:
        """The rank of each task; that of a send is the sender."""
        return np.array([lane.rank for lane in self.lanes])[self.lane]

    @cached_property
    def previous(self) -> Ints:
        """The task before each on its lane, or NOTHING."""
        previous = np.arange(len(self)) - 1
        previous[self.lane_starts[:-1]] = NOTHING
        return previous

    @cached_property
    def order(self) -> list[int]:
        """A topological order. Tasks that a deadlock keeps from running are left out.

        Each lane runs until it needs a task that has not run, and is parked on that task.
        """
        # This loop is the largest part of lowering, so it keeps to flat lists: `parked` holds the
        # latest task parked on each, and `also` the one that was parked there before it.
        needs, ends = self.needs.tolist(), set(self.lane_starts.tolist())
        done = [False] * len(needs) + [True]  # the last entry is the one that NOTHING indexes
        parked, also = [NOTHING] * len(needs), [NOTHING] * len(needs)
        runnable: list[int] = self.lane_starts[:-1].tolist()
        order = []
        while runnable:
            task = runnable.pop()
            while done[need := needs[task]]:
                done[task] = True
                order.append(task)
                woken = parked[task]
                while woken >= 0:
                    runnable.append(woken)
                    woken = also[woken]
                task += 1
                if task in ends:
                    break
            else:
                also[task], parked[need] = parked[need], task
        return order

    @property
    def is_wide(self) -> bool:
        return min(self.schedule.ranks, self.schedule.microbatches) >= WIDE_RANKS

    @cached_property
    def levels(self) -> NDArray[np.float32]:
        """The length of the longest chain up to each task; infinite if a deadlock stops it.

        All lanes try their next task at once. One that has ended repeats its last.
        """
        level = np.full(len(self) + 1, np.inf, np.float32)
        level[NOTHING] = 0
        previous, needs, heads = self.previous, self.needs, self.lane_starts[:-1].copy()
        following = np.arange(1, len(self) + 1)
        following[self.lane_starts[1:] - 1] -= 1
        one, never, earlier = np.float32(1), np.float32(np.inf), b""
        while (seen := heads.tobytes() + level[heads].tobytes()) != earlier:
            earlier = seen
            for _ in range(64):
                level[heads] = reached = (
                    np.maximum(level[previous[heads]], level[needs[heads]]) + one
                )
                np.putmask(heads, reached < never, following[heads])
        return level[:-1]

    @cached_property
    def renumbered(self) -> tuple[Ints, Ints, Ints, Ints]:
        """An order to run in, each task's place in it, and in that order `previous` and `needs`.

        Places count from 1, and 0 stands for NOTHING. A wide graph is ordered by level.
        """
        if self.is_wide:  # in a small type, for a radix sort
            levels = self.levels.astype(np.min_scalar_type(int(self.levels.max())))
            order = levels.argsort(kind="stable")
        else:
            order = np.array(self.order)
        place = np.zeros(len(self) + 1, np.int64)
        place[order] = np.arange(1, len(self) + 1)
        return order, place[:-1], place[self.previous[order]], place[self.needs[order]]

    @property
    def can_finish(self) -> bool:
        return bool(self.levels.max() < np.inf) if self.is_wide else len(self.order) == len(self)

    def passes_of(self, rank: int) -> Ints:
        """The rank's forwards and backwards, in the order of its row."""
        first, end = self.lane_starts[rank : rank + 2]
        tasks: Ints = first + np.flatnonzero(IS_PASS[self.kind[first:end]])
        return tasks

    def task(self, number: int) -> Task:
        return next(self.tasks([number]))

    def tasks(self, numbers: list[int] | Ints) -> Iterator[Task]:
        kinds, pieces = list(Kind), self.schedule.splits
        columns = (self.kind, self.stage, self.index, self.rank, self.piece)
        for kind, *fields in zip(*(column[numbers].tolist() for column in columns), strict=True):
            yield Task._make((kinds[kind], *fields, pieces))
