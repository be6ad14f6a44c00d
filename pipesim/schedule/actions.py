"""A schedule is one row of actions per rank. It holds neither times nor tensors.

Rows are integer arrays, one line per action, so that a schedule of a million actions is built and
lowered without a Python object for each.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
KIND, STAGE, MICROBATCH, PAIRED = range(4)  # the columns of a row


class Pass(IntEnum):
    """A backward runs whole, or as its input gradient and later its weight gradient."""

    FORWARD = 0
    BACKWARD = 1
    INPUT_GRAD = 2
    WEIGHT_GRAD = 3

    @property
    def letter(self) -> str:
        return "FBIW"[self]


# By Pass, what it allocates and frees: micro-batches whose activations are held for the input
# gradient, and those of which a part is kept for the weight gradient.
HELD_CHANGE, KEPT_CHANGE = np.array([[1, -1, -1, 0], [0, 0, 1, -1]])
IN_FLIGHT_CHANGE = HELD_CHANGE + KEPT_CHANGE


class Action(NamedTuple):
    """One pass of one micro-batch through one stage.

    A `paired` action is issued together with the next in its row, as in DualPipeV: the two start
    when both have their inputs, and release their outputs when both are done.
    """

    kind: Pass
    stage: int
    microbatch: int
    paired: bool = False

    def __str__(self) -> str:
        return f"{self.stage}{self.kind.letter}{self.microbatch}"


class Message(NamedTuple):
    """The activation (FORWARD) or gradient (BACKWARD) that `stage` makes for its neighbour."""

    direction: Pass
    stage: int
    microbatch: int

    @property
    def consumer(self) -> int:
        return self.stage + 1 if self.direction == Pass.FORWARD else self.stage - 1


class Exchange(NamedTuple):
    """Messages that a rank posts at once after `position` actions, and then waits for."""

    position: int
    sends: tuple[Message, ...] = ()
    receives: tuple[Message, ...] = ()


Exchanges = tuple[tuple[Exchange, ...], ...]


@dataclass(frozen=True, eq=False)
class Schedule:
    """`rows[rank]` has the columns of `Action`. With `exchanges`, transfers block in that order."""

    rows: tuple[Ints, ...]
    exchanges: Exchanges | None = None

    @classmethod
    def of(cls, rows: Iterable[Sequence[Action] | Ints]) -> Schedule:
        return cls(tuple(np.asarray(row, dtype=np.int64).reshape(-1, 4) for row in rows))

    @property
    def ranks(self) -> int:
        return len(self.rows)

    @cached_property
    def stages(self) -> int:
        return 1 + max(int(row[:, STAGE].max(initial=-1)) for row in self.rows)

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(int(row[:, MICROBATCH].max(initial=-1)) for row in self.rows)

    @cached_property
    def placement(self) -> tuple[int, ...]:
        """The rank of each stage, read from the rows."""
        rank_of = np.zeros(self.stages, dtype=np.int64)
        for rank, row in enumerate(self.rows):
            rank_of[row[:, STAGE]] = rank
        return tuple(rank_of.tolist())

    def between_ranks(self, message: Message) -> tuple[Message, ...]:
        """The message, if it has a rank at each end and the two differ."""
        rank_of, ends = self.placement, (message.stage, message.consumer)
        exists = min(ends) >= 0 and max(ends) < len(rank_of)
        return (message,) if exists and rank_of[ends[0]] != rank_of[ends[1]] else ()

    def actions(self, rank: int) -> list[Action]:
        return [
            Action(Pass(kind), stage, microbatch, bool(paired))
            for kind, stage, microbatch, paired in self.rows[rank].tolist()
        ]


def passes(kind: Pass | Ints, stages: ArrayLike, microbatches: ArrayLike) -> Ints:
    """A run of actions; `stages` and `microbatches` broadcast against each other."""
    stage, microbatch = np.broadcast_arrays(stages, microbatches)
    run = np.zeros((stage.size, 4), dtype=np.int64)
    run[:, KIND], run[:, STAGE], run[:, MICROBATCH] = kind, stage.ravel(), microbatch.ravel()
    return run


def looped_placement(ranks: int, chunks: int) -> tuple[int, ...]:
    return tuple(range(ranks)) * chunks


def v_placement(ranks: int, chunks: int) -> tuple[int, ...]:
    """Down the ranks and back up, so that with two chunks rank 0 has both ends of the model."""
    down = tuple(range(ranks))
    return tuple(rank for chunk in range(chunks) for rank in down[:: -1 if chunk % 2 else 1])
