"""MindSpore's optimizers.

Each is a pure elementwise rule, so a device can apply it to whatever shard of a weight it owns.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping, Sequence

import numpy as np

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.optim.parameter_groups import (
    LearningRate,
    ParameterGroup,
    Parameters,
    Rate,
    groups_by_name,
    rate_after,
    read_members,
    read_rate,
)
from pipesim.nn.tensor import Tensor
from pipesim.runtime.precision import Array, wide_dtype

State = dict[str, Array]


class Optimizer(ABC):
    """`params` lists parameters, or groups such as `{"params": [...], "weight_decay": 0.1}`.

    A learning rate is a number, one number per step, or a function of `global_step`.
    """

    state_names: tuple[str, ...] = ()

    def __init__(
        self,
        learning_rate: LearningRate,
        params: Parameters,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        self._rate = read_rate(learning_rate)
        members = read_members(params, checks.number(weight_decay, "weight_decay"))
        self.parameters = tuple(parameter for parameter, _ in members)
        self.loss_scale = checks.number(loss_scale, "loss_scale", positive=True)
        self.global_step = 0
        self.state: MutableMapping[str, State] = {}  # whole arrays, by the parameter's name
        self._groups = groups_by_name(members)

    @property
    def learning_rate(self) -> Rate:
        """That of the groups without their own. It can be assigned, and a fixed one `set_data`."""
        return self._rate

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        self._rate = read_rate(rate)

    def get_lr(self) -> Tensor | tuple[Tensor, ...]:
        """The rate of the next step; one for each parameter if some group has its own."""
        groups = list(self._groups.values())
        rates = tuple(Tensor(self._rate_of(g, self.global_step), np.float64) for g in groups)
        return rates[0] if all(group.rate is None for group in groups) else rates

    def _rate_of(self, group: ParameterGroup, steps: int) -> float:
        return rate_after(self._rate if group.rate is None else group.rate, steps)

    def follow_names(self) -> None:
        """An outer cell renames the parameters that it takes in, also after they came here."""
        renamed = {old: p.name for old, p in zip(self._groups, self.parameters, strict=True)}
        if any(old != new for old, new in renamed.items()):
            self._groups = groups_by_name(
                list(zip(self.parameters, self._groups.values(), strict=True))
            )
            self.state = {renamed.get(name, name): state for name, state in self.state.items()}

    def __call__(self, gradients: Sequence[Array]) -> None:
        """Update the whole parameters, given their gradients in the order of `parameters`."""
        if isinstance(gradients, Mapping):
            raise TypeError("gradients: expected a tuple of arrays; pass the mapping's values()")
        if len(gradients) != len(self.parameters):
            problem = f"got {len(gradients)} for {len(self.parameters)} parameters; pass one each"
            raise InputError(problem, key="gradients")
        self.follow_names()
        updates = []
        for parameter, gradient in zip(self.parameters, map(np.asarray, gradients), strict=True):
            name, weight = parameter.name, parameter.asnumpy()
            if gradient.shape != weight.shape:
                problem = f"the gradient has shape {gradient.shape}; it must be {weight.shape}"
                raise InputError(problem, key=name)
            state = self.state.get(name) or self.initial_state(weight)
            updates.append(self.update(name, weight, gradient, state, self.global_step + 1))
        for parameter, (weight, state) in zip(self.parameters, updates, strict=True):
            parameter.set_data(weight)
            self.state[parameter.name] = state
        self.global_step += 1

    def initial_state(self, weight: Array) -> State:
        return {name: np.zeros(weight.shape, wide_dtype(weight.dtype)) for name in self.state_names}

    def update(
        self, name: str, weight: Array, gradient: Array, state: State, step: int
    ) -> tuple[Array, State]:
        """New values for any part of the named parameter and its state. `step` counts from 1."""
        group, dtype = self._groups[name], wide_dtype(weight.dtype)
        master = weight.astype(dtype, copy=False)
        gradient = gradient.astype(dtype, copy=False)
        if self.loss_scale != 1:
            gradient = gradient / self.loss_scale
        direction, state = self._decayed(master, gradient, state, step, group.weight_decay)
        rate = self._rate_of(group, step - 1)
        return (master - rate * direction).astype(weight.dtype, copy=False), state

    def _decayed(
        self, weight: Array, gradient: Array, state: State, step: int, decay: float
    ) -> tuple[Array, State]:
        return self._direction(gradient + decay * weight if decay else gradient, state, step)

    @abstractmethod
    def _direction(self, gradient: Array, state: State, step: int) -> tuple[Array, State]:
        """What the learning rate multiplies, and the next state."""


class SGD(Optimizer):
    def __init__(
        self,
        params: Parameters,
        learning_rate: LearningRate = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.momentum = checks.number(momentum, "momentum")
        self.dampening = checks.number(dampening, "dampening")
        self.nesterov = checks.flag(nesterov, "nesterov")
        if nesterov and (not momentum or dampening):
            raise InputError("needs momentum above 0, such as 0.9, and dampening 0", key="nesterov")
        self.state_names = ("accum",) if momentum else ()

    def _direction(self, gradient: Array, state: State, step: int) -> tuple[Array, State]:
        if not self.momentum:
            return gradient, {}
        share = 1 if step == 1 else 1 - self.dampening
        velocity = self.momentum * state["accum"] + share * gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return direction, {"accum": velocity}


class Momentum(Optimizer):
    state_names = ("moments",)

    def __init__(
        self,
        params: Parameters,
        learning_rate: LearningRate,
        momentum: float,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        if isinstance(momentum, int):
            raise TypeError(f"momentum: expected a float such as 0.9, not {momentum}")
        self.momentum = checks.number(momentum, "momentum")
        self.use_nesterov = checks.flag(use_nesterov, "use_nesterov")

    def _direction(self, gradient: Array, state: State, step: int) -> tuple[Array, State]:
        velocity = self.momentum * state["moments"] + gradient
        direction = gradient + self.momentum * velocity if self.use_nesterov else velocity
        return direction, {"moments": velocity}


class _Adaptive(Optimizer):
    state_names = ("moment1", "moment2")

    def _set_constants(self, beta1: float, beta2: float, eps: float) -> None:
        self.beta1 = checks.number(beta1, "beta1", positive=True, below=1)
        self.beta2 = checks.number(beta2, "beta2", positive=True, below=1)
        self.eps = checks.number(eps, "eps", positive=True)

    def _direction(self, gradient: Array, state: State, step: int) -> tuple[Array, State]:
        mean = self.beta1 * state["moment1"] + (1 - self.beta1) * gradient
        square = self.beta2 * state["moment2"] + (1 - self.beta2) * gradient * gradient
        return mean / (np.sqrt(square) + self.eps), {"moment1": mean, "moment2": square}


class Adam(_Adaptive):
    """Adds `eps` before the bias correction, unlike PyTorch."""

    def __init__(
        self,
        params: Parameters,
        learning_rate: LearningRate = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,  # nothing here runs at the same time
        use_nesterov: bool = False,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
        use_amsgrad: bool = False,
    ) -> None:
        checks.flag(use_locking, "use_locking")
        checks.only(False, use_nesterov=use_nesterov, use_amsgrad=use_amsgrad)
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self._set_constants(beta1, beta2, eps)

    def _direction(self, gradient: Array, state: State, step: int) -> tuple[Array, State]:
        direction, state = super()._direction(gradient, state, step)
        return direction * (math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)), state


class AdamWeightDecay(_Adaptive):
    """Decay stays out of the moments, and there is no bias correction."""

    def __init__(
        self,
        params: Parameters,
        learning_rate: LearningRate = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        self._set_constants(beta1, beta2, eps)

    def _decayed(
        self, weight: Array, gradient: Array, state: State, step: int, decay: float
    ) -> tuple[Array, State]:
        direction, state = self._direction(gradient, state, step)
        return direction + decay * weight if decay else direction, state
