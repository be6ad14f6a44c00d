"""Convolution, pooling and the norms over channels. Inputs are (rows, channels, ...)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pipesim.nn import checks
from pipesim.nn.cell import Cell
from pipesim.nn.functional import arithmetic, neural, shapes
from pipesim.nn.layers.dense import shared_or_new
from pipesim.nn.parameter import Parameter, uniform


class Conv2d(Cell):
    axes = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = None,
        bias_init: Any = None,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if (
            checks.whole(in_channels, "in_channels") % group
            or checks.whole(out_channels, "out_channels") % group
        ):
            raise ValueError(f"group {group} must divide {in_channels} and {out_channels} channels")
        shape = (
            out_channels,
            in_channels // group,
            *np.broadcast_to(kernel_size, self.axes).tolist(),
        )
        usual = uniform(1 / math.sqrt(math.prod(shape[1:])))
        self.options = stride, pad_mode, padding, dilation, group
        self.weight = shared_or_new(usual if weight_init is None else weight_init, shape, dtype)
        bias_init = usual if bias_init is None else bias_init
        self.bias = shared_or_new(bias_init, shape[:1], self.weight.dtype) if has_bias else None

    def construct(self, x: Any) -> Any:
        if x.ndim != self.axes + 2:
            raise ValueError(f"{self.weight.name} takes {self.axes + 2} axes, not {x.shape}")
        y = neural.conv2d(x, self.weight, self.bias, *self.options)
        y.feature_axis = 1
        return y


class Conv1d(Conv2d):
    axes = 1


class Conv3d(Conv2d):
    axes = 3


class MaxPool2d(Cell):
    def __init__(
        self,
        kernel_size: Any = 1,
        stride: Any = 1,
        pad_mode: str = "valid",
        padding: Any = 0,
        dilation: Any = 1,
    ) -> None:
        super().__init__()
        self.options = kernel_size, stride, pad_mode, padding, dilation

    def construct(self, x: Any) -> Any:
        return neural.max_pool(x, *self.options)


class AvgPool2d(Cell):
    def __init__(
        self,
        kernel_size: Any = 1,
        stride: Any = 1,
        pad_mode: str = "valid",
        padding: Any = 0,
        *,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__()
        self.options = kernel_size, stride, pad_mode, padding, count_include_pad

    def construct(self, x: Any) -> Any:
        return neural.avg_pool(x, *self.options)


class GroupNorm(Cell):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if num_channels % checks.whole(num_groups, "num_groups"):
            raise ValueError(f"{num_groups} groups do not divide {num_channels} channels")
        self.num_groups, self.eps = num_groups, eps
        self.gamma = Parameter(gamma_init, requires_grad=affine, shape=(num_channels,), dtype=dtype)
        self.beta = Parameter(beta_init, requires_grad=affine, shape=(num_channels,), dtype=dtype)

    def construct(self, x: Any) -> Any:
        return neural.group_norm(x, self.num_groups, self.gamma, self.beta, self.eps)


class BatchNorm2d(GroupNorm):
    """In training its statistics are one micro-batch's, so its gradients depend on the cut."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(1, num_features, eps, affine, gamma_init, beta_init, dtype)
        self.momentum = momentum
        self.moving_mean = Parameter(0, None, False, shape=(num_features,), dtype=dtype)
        self.moving_variance = Parameter(1, None, False, shape=(num_features,), dtype=dtype)

    def construct(self, x: Any) -> Any:
        by_channel = shapes.movedim(x, 1, -1)
        mean, variance, others = self.moving_mean, self.moving_variance, tuple(range(x.ndim - 1))
        if self.training:
            mean, variance = arithmetic.mean(by_channel, others), arithmetic.var(by_channel, others)
            unbiased = arithmetic.var(by_channel, others, ddof=1)
            for kept, new in ((self.moving_mean, mean), (self.moving_variance, unbiased)):
                kept.set_data(self.momentum * kept.array + (1 - self.momentum) * new.asnumpy())
        unit = arithmetic.sub(by_channel, mean) * arithmetic.rsqrt(
            arithmetic.add(variance, self.eps)
        )
        return shapes.movedim(arithmetic.add(arithmetic.mul(unit, self.gamma), self.beta), -1, 1)


MaxPool1d, AvgPool1d, BatchNorm1d = MaxPool2d, AvgPool2d, BatchNorm2d
