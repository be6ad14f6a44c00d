"""Gradients for a training loop that calls the reducer and the optimizer itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Unpack

import numpy as np

from pipesim.errors import InputError, shown
from pipesim.nn import checks
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.reducers import DistributedGradReducer
from pipesim.nn.parallel.script import plain
from pipesim.nn.parallel.stack import Stack
from pipesim.nn.parameter import Parameter, ParameterTuple
from pipesim.nn.tape.graph import whole_part
from pipesim.nn.tape.recording import Recording, Scout, needs_gradient, operand_of, setting
from pipesim.nn.tape.replay import Machine, Replay
from pipesim.nn.tensor import IS_EXTRA_RUN, RECORDING, as_tensor, leaves, mapped
from pipesim.nn.training.gradient_cell import GradientCell, StepKeywords
from pipesim.nn.training.wrappers import NestedWrapperError
from pipesim.runtime.blocks import Labels, Pending
from pipesim.runtime.messages.lockstep import run_alone
from pipesim.runtime.plan import StepRule
from pipesim.runtime.precision import Array

Positions = int | tuple[int, ...] | None


class _Function(Cell):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(auto_prefix=False)
        self.function = function

    def construct(self, *inputs: Any) -> Any:
        return self.function(*inputs)


class _ValueAndGrad(GradientCell):
    """The devices differentiate a stack, or a function of arrays that gives one loss.

    Any other function is recorded here, and hands the pipelines that it calls to the devices.
    """

    has_aux = False
    positions: Positions = None
    gives_weights = True
    is_local = False
    finds_weights = False  # those that the function uses when it is first called

    @property
    def stack(self) -> Stack:
        """That of the pipeline which the function calls, if it does."""
        called = [cell.stack for cell in vars(self).get("_pipelines", {}).values()]
        return called[0] if called else super().stack

    def _find_weights(self, inputs: tuple[Any, ...]) -> None:
        recording = Recording(Machine(scout := Scout()), ())
        found: list[Parameter] = []

        def stop_at(wrapper: Cell | AutoParallel) -> None:
            found.extend(wrapper.trainable_params())
            raise NestedWrapperError(type(wrapper).__name__)

        recording.wrappers = stop_at
        with (
            setting(RECORDING, recording),
            setting(IS_EXTRA_RUN, True),
            suppress(NestedWrapperError),
        ):
            self.network(*mapped(as_tensor, inputs))
        used = dict.fromkeys([*scout.weights, *found])
        self.weights = ParameterTuple(parameter for parameter in used if parameter.requires_grad)
        self.grad_reducer, self.finds_weights = DistributedGradReducer(self.weights), False

    def _replica_factor(self, stack: Stack) -> float:
        """Outside the compiled modes, MindSpore leaves the mean to the loop's own reducer."""
        return super()._replica_factor(stack) if stack.context.is_compiled else 1.0

    def construct(self, *inputs: Any, sens: Any = None) -> tuple[Any, Any]:
        if self.finds_weights:
            self._find_weights(inputs)
        is_plain = all(isinstance(given, np.ndarray) for given in inputs) and np.size(sens) == 1
        if (
            not self.is_local
            and self.positions is None
            and (is_plain or not isinstance(self._cell, _Function))
        ):
            try:
                value, gradients = self.on_devices(
                    inputs, 1.0 if sens is None else np.asarray(sens).item()
                )
                return value, self._accumulated(gradients)
            except NestedWrapperError:
                if not isinstance(self._cell, _Function):
                    raise
                self.is_local = True
        value, of_inputs, gradients = self._locally(inputs, sens)
        if self.positions is None:
            return value, self._accumulated(gradients)
        asked = of_inputs[0] if isinstance(self.positions, int) else tuple(of_inputs)
        return value, (asked, self._accumulated(gradients)) if self.gives_weights else asked

    def on_devices(self, inputs: tuple[Any, ...], seed: float) -> tuple[Any, list[Array]]:
        takes = self._record(inputs, self.has_aux)
        if self.has_aux and not (takes and takes[0].others):
            raise TypeError("with has_aux, the function must return the loss and further results")
        with np.errstate(all=None if seed == 1 else "ignore"):  # a loss scale may overflow
            execution = self._train(inputs, StepRule(seed))
        others = zip(*(plain(take.others) for take in takes), strict=True)
        loss = as_tensor(execution.loss)
        value = (loss, *map(_joined, others)) if self.has_aux else loss
        return value, list(execution.gradients.values())

    def _locally(self, inputs: tuple[Any, ...], sens: Any) -> tuple[Any, list[Any], list[Array]]:
        machine = Machine(scout := Scout())
        recording = Recording(machine, set(self.weights))
        recording.wrappers = lambda wrapper: _OnDevices(self, wrapper)
        given = list(inputs)
        places = np.atleast_1d(() if self.positions is None else self.positions).tolist()
        with setting(RECORDING, recording):
            for place in places:
                given[place] = recording.enter(np.asarray(given[place]), needs_gradient=True)
            result = self.network(*mapped(as_tensor, given))
            outputs = list(map(operand_of, leaves(result[0] if self.has_aux else result)))
        seeds = [1.0] * len(outputs) if sens is None else leaves(sens)
        pairs = [(y, s) for y, s in zip(outputs, seeds, strict=True) if needs_gradient(y)]
        entered = [given[place] for place in places]
        part = whole_part(recording.nodes, [x.value for x in entered], [y.value for y, _ in pairs])
        replay, pending = Replay(part, machine), list[Pending]()
        _, saved = run_alone(replay.forward([x.array for x in entered], ()))
        dxs = run_alone(
            replay.backward(saved, [np.broadcast_to(s, y.shape) for y, s in pairs], pending)
        )
        for layer, arrays in pending:
            layer.add_weight_gradients(arrays)
        of_inputs = [
            as_tensor(np.zeros_like(x.array) if dx is None else dx)
            for x, dx in zip(entered, dxs, strict=True)
        ]
        return plain(result), of_inputs, [scout.weight(p, self).take_sum() for p in self.weights]

    def _accumulated(self, gradients: Sequence[Array]) -> tuple[Any, ...]:
        for parameter, gradient in zip(self.weights, gradients, strict=True):
            if buffer := parameter.accu_grad:
                buffer.set_data(buffer.array + gradient)
        return tuple(map(as_tensor, gradients))


