"""`value_and_grad`, for a training loop that calls the reducer and the optimizer itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from pipesim.errors import InputError, shown
from pipesim.nn import checks
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.layers.containers import Run
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.stack import Stack
from pipesim.nn.parameter import Parameter
from pipesim.nn.tensor import as_tensor
from pipesim.nn.tracing import traced
from pipesim.nn.training.gradient_cell import GradientCell, StepKeywords
from pipesim.runtime.blocks import Block, Labels, Pending
from pipesim.runtime.plan import StepRule
from pipesim.runtime.precision import Array


class _Tap(Cell):
    """Lets its input pass, and keeps each replica's for `has_aux`."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, Array] = {}  # by first row

    def build(self, builder: Builder) -> Block:
        return _Tapping(self.seen, builder)

    def take(self) -> Any:
        parts = [self.seen.pop(row) for row in sorted(self.seen)]
        return as_tensor(np.concatenate(parts) if len(parts) > 1 else parts[0])


class _Tapping(NamedTuple):
    seen: dict[int, Array]
    builder: Builder

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        rows = self.builder.rows()
        self.seen[0 if rows is None else int(rows[0])] = x
        return x, None

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return dy


class _ValueAndGrad(GradientCell):
    taps: Sequence[_Tap] = ()

    def _replica_factor(self, stack: Stack) -> float:
        """Outside the compiled modes, MindSpore leaves the mean to the loop's own reducer."""
        return super()._replica_factor(stack) if stack.context.is_compiled else 1.0

    def construct(self, *inputs: Any) -> tuple[Any, tuple[Array, ...]]:
        execution = self._train(inputs, StepRule())
        gradients = tuple(execution.gradients.values())
        for parameter, gradient in zip(self.weights, gradients, strict=True):
            if buffer := parameter.accu_grad:
                buffer.set_data(buffer.data + gradient)
        loss = as_tensor(execution.loss)
        value = (loss, *(tap.take() for tap in self.taps)) if self.taps else loss
        return value, tuple(map(as_tensor, gradients))


def value_and_grad(
    fn: Cell | AutoParallel | Callable[..., Any],
    grad_position: None = None,
    weights: Iterable[Parameter] | None = None,
    has_aux: bool = False,
    **options: Unpack[StepKeywords],
) -> GradientCell:
    """A cell that returns (loss, the gradients of `weights`), and updates nothing.

    A function, like a `construct`, may only pass its input through cells in turn. With `has_aux`
    it returns values from that way after the loss, and the cell gives ((loss, ...), gradients).
    """
    if grad_position is not None:
        raise InputError("gradients of inputs are not supported; pass None", key="grad_position")
    if options.get("clip_norm") not in (None, math.inf):
        raise InputError("nothing is updated here; use clip_by_global_norm", key="clip_norm")
    network, taps = _network_of(fn, checks.flag(has_aux, "has_aux"))
    cell = _ValueAndGrad(
        network, network.trainable_params() if weights is None else weights, options
    )
    cell.taps = taps
    return cell


def _network_of(fn: Any, has_aux: bool) -> tuple[Cell | AutoParallel, list[_Tap]]:
    if isinstance(fn, (Cell, AutoParallel)) and not has_aux:
        return fn, []
    if not callable(fn):
        raise TypeError(f"fn: expected a Cell or a function, not {shown(fn)}")
    cells, places = traced(fn.construct if isinstance(fn, Cell) else fn, has_aux)
    taps, links = [_Tap() for _ in places], list(cells)
    for place, tap in sorted(zip(places, taps, strict=True), key=lambda pair: -pair[0]):
        links.insert(place, tap)
    return links[0] if len(links) == 1 else Run(links), taps
