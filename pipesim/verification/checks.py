"""The three checks of one executed twin, each against something that does not use its schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipesim import nn
from pipesim.cost.table import Bytes, Costs, PassTime, RankCost, StageCost
from pipesim.nn.context import ParallelContext
from pipesim.runtime.execution import Execution
from pipesim.runtime.precision import Array
from pipesim.schedule.actions import KIND, MICROBATCH, STAGE, Action, Pass, Schedule
from pipesim.sim.memory import rank_memories
from pipesim.verification.twin import Twin

Gradients = Mapping[str, Array]


@dataclass(frozen=True)
class Check:
    """`passed` is None where the check does not apply."""

    name: str
    passed: bool | None
    detail: str


def execute(twin: Twin, **step_options: Any) -> Execution:
    step = twin.step(**step_options)
    step(twin.tokens, twin.labels)
    return step.execution


def unsplit_gradients(twin: Twin) -> Gradients:
    """One device, one batch, a plain mean over its labelled tokens, and no wrapper."""
    layers = (twin.work.model.layers,)
    plain = replace(twin.work, tp=1, layers_per_stage=layers, recompute="none")
    network = replace(twin, work=plain).network()
    parameters = network.trainable_params()
    with_loss = nn.WithLossCell(network, nn.CrossEntropyLoss())
    differentiate = nn.value_and_grad(with_loss, None, parameters, context=ParallelContext())
    _, gradients = differentiate(twin.tokens, twin.labels)
    return {p.name: gradient for p, gradient in zip(parameters, gradients, strict=True)}


def relative_errors(gradients: Gradients, reference: Gradients) -> dict[str, float]:
    """max|gradient − reference| / max|reference| for each parameter; infinite if one is not there.

    A gradient that is zero but for rounding, as that of a key's bias can be, has no scale of its
    own, and is measured against the largest.
    """
    scales = {name: float(np.abs(array).max()) for name, array in reference.items()}
    largest = max(scales.values())
    errors = {}
    for name, expected in reference.items():
        is_noise = scales[name] <= 16 * np.finfo(expected.dtype).eps * largest
        gap = float(np.abs(gradients[name] - expected).max()) if name in gradients else math.inf
        error = gap / ((largest if is_noise else scales[name]) or 1)
        errors[name] = math.inf if math.isnan(error) else error
    return errors


def check_full_batch(errors: Mapping[str, float], tolerance: float) -> Check:
    worst = max(errors, key=errors.__getitem__)
    wrong = sum(error > tolerance for error in errors.values())
    detail = f"largest relative error {errors[worst]:.1e} in {worst}, limit {tolerance:.0e}"
    count = f"{wrong} of {len(errors)} gradients differ: " if wrong else ""
    return Check("full batch", not wrong, count + detail)


def accumulation_orders(schedule: Schedule) -> list[tuple[int, ...]]:
    """For each stage, the micro-batches in the order in which it adds their weight gradients."""
    adds = [row[np.isin(row[:, KIND], (Pass.BACKWARD, Pass.WEIGHT_GRAD))] for row in schedule.rows]
    return [
        tuple(adds[rank][adds[rank][:, STAGE] == stage, MICROBATCH].tolist())
        for stage, rank in enumerate(schedule.placement)
    ]


def sequential(twin: Twin, order: tuple[int, ...]) -> Twin:
    """The same replicas and tensor shards without a pipeline: one micro-batch after another."""
    row = [Action(kind, 0, number) for number in order for kind in (Pass.FORWARD, Pass.BACKWARD)]
    work = replace(twin.work, layers_per_stage=(twin.work.model.layers,), recompute="none")
    return replace(twin, work=work, order=Schedule.of([row]))


def check_sequential(gradients: Gradients, reference: Gradients, exempt: set[str]) -> Check:
    names = [name for name in reference if name not in exempt]
    wrong = [n for n in names if not np.array_equal(gradients.get(n, ()), reference[n])]
    if wrong:
        detail = f"{len(wrong)} of {len(names)} gradients differ in some bit, first {wrong[0]}"
        return Check("sequential", False, detail)
    detail = f"{len(names)} gradients equal plain accumulation bit for bit"
    return Check("sequential", True, detail + f" (not {', '.join(sorted(exempt))})" * bool(exempt))


def isolated(twin: Twin) -> Twin:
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


def simulated_peaks(schedule: Schedule, alone: Execution) -> list[int]:
    """What the simulator's memory model makes of the bytes that one micro-batch holds."""
    stages = tuple(
        StageCost((PassTime(),) * 4, Bytes(held), Bytes(kept))
        for held, kept in zip(alone.held_bytes, alone.kept_bytes, strict=True)
    )
    costs = Costs((stages,), syncs=(), ranks=(RankCost(),) * schedule.ranks)
    return [round(memory.peak_bytes) for memory in rank_memories(schedule, costs)]


def check_memory(executed: list[int], simulated: list[int]) -> Check:
    for rank, (held, predicted) in enumerate(zip(executed, simulated, strict=True)):
        if held != predicted:
            detail = f"rank {rank} held {held:,} bytes at its peak, the simulator {predicted:,}"
            return Check("memory", False, detail)
    detail = f"peak activations equal the simulator's on every rank, up to {max(executed):,} bytes"
    return Check("memory", True, detail)
