"""Checks that share no backward pass and no optimizer with the step that they judge."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pipesim import nn
from pipesim.nn.parallel.context import ParallelContext
from pipesim.runtime.execution import Execution
from pipesim.verification.checks import Check, Gradients, Unsplit, relative_errors
from pipesim.verification.twin import Twin

STEPS, RATE, MOMENTUM, LOSS_SCALE = 2, 0.1, 0.9, 1024.0
BALANCING_WEIGHT = 0.01  # as in Switch Transformers, arXiv:2101.03961
# Each along a new direction, since a router may change its choice along one, and the loss jumps.
_STEP_SIZES = (1e-6, 3e-7, 1e-7, 1e-7)
_SLOPE_TOLERANCE = 1e-6  # the difference itself is right to about 1e-8


@dataclass(frozen=True)
class Training:
    """What two steps on one device give, with the update written out."""

    differences: Check
    clip_norm: float  # half of the first norm, so that clipping acts
    norms: list[float]
    changes: Gradients  # of each weight


def train_on_one_device(twin: Twin) -> Training:
    device = Unsplit(twin)
    start = {name: parameter.asnumpy().copy() for name, parameter in device.parameters.items()}
    first = device.step().gradients
    differences = _check_differences(device, start, first)
    limit, norms = _norm(first) / 2, []
    velocity, changes = dict.fromkeys(start, np.zeros(())), dict.fromkeys(start, np.zeros(()))
    for step in range(STEPS):
        gradients = device.step().gradients if step else first
        norms.append(_norm(gradients))
        for name, gradient in gradients.items():
            velocity[name] = MOMENTUM * velocity[name] + gradient * min(1, limit / norms[-1])
            changes[name] = changes[name] - RATE * velocity[name]
        device.set_weights({name: start[name] + changes[name] for name in start})
    return Training(differences, limit, norms, changes)


def _norm(gradients: Gradients) -> float:
    return math.sqrt(sum(float(np.vdot(g, g)) for g in gradients.values()))


def _check_differences(device: Unsplit, start: Gradients, gradients: Gradients) -> Check:
    if np.dtype(device.twin.dtype) != np.float64:
        return Check("differences", None, "needs float64, so it runs on the twin only")
    random, error = np.random.default_rng(0), math.inf
    for step_size in _STEP_SIZES:
        direction = {name: random.standard_normal(weight.shape) for name, weight in start.items()}
        losses = []
        for size in (step_size, -step_size):
            device.set_weights({name: start[name] + size * direction[name] for name in start})
            losses.append(device.first_loss())
        slope = sum(np.vdot(gradients[name], direction[name]) for name in start)
        gap = abs((losses[0] - losses[1]) / (2 * step_size) - slope)
        if (error := min(error, gap / (_norm(gradients) or 1))) <= _SLOPE_TOLERANCE:
            break
    detail = f"the loss's slope along a random direction is off by {error:.1e}"
    return Check(
        "differences", bool(error <= _SLOPE_TOLERANCE), f"{detail}, limit {_SLOPE_TOLERANCE:.0e}"
    )


def check_updates(twin: Twin, expected: Training) -> tuple[Check, Execution]:
    """With momentum, clipping, a loss scale and the twin's sharding. Also gives the last step."""
    optimizer = partial(nn.Momentum, learning_rate=RATE, momentum=MOMENTUM)
    step = twin.step(optimizer, scale_sense=np.array(LOSS_SCALE), clip_norm=expected.clip_norm)
    start = {parameter.name: parameter.asnumpy().copy() for parameter in step.weights}
    errors = {}
    for number, norm in enumerate(expected.norms, 1):
        step(twin.tokens, twin.labels)
        assert step.execution
        errors[f"the gradient norm of step {number}"] = abs((step.execution.norm or 0) / norm - 1)
    changes = {p.name: p.asnumpy() - start[p.name] for p in step.weights}
    scale = max(float(np.abs(change).max()) for change in expected.changes.values())
    errors |= {n: np.abs(changes[n] - c).max() / scale for n, c in expected.changes.items()}
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    limit = min(100 * twin.tolerance, 1e-3)  # a small change of a large weight loses digits
    detail = f"{STEPS} steps against one device: largest error {errors[worst]:.1e} in {worst}"
    assert step.execution
    return Check("updates", bool(errors[worst] <= limit), detail), step.execution


def balancing_loss_note(twin: Twin) -> str:
    """Measures how far the balancing loss of four micro-batches is from that of their batch."""
    plain = twin.on_one_device()
    rows = np.arange(4) % len(twin.tokens)

    def gradients(weight: float, microbatches: int) -> Gradients:
        network = replace(plain, options={**plain.options, "balancing_loss": weight}).network()
        with_loss = nn.WithLossCell(network, nn.CrossEntropyLoss(reduction="token_mean"))
        cell: Any = nn.value_and_grad(
            nn.GradAccumulationCell(with_loss, microbatches), context=ParallelContext()
        )
        cell(twin.tokens[rows], twin.labels[rows])
        return {name: g for name, g in cell.execution.gradients.items() if ".router." in name}

    if not (whole := gradients(BALANCING_WEIGHT, 1)):
        return ""
    error = max(relative_errors(gradients(BALANCING_WEIGHT, len(rows)), whole).values())
    return (
        f"a balancing loss is not linear in the batch: at a weight of {BALANCING_WEIGHT}, "
        f"{len(rows)} micro-batches put the routers' gradients {error:.1%} off the full batch's"
    )
