"""The step cells: forward, backward, reduction and update, on all devices.

They differ in one thing, which is what the summed gradient is multiplied by.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from pipesim.errors import InputError, shown
from pipesim.nn.cell import Cell
from pipesim.nn.functional.control import HyperMap, all_finite
from pipesim.nn.optim.optimizers import Optimizer
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parameter import Parameter
from pipesim.nn.tensor import Tensor, as_tensor
from pipesim.nn.training.clipping import clip_factor
from pipesim.nn.training.gradient_cell import GradientCell, StepKeywords
from pipesim.nn.training.loss_scale import LossScaleUpdateCell
from pipesim.nn.training.own_loop import GradOperation
from pipesim.runtime.devices import Device, Piece, assemble
from pipesim.runtime.execution import Execution
from pipesim.runtime.plan import StepRule
from pipesim.runtime.precision import Array
from pipesim.runtime.weights import Weight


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
        self.grad, self.hyper_map = GradOperation(get_by_list=True, sens_param=True), HyperMap()

    def construct(self, *inputs: Any) -> Any:
        self._record(inputs)
        execution = self._step(inputs, self._rule())
        loss = as_tensor(execution.loss)
        if not self.return_grad:
            return loss
        return loss, {name: as_tensor(gradient) for name, gradient in execution.gradients.items()}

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

    def start_overflow_check(self, pre_cond: Any, compute_input: Any) -> tuple[None, Any]:
        """For a subclass with its own `construct`, as are the next two."""
        return None, compute_input

    def get_overflow_status(self, status: object, compute_output: Any) -> Tensor:
        return Tensor(not all_finite(compute_output))

    def process_loss_scale(self, overflow: Any) -> Any:
        manager = self.loss_scaling_manager
        return manager(self.scale_sense, overflow) if manager else overflow

    def construct(self, *inputs: Any) -> tuple[Tensor, bool, Tensor]:
        scale = float(self.scale_sense)
        if not scale > 0:
            raise InputError(f"{scale} is not above 0; use one such as 1024", key="scale_sense")
        with np.errstate(over="ignore", invalid="ignore"):  # overflow is expected, and handled
            self._record(inputs)
            execution = self._step(inputs, StepRule(scale, 1 / scale, skips_overflow=True))
        if manager := self.loss_scaling_manager:
            self.scale_sense.set_data(manager.next_scale(scale, execution.overflow))
        return as_tensor(execution.loss), execution.overflow, Tensor(self.scale_sense)
