"""Elementwise functions, each beside its derivative."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pipesim.nn import checks
from pipesim.nn.cell import Cell
from pipesim.runtime.precision import Array, like, wide


class Activation(Cell):
    """A subclass gives `value` and `slope`, which get at least float32."""

    elementwise = True

    def value(self, x: Array) -> Any:
        raise NotImplementedError

    def slope(self, x: Array) -> Any:
        raise NotImplementedError

    def value_and_slope(self, x: Array) -> tuple[Any, Any]:
        return self.value(x), self.slope(x)

    def forward(self, x: Array, /, *_: Any) -> tuple[Array, Array]:
        return like(self.value(wide(x)), x), x

    def backward_input(self, x: Array, dy: Array, /) -> tuple[Array, None]:
        return like(wide(dy) * self.slope(wide(x)), dy), None


class ReLU(Activation):
    def value(self, x: Array) -> Any:
        return np.maximum(x, 0)

    def slope(self, x: Array) -> Any:
        return x > 0


class Tanh(Activation):
    def value(self, x: Array) -> Any:
        return np.tanh(x)

    def slope(self, x: Array) -> Any:
        return 1 - np.tanh(x) ** 2


def _sigmoid(x: Array) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)  # which cannot overflow, unlike exp(-x)


class Sigmoid(Activation):
    def value(self, x: Array) -> Any:
        return _sigmoid(x)

    def slope(self, x: Array) -> Any:
        y = _sigmoid(x)
        return y * (1 - y)


class SiLU(Activation):
    def value(self, x: Array) -> Any:
        return x * _sigmoid(x)

    def slope(self, x: Array) -> Any:
        return self.value_and_slope(x)[1]

    def value_and_slope(self, x: Array) -> tuple[Any, Any]:
        gate = _sigmoid(x)
        y = x * gate
        return y, gate + y * (1 - gate)


class GELU(Activation):
    """By default in the tanh approximation of Hendrycks and Gimpel (2016), as in MindSpore."""

    _SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715

    def __init__(self, approximate: bool = True) -> None:
        super().__init__()
        self.approximate = approximate

    def _cumulative(self, x: Array) -> Any:
        if self.approximate:
            return 0.5 + 0.5 * np.tanh(self._SCALE * x * (1 + self._CUBIC * x * x))
        from scipy.special import ndtr

        return ndtr(x)

    def value(self, x: Array) -> Any:
        return x * self._cumulative(x)

    def slope(self, x: Array) -> Any:
        share = self._cumulative(x)
        if self.approximate:
            density = 2 * share * (1 - share) * self._SCALE * (1 + 3 * self._CUBIC * x * x)
        else:
            density = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return share + x * density


_BY_NAME: dict[str, Callable[[], Activation]] = {
    "relu": ReLU,
    "tanh": Tanh,
    "sigmoid": Sigmoid,
    "silu": SiLU,
    "gelu": GELU,
    "gelu_exact": partial(GELU, approximate=False),
}


def activation_of(given: str | Activation) -> Activation:
    if isinstance(given, Activation):
        return given
    return _BY_NAME[checks.choice(given, "activation", _BY_NAME)]()


class Gated(Cell):
    """activation(gate) · up, of the pair (gate, up): SwiGLU, if the activation is SiLU."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Any, /, *_: Any) -> tuple[Array, Any]:
        gate, up = x
        return like(self.activation.value(wide(gate)) * wide(up), up), x

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Any, None]:
        value, slope = self.activation.value_and_slope(wide(saved[0]))
        d = wide(dy)
        d_gate, d_up = d * wide(saved[1]) * slope, d * value
        return (like(d_gate, dy), like(d_up, dy)), None