def _joined(parts: Sequence[Any]) -> Any:
    """A result of all the slices: their rows together, or the mean of their numbers."""
    if len(parts) == 1:
        return parts[0]
    return as_tensor(np.concatenate(parts) if np.ndim(parts[0]) else np.mean(parts))


class _OnDevices:
    """A pipeline as one step of a recording. It runs again only if its loss is scaled."""

    is_loss = False

    def __init__(self, owner: _ValueAndGrad, wrapper: Cell | AutoParallel) -> None:
        own = set(wrapper.trainable_params())
        options: StepKeywords = {"context": owner.context, "transport": owner.transport}
        cells = vars(owner).setdefault("_pipelines", {})
        if wrapper not in cells:
            cells[wrapper] = _ValueAndGrad(wrapper, [p for p in owner.weights if p in own], options)
        self._owner, self._cell = owner, cells[wrapper]
        self._result: tuple[Any, list[Array]] | None = None

    def get_parameters(self) -> Iterable[Parameter]:
        return list(self._cell.weights)

    def build(self, builder: Builder) -> _OnDevices:
        self._builder = builder
        return self

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        self._result = self._result or self._cell.on_devices((x, *labels), 1.0)
        self._owner.execution = self._cell.execution
        return np.asarray(self._result[0]), (x, *labels)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        if np.size(dy) > 1:
            raise TypeError("a pipeline inside a function must end in a loss of one number")
        assert self._result
        if (seed := np.asarray(dy).item()) != 1:
            for dropout in self._cell.runner.dropouts:  # the same masks again
                dropout.calls -= dropout.training
            with setting(IS_EXTRA_RUN, True):
                self._result = self._cell.on_devices(saved, seed)
        for parameter, gradient in zip(self._cell.weights, self._result[1], strict=True):
            self._builder.weight(parameter, self._cell).accumulate(self, gradient)


def value_and_grad(
    fn: Cell | AutoParallel | Callable[..., Any],
    grad_position: Positions = None,
    weights: Iterable[Parameter] | None = None,
    has_aux: bool = False,
    **options: Unpack[StepKeywords],
) -> GradientCell:
    """A cell that returns (value, gradients), and updates nothing.

    The gradients are those of `weights`, of the inputs at `grad_position`, or a pair of both. With
    `has_aux`, only the first result is differentiated. With neither, they are all that it uses.
    """
    if options.get("clip_norm") not in (None, math.inf):
        raise InputError("nothing is updated here; use clip_by_global_norm", key="clip_norm")
    if not callable(fn):
        raise TypeError(f"fn: expected a Cell or a function, not {shown(fn)}")
    network = fn if isinstance(fn, (Cell, AutoParallel)) else _Function(fn)
    if finds_weights := weights is None and grad_position is None:
        weights = network.trainable_params()
    cell = _ValueAndGrad(network, weights or (), options)
    cell.has_aux, cell.positions = checks.flag(has_aux, "has_aux"), grad_position
    cell.finds_weights = finds_weights and isinstance(network, _Function)
    cell.gives_weights = weights is not None
    return cell


def grad(
    fn: Cell | Callable[..., Any],
    grad_position: Positions = 0,
    weights: Iterable[Parameter] | None = None,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """As `value_and_grad`, without the value. With `has_aux` it gives (gradients, the others)."""
    differentiate = value_and_grad(fn, grad_position, weights, has_aux)

    def gradients_of(*inputs: Any) -> Any:
        value, gradients = differentiate(*inputs)
        return (gradients, value[1:]) if has_aux else gradients

    return gradients_of


class GradOperation:
    """Of the first input, of all with `get_all`, or of the weights with `get_by_list`."""

    def __init__(
        self, get_all: bool = False, get_by_list: bool = False, sens_param: bool = False
    ) -> None:
        self.get_all, self.get_by_list, self.sens_param = get_all, get_by_list, sens_param
        self._cells: dict[object, GradientCell] = {}  # each keeps its devices from step to step

    def __call__(self, fn: Any, weights: Iterable[Parameter] | None = None) -> Callable[..., Any]:
        own = tuple(weights or ()) if self.get_by_list else None

        def gradients_of(*given: Any) -> Any:
            inputs, sens = (given[:-1], given[-1]) if self.sens_param else (given, None)
            positions = (
                tuple(range(len(inputs))) if self.get_all else None if self.get_by_list else 0
            )
            if (key := (fn, positions, *map(id, own or ()))) not in self._cells:
                self._cells[key] = value_and_grad(fn, positions, own)
            return self._cells[key](*inputs, sens=sens)[1]

        return gradients_of
