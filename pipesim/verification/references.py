"""What a twin's run is compared with. Schedules share these, since they take half of the time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pipesim.cost.table import Bytes, Costs, PassTime, RankCost, StageCost
from pipesim.schedule.actions import KIND, MICROBATCH, STAGE, Action, Pass, Schedule
from pipesim.sim.memory import rank_memories
from pipesim.verification import checks
from pipesim.verification.checks import Gradients
from pipesim.verification.twin import Twin

T = TypeVar("T")


class References:
    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def unsplit(self, twin: Twin) -> Gradients:
        return self._once(checks.unsplit_gradients, twin, twin.work.model)

    def sequential(self, twin: Twin) -> Gradients | None:
        """None if no single order of the micro-batches is that of every stage."""
        order, *others = set(_accumulation_orders(twin.schedule))
        if others:
            return None
        plain = _sequential(twin, order)
        return self._once(_gradients, plain, plain.work, order)

    def peak_bytes(self, twin: Twin) -> list[int]:
        """What the simulator's memory model makes of the bytes that one micro-batch holds."""
        layout = (twin.work, twin.shared, twin.schedule.placement)
        sizes = self._once(_stage_sizes, _isolated(twin), layout)
        costs = Costs((sizes,), syncs=(), ranks=(RankCost(),) * twin.schedule.ranks)
        return [round(memory.peak_bytes) for memory in rank_memories(twin.schedule, costs)]

    def _once(self, compute: Callable[[Twin], T], twin: Twin, *inputs: Hashable) -> T:
        key = (compute, twin.tokens.tobytes(), twin.labels.tobytes(), *inputs)
        if key not in self._known:
            self._known[key] = compute(twin)
        known: T = self._known[key]
        return known


def _gradients(twin: Twin) -> Gradients:
    return checks.execute(twin).gradients


def _stage_sizes(twin: Twin) -> tuple[StageCost, ...]:
    alone = checks.execute(twin)
    return tuple(
        StageCost((PassTime(),) * 4, Bytes(held), Bytes(kept))
        for held, kept in zip(alone.held_bytes, alone.kept_bytes, strict=True)
    )


def _accumulation_orders(schedule: Schedule) -> list[tuple[int, ...]]:
    """For each stage, the micro-batches in the order in which it adds their weight gradients."""
    adds = [row[np.isin(row[:, KIND], (Pass.BACKWARD, Pass.WEIGHT_GRAD))] for row in schedule.rows]
    return [
        tuple(adds[rank][adds[rank][:, STAGE] == stage, MICROBATCH].tolist())
        for stage, rank in enumerate(schedule.placement)
    ]


def _sequential(twin: Twin, order: tuple[int, ...]) -> Twin:
    """The same replicas and tensor shards without a pipeline: one micro-batch after another."""
    row = [Action(kind, 0, number) for number in order for kind in (Pass.FORWARD, Pass.BACKWARD)]
    return replace(twin.on_one_stage(twin.work.tp), order=Schedule.of([row]))


def _isolated(twin: Twin) -> Twin:
    """One micro-batch alone in the same pipeline, with every backward split."""
    placement = twin.schedule.placement
    rows: list[list[Action]] = [[] for _ in range(twin.schedule.ranks)]
    for stage, rank in enumerate(placement):
        rows[rank].append(Action(Pass.FORWARD, stage, 0))
    for stage, rank in reversed(list(enumerate(placement))):
        rows[rank] += [Action(Pass.INPUT_GRAD, stage, 0), Action(Pass.WEIGHT_GRAD, stage, 0)]
    count = len(twin.tokens) // twin.schedule.microbatches
    tokens, labels = twin.tokens[:count], twin.labels[:count]
    return replace(twin, order=Schedule.of(rows), tokens=tokens, labels=labels)
