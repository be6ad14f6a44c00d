"""What a twin's run is compared with. Schedules share these, since they take half of the time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pipesim.cost.table import Bytes, Costs, PassTime, RankCost, StageCost
from pipesim.graph.tasks import Kind
from pipesim.runtime.execution import Execution
from pipesim.schedule.actions import KIND, MICROBATCH, STAGE, Action, Pass, Schedule
from pipesim.schedule.shape import Shape
from pipesim.schedule.vocabulary import shared_vocabulary
from pipesim.sim.memory import rank_memories
from pipesim.verification import checks
from pipesim.verification.checks import Check, Gradients
from pipesim.verification.independent import (
    Training,
    balancing_loss_note,
    check_updates,
    train_on_one_device,
)
from pipesim.verification.twin import Twin

T = TypeVar("T")


class References:
    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def unsplit(self, twin: Twin) -> Execution:
        return self._once(_unsplit, twin, *_model_of(twin))

    def sequential(self, twin: Twin) -> Gradients | None:
        """None if no single order of whole micro-batches is that of every stage."""
        schedule = twin.schedule
        if schedule.splits > 1 or len(schedule.routes) > 1 or twin.work.vocab_parallel:
            return None
        order, *others = set(_accumulation_orders(schedule))
        if others:
            return None
        plain = _sequential(twin, order)
        return self._once(_gradients, plain, plain.work, order)

    def training(self, twin: Twin) -> Training:
        return self._once(train_on_one_device, _isolated(twin), *_model_of(twin))

    def updates(self, twin: Twin) -> tuple[Check, Execution]:
        """Of one micro-batch on each route, in the twin's layout."""
        layout = (check_updates, twin.work, twin.shared, twin.schedule.routes)
        if (key := (*layout, twin.options.get("pieces"))) not in self._known:
            self._known[key] = check_updates(_isolated(twin), self.training(twin))
        known: tuple[Check, Execution] = self._known[key]
        return known

    def notes(self, twin: Twin) -> tuple[str, ...]:
        note = twin.work.model.experts and self._once(balancing_loss_note, twin, *_model_of(twin))
        return (note,) if note else ()

    def peak_bytes(self, twin: Twin) -> list[int]:
        """What the simulator's memory model makes of the bytes that one micro-batch holds."""
        alone, schedule = self.updates(twin)[1], twin.schedule
        sizes = tuple(_stage_sizes(alone, piece) for piece in range(schedule.splits))
        costs = Costs(sizes, syncs=(), ranks=(RankCost(),) * schedule.ranks)
        return [round(memory.peak_bytes) for memory in rank_memories(schedule, costs)]

    def _once(self, compute: Callable[[Twin], T], twin: Twin, *inputs: Hashable) -> T:
        key = (compute, twin.tokens.tobytes(), twin.labels.tobytes(), *inputs)
        if key not in self._known:
            self._known[key] = compute(twin)
        known: T = self._known[key]
        return known


def _model_of(twin: Twin) -> tuple[Hashable, ...]:
    return twin.work.model, twin.work.frozen_layers, twin.work.lora


def _unsplit(twin: Twin) -> Execution:
    return checks.Unsplit(twin).step()


def _gradients(twin: Twin) -> Gradients:
    return checks.execute(twin).gradients


def _stage_sizes(alone: Execution, piece: int) -> tuple[StageCost, ...]:
    held = alone.largest_change(Kind.FORWARD, 1, piece)
    kept = alone.largest_change(Kind.WEIGHT_GRAD, -1, piece)
    return tuple(
        StageCost((PassTime(),) * 4, Bytes(one), Bytes(other))
        for one, other in zip(held, kept, strict=True)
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
    return replace(twin.on_one_stage(), order=Schedule.of([row]))


def _isolated(twin: Twin) -> Twin:
    """One micro-batch alone on each route of the same pipeline, with every backward split."""
    schedule, pieces = twin.schedule, range(twin.schedule.splits)
    rows: list[list[Action]] = [[] for _ in range(schedule.ranks)]
    for number, route in enumerate(schedule.routes):
        visits = [(rank, stage, piece) for stage, rank in enumerate(route) for piece in pieces]
        for rank, stage, piece in visits:
            rows[rank].append(Action(Pass.FORWARD, stage, number, piece=piece))
        for rank, stage, piece in reversed(visits):
            halves = Pass.INPUT_GRAD, Pass.WEIGHT_GRAD
            rows[rank] += [Action(half, stage, number, piece=piece) for half in halves]
    alone = Schedule.of(rows)
    if twin.work.vocab_parallel:
        alone = shared_vocabulary(Shape(schedule.ranks, 1, 1))
    count = len(twin.tokens) // schedule.microbatches * alone.microbatches
    return replace(twin, order=alone, tokens=twin.tokens[:count], labels=twin.labels[:count])
