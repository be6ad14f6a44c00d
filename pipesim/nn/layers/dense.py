"""Dense layers and norms, each with its gradients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipesim.nn import checks
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.layers.activations import Activation, activation_of
from pipesim.nn.layers.containers import SequentialCell
from pipesim.nn.layers.losses import CrossEntropyLoss
from pipesim.nn.parameter import Init, Parameter, uniform
from pipesim.runtime.blocks import Block, Chain
from pipesim.runtime.precision import Array, like, matmul, wide
from pipesim.runtime.tensor_parallel import Enter, Leave


def rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def shared_or_new(
    init: Init | Parameter, shape: tuple[int, ...], dtype: DTypeLike | None
) -> Parameter:
    """A `Parameter` is taken as it is, which ties two layers."""
    if not isinstance(init, Parameter):
        return Parameter(init, shape=shape, dtype=dtype)
    if init.shape != shape:
        raise ValueError(f"{init.name} has shape {init.shape}, but the layer needs {shape}")
    return init


class Dense(Cell):
    """activation(x @ weight.T + bias), over the last axis."""

    feature_axis = -1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Init | Parameter | None = None,
        bias_init: Init | Parameter | None = None,
        has_bias: bool = True,
        activation: str | Activation | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = checks.whole(in_channels, "in_channels")
        self.out_channels = checks.whole(out_channels, "out_channels")
        self.activation = None if activation is None else activation_of(activation)
        default = uniform(1 / math.sqrt(in_channels))
        shape = (out_channels, in_channels)
        self.weight = shared_or_new(default if weight_init is None else weight_init, shape, dtype)
        self.bias: Parameter | None = None
        if checks.flag(has_bias, "has_bias"):
            bias_init = default if bias_init is None else bias_init
            is_array = isinstance(bias_init, np.ndarray)
            self.bias = shared_or_new(
                bias_init, shape[:1], dtype if is_array else self.weight.dtype
            )

    def build_with(self, following: Cell, builder: Builder) -> Block | None:
        if isinstance(following, CrossEntropyLoss) and following.class_axis is None:
            return Chain(builder.block(self), builder.block(following.along(-1)))
        return None

    def split_columns(self) -> Dense:
        """Under tensor parallelism, each device makes a part of the outputs."""
        self._split_weight(0)
        if self.bias:
            self.bias.split_axis = 0
        return self

    def split_rows(self) -> Dense:
        """Each device takes a part of the inputs, and makes one term of the outputs' sum."""
        if self.activation:
            raise ValueError("an activation needs the whole sum; put it after the TensorParallel")
        self._split_weight(1)
        return self

    def _split_weight(self, axis: int) -> None:
        if self.weight.split_axis not in (None, axis):
            raise ValueError(f"{self.weight.name} cannot be split by both column and row; untie it")
        self.weight.split_axis = axis

    @property
    def _adds_bias(self) -> bool:
        return not self.weight.region[1].start  # of a sum's terms, only the first

    def forward(self, x: Array, /, *_: Any) -> tuple[Array, Any]:
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"{self.weight.name} takes {self.in_channels} features, not {x.shape}")
        y = matmul(x, self.weight.data.T)
        if self.bias and self._adds_bias:
            y = y + self.bias.data
        return (self.activation.forward(y)[0], (x, y)) if self.activation else (y, x)

    def backward_input(self, x: Any, dy: Array, /) -> tuple[Array, Any]:
        if self.activation:
            x, dy = x[0], self.activation.backward_input(x[1], dy)[0]
        return matmul(dy, self.weight.data), (x, dy)

    def backward_weight(self, pending: Any, /) -> dict[str, Array]:
        x, dy = rows(pending[0]), rows(pending[1])
        gradients = {"weight": matmul(dy.T, x)}
        if self.bias:
            gradients["bias"] = like(wide(dy).sum(axis=0) * self._adds_bias, dy)
        return gradients


class Flatten(Cell):
    """Joins all axes but the first."""

    def forward(self, x: Array, /, *_: Any) -> tuple[Array, Any]:
        return x.reshape(len(x), -1), x.shape

    def backward_input(self, shape: Any, dy: Array, /) -> tuple[Array, None]:
        return dy.reshape(shape), None


