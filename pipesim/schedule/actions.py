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
KIND, STAGE, MICROBATCH, PAIRED, PIECE, COLUMNS = range(6)  # the columns of a row, and their count
Route = tuple[int, ...]  # the rank on which a micro-batch meets each stage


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
    """One pass of one micro-batch, or of one piece of its sequences, through one stage.

    A `paired` action is issued together with the next in its row, as in DualPipeV: the two start
    when both have their inputs, and release their outputs when both are done.
    """

    kind: Pass
    stage: int
    microbatch: int
    paired: bool = False
    piece: int = 0

    def __str__(self) -> str:
        return self.cell()

    def cell(self, splits: int = 1) -> str:
        return cell(self.stage, self.kind.letter, self.microbatch, self.piece, splits)


def cell(stage: int, word: str, microbatch: int, piece: int = 0, splits: int = 1) -> str:
    """PyTorch's notation, such as 2F3. Where sequences are split, 2F3.1 is the second piece."""
    return f"{stage}{word}{microbatch}" + (f".{piece}" if splits > 1 or piece else "")


class Message(NamedTuple):
    """The activation (FORWARD) or gradient (BACKWARD) that `stage` makes for its neighbour."""

    direction: Pass
    stage: int
    microbatch: int
    piece: int = 0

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
    """`rows[rank]` has the columns of `Action`. With `exchanges`, transfers block in that order.

    With `vocab_slots`, all ranks share the output head. Its pass i, which takes the softmax of
    micro-batch i and the weight gradient of i - 1, comes after `vocab_slots[rank, i]` actions.
    """

    rows: tuple[Ints, ...]
    exchanges: Exchanges | None = None
    vocab_slots: Ints | None = None

    @classmethod
    def of(cls, rows: Iterable[Sequence[Action] | Ints]) -> Schedule:
        return cls(tuple(np.asarray(row, dtype=np.int64).reshape(-1, COLUMNS) for row in rows))

    @property
    def ranks(self) -> int:
        return len(self.rows)

    @cached_property
    def columns(self) -> Ints:
        """The rows laid end to end, by column."""
        columns = np.empty((COLUMNS, sum(map(len, self.rows))), np.int64)
        return np.concatenate([row.T for row in self.rows], axis=1, out=columns)

    @cached_property
    def rank_of_action(self) -> Ints:
        return np.repeat(np.arange(self.ranks), list(map(len, self.rows)))

    @cached_property
    def stages(self) -> int:
        return 1 + int(self.columns[STAGE].max(initial=-1))

    @cached_property
    def microbatches(self) -> int:
        return 1 + int(self.columns[MICROBATCH].max(initial=-1))

    @cached_property
    def splits(self) -> int:
        """The pieces of a sequence."""
        return 1 + int(self.columns[PIECE].max(initial=0))

    @cached_property
    def homes(self) -> Ints:
        """By stage and micro-batch, the rank on which they meet."""
        stage, rank_of = self.columns[STAGE], np.zeros(self.stages, np.int64)
        rank_of[stage] = self.rank_of_action
        homes = np.repeat(rank_of[:, None], self.microbatches, axis=1)
        homes[stage, self.columns[MICROBATCH]] = self.rank_of_action
        return homes

    @cached_property
    def routes(self) -> tuple[Route, ...]:
        """The distinct ways that micro-batches take through the ranks."""
        turns = np.flatnonzero((self.homes[:, 1:] != self.homes[:, :-1]).any(axis=0)) + 1
        return tuple(dict.fromkeys(map(tuple, self.homes.T[[0, *turns]].tolist())))

    @property
    def placement(self) -> Route:
        """The rank of each stage; if a stage is held twice, that which micro-batch 0 meets."""
        return self.routes[0]

    @cached_property
    def holders(self) -> tuple[tuple[int, ...], ...]:
        """By stage, the ranks that have a copy of it."""
        return tuple(tuple(dict.fromkeys(ranks)) for ranks in zip(*self.routes, strict=True))

    def between_ranks(self, message: Message) -> tuple[Message, ...]:
        """The message, if it has a rank at each end and the two differ."""
        stage, consumer, microbatch = message.stage, message.consumer, message.microbatch
        if not (0 <= stage < self.stages and 0 <= consumer < self.stages):
            return ()
        home = self.homes.item
        return (message,) if home(stage, microbatch) != home(consumer, microbatch) else ()

    def actions(self, rank: int) -> list[Action]:
        kinds = list(Pass)
        return [
            Action(kinds[kind], stage, microbatch, bool(paired), piece)
            for kind, stage, microbatch, paired, piece in self.rows[rank].tolist()
        ]

    def first(self, microbatches: int) -> Schedule:
        """The same order for only so many micro-batches, with transfers that do not block."""
        rows, slots = [], []
        for rank, row in enumerate(self.rows):
            row, stays = row.copy(), row[:, MICROBATCH] < microbatches
            row[:-1, PAIRED] &= stays[1:]
            rows.append(row[stays])
            if self.vocab_slots is not None:
                slots.append(
                    np.append(0, stays.cumsum())[self.vocab_slots[rank, : microbatches + 1]]
                )
        return Schedule(tuple(rows), None, np.array(slots) if slots else None)


def passes(
    kind: Pass | Ints, stages: ArrayLike, microbatches: ArrayLike, pieces: ArrayLike = 0
) -> Ints:
    """A run of actions, whose stages, micro-batches and pieces broadcast against each other."""
    run = np.zeros((*np.broadcast(stages, microbatches, pieces).shape, COLUMNS), np.int64)
    run[..., STAGE], run[..., MICROBATCH], run[..., PIECE] = stages, microbatches, pieces
    run = run.reshape(-1, COLUMNS)
    run[:, KIND] = kind
    return run


def looped_placement(ranks: int, chunks: int) -> tuple[int, ...]:
    return tuple(range(ranks)) * chunks


def v_placement(ranks: int, chunks: int) -> tuple[int, ...]:
    """Down the ranks and back up, so that with two chunks rank 0 has both ends of the model."""
    down = tuple(range(ranks))
    return tuple(rank for chunk in range(chunks) for rank in down[:: -1 if chunk % 2 else 1])
