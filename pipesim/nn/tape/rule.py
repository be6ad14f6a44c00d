"""One differentiable operation: a numpy function, and its derivative by each operand.

A derivative's parameter names say what it reads, and so what the forward pass has to save:

    g        the output's gradient          a, b     the first two operands
    y        the output                     indices  the operands that have no derivative
    shapes   those of all operands          n        which operand is asked for

Any other name is one of the operation's options.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pipesim.runtime.precision import Array, Dtype, is_float, wide_dtype

Derivative = Callable[..., Any] | None  # None: no gradient passes
FLOAT32 = np.dtype(np.float32)
_RULES: list[Rule] = []  # all are made on import


class Rule:
    """The operands that have a derivative are brought to one type, of at least float32.

    The output is rounded once. An `exact` rule only moves values, and takes them as they are. In a
    `variadic` one, the only derivative serves all operands.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        *derivatives: Derivative,
        exact: bool = False,
        variadic: bool = False,
    ) -> None:
        self.forward, self.derivatives = forward, derivatives
        self.exact, self.variadic = exact, variadic
        self._names = [
            d.__code__.co_varnames[: d.__code__.co_argcount] if d else () for d in derivatives
        ]
        _RULES.append(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """By its number, since a lambda cannot be pickled."""
        return _numbered, (_RULES.index(self),)

    def _count(self, operands: int) -> int:
        return operands if self.variadic else len(self.derivatives)

    def differentiates(self, n: int) -> bool:
        return self.variadic or (n < len(self.derivatives) and self.derivatives[n] is not None)

    def reads(self, n: int, operands: int) -> set[int]:
        """The operands that derivative `n` reads. The output counts as one more."""
        places = {"a": [0], "b": [1], "y": [operands]}
        places["indices"] = list(range(self._count(operands), operands))
        return {
            place
            for name in self._names[0 if self.variadic else n]
            for place in places.get(name, ())
        }

    def evaluate(self, operands: Sequence[Any], options: Mapping[str, Any]) -> Array:
        if self.exact:
            return np.asarray(self.forward(*operands, **options))
        count = self._count(len(operands))
        dtype = common_dtype(operands[:count])
        working = wide_dtype(dtype) if is_float(dtype) else dtype
        numbers = [np.asarray(operand, working) for operand in operands[:count]]
        y = np.asarray(self.forward(*numbers, *operands[count:], **options))
        if y.dtype == dtype or y.dtype.kind == "b" or (y.dtype.kind, dtype.kind) == ("i", "b"):
            return y
        return y.astype(FLOAT32 if y.dtype.kind == "f" and not is_float(dtype) else dtype)

    def gradient(
        self,
        n: int,
        g: Array,
        known: Sequence[Any],
        shapes: Sequence[tuple[int, ...]],
        options: Mapping[str, Any],
    ) -> Array:
        """`known` has the operands and then the output, as far as `reads` asks for them."""
        which, working = 0 if self.variadic else n, wide_dtype(g.dtype)
        given = {"g": g, "a": known[0], "b": known[1], "y": known[-1]}
        facts: dict[str, Any] = {
            "indices": known[self._count(len(shapes)) : -1],
            "shapes": shapes,
            "n": n,
        }
        arguments = [
            np.asarray(given[name], working) if name in given else (facts | dict(options))[name]
            for name in self._names[which]
        ]
        derivative: Any = self.derivatives[which]
        return _unbroadcast(np.asarray(derivative(*arguments)), shapes[n])


def _numbered(number: int) -> Rule:
    return _RULES[number]


def common_dtype(operands: Sequence[Any]) -> Dtype:
    """As in MindSpore, floats outrank integers of any width, and Python's numbers adapt."""
    dtypes = {operand.dtype for operand in operands if hasattr(operand, "dtype")}
    if floats := [dtype for dtype in dtypes if is_float(dtype)]:
        return floats[0] if len(floats) == 1 else max(map(wide_dtype, floats))
    if any(type(operand) is float for operand in operands):
        return FLOAT32
    return np.result_type(
        *dtypes, *(operand for operand in operands if type(operand) in (int, bool))
    )


def _unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    axes = (*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1))
    return np.asarray(gradient.sum(axes)).reshape(shape)
