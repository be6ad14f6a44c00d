"""Is every pass there once, on its stage's rank, and after the pass whose activations it uses?"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pipesim.errors import ScenarioError
from pipesim.schedule.actions import Ints, Pass, Schedule, cell

ABSENT = -1
_Bools = NDArray[np.bool_]


class ActionError(ScenarioError):
    """One action is wrong. `position` counts the actions before it in the row of `rank`."""

    def __init__(self, problem: str, rank: int, position: int | None = None) -> None:
        super().__init__(problem)
        self.rank = rank
        self.position = position

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.problem, self.rank, self.position), self.__dict__


@dataclass(frozen=True, eq=False)
class ActionIndex:
    """The rows laid end to end. An action's number is its place in these columns."""

    schedule: Schedule
    kind: Ints
    stage: Ints
    microbatch: Ints
    paired: Ints
    piece: Ints
    rank: Ints
    number: Ints  # by kind, stage, micro-batch and piece; ABSENT where there is no such action

    @cached_property
    def makers(self) -> Ints:
        """As `number`, but by direction: the action whose result goes on to the next stage."""
        forward, whole, input_grad, _ = self.number
        return np.stack([forward, np.maximum(whole, input_grad)])

    @cached_property
    def row_starts(self) -> Ints:
        return np.cumsum([0, *map(len, self.schedule.rows)])

    def name(self, number: int) -> str:
        kind, stage, microbatch, _, piece = self.schedule.columns[:, number]
        return cell(stage, Pass(kind).letter, microbatch, piece, self.schedule.splits)

    def error(self, number: int, problem: str) -> ActionError:
        name, rank = self.name(number), self.rank[number]
        return ActionError(f"{name} {problem}", int(rank), int(number - self.row_starts[rank]))


def index_actions(schedule: Schedule) -> ActionIndex:
    """Number the actions, or raise ActionError for the first that is wrong."""
    if 0 in (lengths := [len(row) for row in schedule.rows]):
        idle = lengths.index(0)
        raise ActionError(f"rank {idle} has no actions; give it a stage or remove its row", idle)
    kind, stage, microbatch, paired, piece = schedule.columns
    number = np.full((len(Pass), schedule.stages, schedule.microbatches, schedule.splits), ABSENT)
    number[kind, stage, microbatch, piece] = np.arange(len(kind))
    rank = schedule.rank_of_action
    index = ActionIndex(schedule, kind, stage, microbatch, paired, piece, rank, number)
    present = number != ABSENT
    _check_once(index, present)
    _check_in_place(index)
    _check_complete(index, present)
    _check_sequence(index, present)
    return index


def _first(faults: _Bools) -> list[tuple[int, ...]]:
    """The place of the first fault, if there is one."""
    return [tuple(np.argwhere(faults)[0].tolist())] if faults.any() else []


def _check_once(index: ActionIndex, present: _Bools) -> None:
    if np.count_nonzero(present) < len(index.kind):
        kept = index.number[index.kind, index.stage, index.microbatch, index.piece]  # the last
        raise index.error(kept[kept != np.arange(len(kept))][0], "is repeated; keep one")
    for half in (Pass.INPUT_GRAD, Pass.WEIGHT_GRAD):
        for at in _first(present[Pass.BACKWARD] & present[half]):
            problem = "repeats part of a whole backward; keep B, or I and W"
            raise index.error(index.number[half][at], problem)


def _check_in_place(index: ActionIndex) -> None:
    """A stage may have copies on several ranks, but a micro-batch stays with one of them."""
    for (stray,) in _first(index.schedule.homes[index.stage, index.microbatch] != index.rank):
        same_stage = index.stage == index.stage[stray]
        kin = np.flatnonzero(same_stage & (index.microbatch == index.microbatch[stray]))
        usual = index.rank[kin][np.bincount(index.rank[same_stage])[index.rank[kin]].argmax()]
        number = kin[index.rank[kin] != usual][0]
        raise index.error(number, f"is not with its stage's other actions; move it to rank {usual}")


def _check_complete(index: ActionIndex, present: _Bools) -> None:
    forward, whole, input_grad, weight_grad = present
    missing = {
        Pass.FORWARD: ~forward,
        Pass.BACKWARD: ~(whole | input_grad | weight_grad),
        Pass.INPUT_GRAD: weight_grad & ~input_grad,
        Pass.WEIGHT_GRAD: input_grad & ~weight_grad,
    }
    for kind, gaps in missing.items():
        for stage, microbatch, piece in _first(gaps):
            name = cell(stage, kind.letter, microbatch, piece, index.schedule.splits)
            rank = int(index.schedule.homes[stage, microbatch])
            raise ActionError(f"{name} is missing; add it to the row of rank {rank}", rank)


def _check_sequence(index: ActionIndex, present: _Bools) -> None:
    """A piece attends to the keys of those before it, so gradients flow from the last piece."""
    forward, backward = index.makers
    weight_grad = np.where(present[Pass.WEIGHT_GRAD], index.number[Pass.WEIGHT_GRAD], backward)
    for earlier, later in (
        (forward, backward),
        (backward, weight_grad),
        (forward[..., :-1], forward[..., 1:]),
        (backward[..., 1:], backward[..., :-1]),
    ):
        for at in _first(later < earlier):
            needed = index.name(earlier[at])
            raise index.error(later[at], f"comes before {needed}; move it later")
