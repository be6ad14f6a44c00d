"""The checks of one executed twin, each against something that does not use its schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim import nn
from pipesim.nn.parallel.context import ParallelContext
from pipesim.runtime.execution import Execution
from pipesim.runtime.precision import Array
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
    assert step.execution
    return step.execution


class Unsplit:
    """One device, one batch, a plain mean over its labelled tokens, and no wrapper."""

    def __init__(self, twin: Twin) -> None:
        self.twin, network = twin, twin.on_one_device().network()
        self.parameters = {parameter.name: parameter for parameter in network.trainable_params()}
        self._dropouts = [c for _, c in network.cells_and_names() if isinstance(c, nn.Dropout)]
        with_loss = nn.WithLossCell(network, nn.CrossEntropyLoss())
        self._cell: Any = nn.value_and_grad(with_loss, context=ParallelContext())

    def step(self) -> Execution:
        """Changes no weight. The next step draws other dropout masks, as in training."""
        self._cell(self.twin.tokens, self.twin.labels)
        execution: Execution = self._cell.execution
        return execution

    def first_loss(self) -> float:
        """By the forward pass alone, with the masks of the first step."""
        for dropout in self._dropouts:
            dropout.calls = 0
        return float(self._cell.evaluate(self.twin.tokens, self.twin.labels))

    def set_weights(self, weights: Gradients) -> None:
        for name, weight in weights.items():
            self.parameters[name].set_data(weight)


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


def finite_or_none(error: float) -> float | None:
    """JSON has no infinity."""
    return error if math.isfinite(error) else None


def check_full_batch(errors: Mapping[str, float], tolerance: float) -> Check:
    worst = max(errors, key=errors.__getitem__)
    wrong = sum(error > tolerance for error in errors.values())
    detail = f"largest relative error {errors[worst]:.1e} in {worst}, limit {tolerance:.0e}"
    count = f"{wrong} of {len(errors)} gradients differ: " if wrong else ""
    return Check("full batch", not wrong, count + detail)


def check_loss(loss: Any, expected: Any, tolerance: float) -> Check:
    detail = f"the step reports {float(loss):.9g}, and the unsplit batch {float(expected):.9g}"
    return Check("loss", math.isclose(loss, expected, rel_tol=tolerance), detail)


def check_sequential(twin: Twin, gradients: Gradients, reference: Gradients | None) -> Check:
    if reference is None:
        return Check("sequential", None, "no plain accumulation adds up in this schedule's order")
    # A pipeline sums a tied weight over its replicas first, and only then over its two uses.
    work = twin.work
    is_regrouped = work.model.tied_embeddings and work.dp * work.cp > 1
    is_regrouped |= bool(work.model.mtp_layers)
    names = [name for name in reference if not (is_regrouped and name.startswith("embedding"))]
    wrong = [n for n in names if not np.array_equal(gradients.get(n, ()), reference[n])]
    if wrong:
        detail = f"{len(wrong)} of {len(names)} gradients differ in some bit, first {wrong[0]}"
        return Check("sequential", False, detail)
    detail = f"{len(names)} gradients equal plain accumulation bit for bit"
    return Check("sequential", True, detail + ", the tied one aside" * is_regrouped)


def check_memory(executed: Sequence[int], simulated: Sequence[int]) -> Check:
    for rank, (held, predicted) in enumerate(zip(executed, simulated, strict=True)):
        if held != predicted:
            detail = f"rank {rank} held {held:,} bytes at its peak, the simulator {predicted:,}"
            return Check("memory", False, detail)
    detail = f"peak activations equal the simulator's on every rank, up to {max(executed):,} bytes"
    return Check("memory", True, detail)
