"""The step cells: forward, backward, reduction and update, on all devices.

They differ in one thing, which is what the summed gradient is multiplied by.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pipesim.errors import InputError, shown
from pipesim.nn import checks
from pipesim.nn.auto_parallel import AutoParallel
from pipesim.nn.cell import Cell
from pipesim.nn.clipping import clip_factor
from pipesim.nn.containers import Run
from pipesim.nn.context import ParallelContext
from pipesim.nn.loss_scale import LossScaleUpdateCell
from pipesim.nn.optimizers import Optimizer
from pipesim.nn.parameter import Parameter
from pipesim.nn.planning import Gradients
from pipesim.nn.reducers import DistributedGradReducer, PipelineGradReducer
from pipesim.nn.runner import Runner
from pipesim.nn.stack import Stack, read_stack, require_cell
from pipesim.nn.tracing import cells_called_by
from pipesim.runtime.devices import Device, Piece, assemble
from pipesim.runtime.execution import Execution
from pipesim.runtime.plan import StepRule
from pipesim.runtime.precision import Array, float_dtype
from pipesim.runtime.transport import Transport
from pipesim.runtime.weights import Weight


class StepKeywords(TypedDict, total=False):
    """The keywords that all step cells take."""

    clip_norm: float | None  # the largest norm of all gradients together; inf only measures it
    gradient_dtype: DTypeLike | None  # in which micro-batches add up; default: the masters'
    reduce_dtype: DTypeLike | None  # in which replicas exchange gradients; default: the context's
    context: ParallelContext | None  # default: the one that is current at the first call
    transport: Transport | None


class GradientCell(Cell):
    """Computes gradients on the devices, which it sets up when it is first called."""

    optimizer: Optimizer | None = None
    execution: Execution | None = None  # what the latest call did
    _runner: Runner | None = None

    def __init__(
        self, network: Cell | AutoParallel, parameters: Iterable[Parameter], options: StepKeywords
    ) -> None:
        super().__init__(auto_prefix=False)
        checks.mapping(options, type(self).__name__, StepKeywords.__annotations__, TypeError)
        self.network = network
        inner = network.network if isinstance(network, AutoParallel) else network
        self._cell = require_cell(inner, "network")  # an AutoParallel would hide its parameters
        self.weights = tuple(parameters)
        self.grad_reducer: DistributedGradReducer | PipelineGradReducer
        self.grad_reducer = DistributedGradReducer(self.weights)
        self.clip_norm = options.get("clip_norm")
        if self.clip_norm not in (None, math.inf):
            checks.number(self.clip_norm, "clip_norm", positive=True)
        self.context, self.transport = options.get("context"), options.get("transport")
        self.gradient_dtype, self.reduce_dtype = (
            None if dtype is None else float_dtype(dtype)
            for dtype in (options.get("gradient_dtype"), options.get("reduce_dtype"))
        )

    @property
    def stack(self) -> Stack:
        """The stages and devices: as they were set up, or else as they would be now."""
        return self._runner.stack if self._runner else read_stack(self.network, self.context)

    @property
    def is_set_up(self) -> bool:
        return self._runner is not None

    @property
    def runner(self) -> Runner:
        if self._runner is None or not self._runner.knows_names:
            reducer = self._replica_reducer
            gradients = Gradients(self.weights, reducer, self.gradient_dtype, self.reduce_dtype)
            self._runner = Runner(self.stack, gradients, self.optimizer, self.transport)
        return self._runner

    @property
    def _replica_reducer(self) -> DistributedGradReducer:
        if isinstance(self.grad_reducer, DistributedGradReducer):
            return self.grad_reducer
        return DistributedGradReducer(self.weights)

    @property
    def _is_per_token(self) -> bool:
        """Then the loss is a mean over the whole batch already, and nothing divides it again."""
        return self.runner.plan.count_tokens is not None

    def evaluate(self, *inputs: Any) -> Array | None:
        """The forward passes alone, on the same devices."""
        self.execution = self.runner.evaluate(inputs)
        return self.execution.loss

    def _replica_factor(self, stack: Stack) -> float:
        return self._replica_reducer.factor(stack.grid.dp, stack.context)

    def _train(self, inputs: tuple[Any, ...], rule: StepRule) -> Execution:
        if isinstance(self.grad_reducer, PipelineGradReducer):
            rule = replace(rule, factor=rule.factor / self.grad_reducer.scale_sense)
        if not self._is_per_token:
            rule = replace(rule, replica_factor=self._replica_factor(self.runner.stack))
        rule = replace(rule, measures_norm=rule.skips_overflow or self.clip_norm is not None)
        self.execution = None  # so that the last step's gradients are freed first
        self.execution = self.runner.train(inputs, rule)
        return self.execution


class _ValueAndGrad(GradientCell):
    def _replica_factor(self, stack: Stack) -> float:
        """Outside the compiled modes, MindSpore leaves the mean to the loop's own reducer."""
        return super()._replica_factor(stack) if stack.context.is_compiled else 1.0

    def construct(self, *inputs: Any) -> tuple[Array | None, tuple[Array, ...]]:
        execution = self._train(inputs, StepRule())
        gradients = tuple(execution.gradients.values())
        for parameter, gradient in zip(self.weights, gradients, strict=True):
            if buffer := parameter.accu_grad:
                buffer.set_data(buffer.data + gradient)
        return execution.loss, gradients