class TensorParallel(SequentialCell):
    """A Dense split by column, elementwise cells, and a Dense split by row, on `tp` devices."""

    def __init__(self, *args: Any, tp: int) -> None:
        super().__init__(*args)
        self.tp = checks.whole(tp, "tp")
        first, *between, last = list(self) if len(self) > 1 else (None, None)
        if not isinstance(first, Dense) or not isinstance(last, Dense):
            raise TypeError("TensorParallel must start with one Dense and end with another")
        for cell in between:
            if not (cell and cell.elementwise):
                raise TypeError(f"{type(cell).__name__} is not elementwise, so it cannot be split")
        if tp > first.out_channels:
            width = first.out_channels
            raise ValueError(f"tp = {tp} is more than the {width} columns; use at most {width}")
        first.split_columns()
        last.split_rows()

    construct = Cell.construct

    def chain(self) -> None:
        return None

    def build(self, builder: Builder) -> Block:
        return split_region(builder, self, builder.split().chain(*self))


def split_region(builder: Builder, owner: Cell, *body: Block) -> Block:
    """The blocks, between the collectives that open and close a tensor-parallel region."""
    if len(builder.group) == 1:
        return Chain(*body)
    border = (builder.group, owner.sequence_parallel)
    return Chain(Enter(*border, Chain(*body), owner.regather_inputs), Leave(*border))


class RMSNorm(Cell):
    """x / sqrt(mean(x²) + epsilon) · gamma, over the last axis."""

    centred = False

    def __init__(
        self,
        normalized_shape: int | tuple[int] | list[int],
        *,
        gamma_init: Init = "ones",
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        shape = tuple(np.atleast_1d(normalized_shape).tolist())
        if len(shape) != 1:
            raise ValueError(f"only the last axis is normalized; give one size, not {shape}")
        self.epsilon = checks.number(epsilon, "epsilon")
        self.gamma = Parameter(gamma_init, shape=shape, dtype=dtype)
        self.beta: Parameter | None = None

    def _centre(self, x: Array) -> Array:
        return x - x.mean(axis=-1, keepdims=True) if self.centred else x

    def forward(self, x: Array, /, *_: Any) -> tuple[Array, Any]:
        if x.shape[-1:] != self.gamma.shape:
            raise ValueError(f"{self.gamma.name} has shape {self.gamma.shape}, the input {x.shape}")
        centred = self._centre(wide(x))
        scale = (_mean_product(centred, centred) + self.epsilon) ** -0.5
        unit = centred * scale
        y = unit * wide(self.gamma.data)
        if self.beta:
            y += wide(self.beta.data)
        return like(y, x), (like(unit, x), scale)

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Array, Any]:
        unit, scale = wide(saved[0]), saved[1]
        d_unit = wide(dy) * wide(self.gamma.data)
        dx = (self._centre(d_unit) - unit * _mean_product(d_unit, unit)) * scale
        return like(dx, dy), (saved[0], dy)

    def backward_weight(self, pending: Any, /) -> dict[str, Array]:
        unit, dy = wide(rows(pending[0])), wide(rows(pending[1]))
        gradients = {"gamma": np.einsum("ij,ij->j", unit, dy)}
        return gradients | {"beta": dy.sum(axis=0)} if self.beta else gradients


class LayerNorm(RMSNorm):
    """Also subtracts the mean, and adds beta."""

    centred = True

    def __init__(
        self,
        normalized_shape: int | tuple[int] | list[int],
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Init = "ones",
        beta_init: Init = "zeros",
        epsilon: float = 1e-7,
        dtype: DTypeLike | None = None,
    ) -> None:
        checks.only(-1, begin_norm_axis=begin_norm_axis, begin_params_axis=begin_params_axis)
        super().__init__(normalized_shape, gamma_init=gamma_init, epsilon=epsilon, dtype=dtype)
        self.beta = Parameter(beta_init, shape=self.gamma.shape, dtype=dtype or self.gamma.dtype)


def _mean_product(left: Array, right: Array) -> Array:
    means: Array = np.vecdot(left, right)[..., None] / left.shape[-1]
    return means
