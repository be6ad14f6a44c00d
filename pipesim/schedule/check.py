"""Is every pass there once, on its stage's rank, and after the pass whose activations it uses?"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.schedule.actions import Action, Ints, Pass, Schedule

ABSENT = -1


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

    kind: Ints
    stage: Ints
    microbatch: Ints
    paired: Ints
    rank: Ints
    position: Ints
    number: Ints  # by kind, stage and micro-batch; ABSENT where there is no such action

    def error(self, number: int, problem: str) -> ActionError:
        action = Action(Pass(self.kind[number]), self.stage[number], self.microbatch[number])
        return ActionError(
            f"{action} {problem}", int(self.rank[number]), int(self.position[number])
        )


def index_actions(schedule: Schedule) -> ActionIndex:
    """Number the actions, or raise ActionError for the first that is wrong."""
    lengths = [len(row) for row in schedule.rows]
    if 0 in lengths:
        idle = lengths.index(0)
        raise ActionError(f"rank {idle} has no actions; give it a stage or remove its row", idle)
    kind, stage, microbatch, paired = np.concatenate(schedule.rows).T.copy()
    number = np.full((len(Pass), schedule.stages, schedule.microbatches), ABSENT)
    number[kind, stage, microbatch] = np.arange(len(kind))
    rank = np.repeat(np.arange(schedule.ranks), lengths)
    position = np.concatenate([np.arange(length) for length in lengths])
    index = ActionIndex(kind, stage, microbatch, paired, rank, position, number)
    _check_once_and_in_place(schedule, index)
    _check_complete(schedule, index)
    _check_sequence(index)
    return index


def _check_once_and_in_place(schedule: Schedule, index: ActionIndex) -> None:
    kept = index.number[index.kind, index.stage, index.microbatch]  # the last of equal actions
    for number in kept[kept != np.arange(len(kept))][:1]:
        raise index.error(number, "is repeated; keep one")
    home = np.array(schedule.placement)[index.stage]
    for stray in np.flatnonzero(home != index.rank)[:1]:
        same_stage = np.flatnonzero(index.stage == index.stage[stray])
        usual = np.bincount(index.rank[same_stage]).argmax()
        number = same_stage[index.rank[same_stage] != usual][0]
        raise index.error(number, f"is not with its stage's other actions; move it to rank {usual}")
    whole = index.number[Pass.BACKWARD] != ABSENT
    halves = index.number[[Pass.INPUT_GRAD, Pass.WEIGHT_GRAD]]
    for number in halves[whole & (halves != ABSENT)][:1]:
        raise index.error(number, "repeats part of a whole backward; keep B, or I and W")


def _check_complete(schedule: Schedule, index: ActionIndex) -> None:
    forward, whole, input_grad, weight_grad = index.number != ABSENT
    missing = {
        Pass.FORWARD: ~forward,
        Pass.BACKWARD: ~(whole | input_grad | weight_grad),
        Pass.INPUT_GRAD: weight_grad & ~input_grad,
        Pass.WEIGHT_GRAD: input_grad & ~weight_grad,
    }
    for kind, gaps in missing.items():
        for stage, microbatch in np.argwhere(gaps)[:1].tolist():
            rank = schedule.placement[stage]
            action = Action(kind, stage, microbatch)
            raise ActionError(f"{action} is missing; add it to the row of rank {rank}", rank)


def _check_sequence(index: ActionIndex) -> None:
    for earlier, later in (
        (Pass.FORWARD, Pass.BACKWARD),
        (Pass.FORWARD, Pass.INPUT_GRAD),
        (Pass.INPUT_GRAD, Pass.WEIGHT_GRAD),
    ):
        first, second = index.number[earlier], index.number[later]
        for stage, microbatch in np.argwhere((second != ABSENT) & (second < first))[:1].tolist():
            needed = Action(earlier, stage, microbatch)
            raise index.error(second[stage, microbatch], f"comes before {needed}; move it later")