def value_and_grad(
    fn: Cell | AutoParallel | Callable[..., Any],
    grad_position: None = None,
    weights: Iterable[Parameter] | None = None,
    has_aux: bool = False,
    **options: Unpack[StepKeywords],
) -> GradientCell:
    """A cell that returns (loss, the gradients of `weights`), and updates nothing.

    A function, like a `construct`, may only pass its input through cells in turn.
    """
    checks.only(False, has_aux=has_aux)
    if callable(fn) and not isinstance(fn, (Cell, AutoParallel)):
        cells = cells_called_by(fn)
        fn = cells[0] if len(cells) == 1 else Run(cells)
    if grad_position is not None:
        raise InputError("gradients of inputs are not supported; pass None", key="grad_position")
    if options.get("clip_norm") not in (None, math.inf):
        raise InputError("nothing is updated here; use clip_by_global_norm", key="clip_norm")
    inner = fn.network if isinstance(fn, AutoParallel) else fn
    parameters = require_cell(inner, "fn").trainable_params() if weights is None else weights
    return _ValueAndGrad(fn, parameters, options)


class TrainOneStepCell(GradientCell):
    """The optimizer gets `sens` times the summed gradients. Returns the loss before the update."""

    optimizer: Optimizer

    def __init__(
        self,
        network: Cell | AutoParallel,
        optimizer: Optimizer,
        sens: float | None = None,
        return_grad: bool = False,
        **options: Unpack[StepKeywords],
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer: expected one such as nn.SGD, not {shown(optimizer)}")
        if sens is not None and sens == 0:
            raise InputError("0 would erase the gradients; leave it out for 1", key="sens")
        super().__init__(network, optimizer.parameters, options)
        self.optimizer, self.sens, self.return_grad = optimizer, sens, return_grad

    def construct(self, *inputs: Any) -> Any:
        execution = self._step(inputs, self._rule())
        return (execution.loss, execution.gradients) if self.return_grad else execution.loss

    def _rule(self) -> StepRule:
        sens = 1.0 if self.sens is None else self.sens
        if not isinstance(sens, (Real, np.ndarray)):
            raise TypeError(f"sens: expected a number, not {shown(sens)}")
        return StepRule(seed=np.asarray(sens, np.float64).item())

    def _step(self, inputs: tuple[Any, ...], rule: StepRule) -> Execution:
        execution = self._train(inputs, replace(rule, update=self._update))
        if not (rule.skips_overflow and execution.overflow):
            self.optimizer.global_step += 1
        return execution

    def _update(self, weight: Weight, gradient: Array, norm: float | None) -> None:
        if self.clip_norm is not None and norm is not None:
            gradient = gradient * clip_factor(norm, self.clip_norm)
        step = self.optimizer.global_step + 1
        master, weight.state = self.optimizer.update(
            weight.name, weight.master, gradient, weight.state, step
        )
        weight.store(master)

    @property
    def device_weights(self) -> dict[Device, dict[str, Weight]]:
        """What each device of this process holds."""
        self.runner.refresh()
        return {device: holding.weights for device, holding in self.runner.holdings.items()}

    def shards(self) -> dict[Device, dict[str, Piece]]:
        """Each device's master weights by name, and its optimizer state as `moment1.<name>`."""
        return {
            device: {name: weight.piece(weight.master) for name, weight in weights.items()}
            | {
                f"{key}.{name}": weight.piece(array)
                for name, weight in weights.items()
                for key, array in weight.state.items()
            }
            for device, weights in self.device_weights.items()
        }

    def state_dict(self) -> dict[str, Array]:
        """The whole arrays of `shards`."""
        pieces: dict[str, list[Piece]] = {}
        for held in self.shards().values():
            for key, piece in held.items():
                pieces.setdefault(key, []).append(piece)
        return {key: assemble(key, parts) for key, parts in pieces.items()}

    def load_state_dict(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Takes what `state_dict` gave, from any layout. Nothing changes if an array is amiss."""
        parameters, keys = list(self.runner.copies), self.optimizer.state_names
        shapes = {parameter.name: parameter.shape for parameter in parameters}
        shapes |= {f"{key}.{p.name}": p.shape for p in self.weights for key in keys}
        for name, shape in shapes.items():
            if name not in arrays or np.shape(arrays[name]) != shape:
                raise InputError(f"needs an array of shape {shape}", key=name)
        for parameter in parameters:
            parameter.set_data(arrays[parameter.name])
        self.optimizer.state = {
            p.name: {key: np.array(arrays[f"{key}.{p.name}"]) for key in keys} for p in self.weights
        }


class TrainGradAccuStepCell(TrainOneStepCell):
    """Divides by the outermost `micro_size`, unless `sens` is given, and so takes the mean.

    It is MindSpore's `_TrainGradAccuStepCell`.
    """

    def _rule(self) -> StepRule:
        if self.sens is not None or self._is_per_token:
            return super()._rule()
        sizes = (w.blocks for w in self.runner.stack.wrappers if w.makes_microbatches)
        return StepRule(factor=1 / next(sizes, 1))


class TrainOneStepWithLossScaleCell(TrainOneStepCell):
    """Returns (loss, overflow, the next scale). If any device overflows, all skip the step."""

    def __init__(
        self,
        network: Cell | AutoParallel,
        optimizer: Optimizer,
        scale_sense: LossScaleUpdateCell | Array,
        **options: Unpack[StepKeywords],
    ) -> None:
        super().__init__(network, optimizer, **options)
        self.scale_sense = Parameter(np.float32(1), "scale_sense", requires_grad=False)
        self.loss_scaling_manager: LossScaleUpdateCell | None = None
        if isinstance(scale_sense, LossScaleUpdateCell):
            self.loss_scaling_manager = scale_sense
            scale_sense = np.array(scale_sense.get_loss_scale())
        self.set_sense_scale(scale_sense)

    def set_sense_scale(self, sens: Array) -> None:
        if not isinstance(sens, (np.ndarray, np.generic, Parameter)):
            expected = "an update cell or an array such as np.array(1024.0)"
            raise TypeError(f"scale_sense: expected {expected}, not {shown(sens)}")
        if sens.shape not in ((), (1,)):
            raise InputError(f"has shape {sens.shape}; give one number", key="scale_sense")
        self.scale_sense.set_data(np.asarray(sens).reshape(()))

    def construct(self, *inputs: Any) -> tuple[Array | None, bool, Array]:
        scale = float(self.scale_sense)
        if not scale > 0:
            raise InputError(f"{scale} is not above 0; use one such as 1024", key="scale_sense")
        with np.errstate(over="ignore", invalid="ignore"):  # overflow is expected, and handled
            execution = self._step(inputs, StepRule(scale, 1 / scale, skips_overflow=True))
        if manager := self.loss_scaling_manager:
            self.scale_sense.set_data(manager.next_scale(scale, execution.overflow))
        return execution.loss, execution.overflow, self.scale_sense.asnumpy()
