"""What users write their own step with, and what only orders MindSpore's graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

from pipesim.nn.parameter import Parameter
from pipesim.nn.tensor import Operand, Tensor, as_tensor, leaves

partial = functools.partial
_KINDS: dict[str, Any] = {
    "Tensor": (np.ndarray, np.generic, Operand),
    "Number": Number,
    "Bool": bool,
    "Int": int,
    "Float": float,
    "Tuple": tuple,
    "List": list,
    "String": str,
    "Function": Callable,
}


class MultitypeFuncGraph:
    """Calls the first registered function whose kinds of arguments fit."""

    def __init__(self, name: str, read_value: bool = False) -> None:
        self.name, self._functions = name, list[tuple[tuple[str, ...], Callable[..., Any]]]()

    def register(self, *kinds: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def add(function: Callable[..., Any]) -> Callable[..., Any]:
            self._functions.append((kinds, function))
            return function

        return add

    def __call__(self, *arguments: Any) -> Any:
        for kinds, function in self._functions:
            pairs = zip(arguments, kinds, strict=False)
            if len(kinds) == len(arguments) and all(
                isinstance(a, _KINDS.get(k, ())) for a, k in pairs
            ):
                return function(*arguments)
        given = ", ".join(type(argument).__name__ for argument in arguments)
        raise TypeError(f"{self.name} has no function for ({given}); register one")


class HyperMap:
    """Applies a function to the elements of equally nested tuples and lists."""

    def __init__(self, ops: Callable[..., Any] | None = None, reverse: bool = False) -> None:
        self.function = ops

    def __call__(self, *arguments: Any) -> Any:
        function, *nests = (self.function, *arguments) if self.function else arguments
        if not isinstance(nests[0], tuple | list):
            return function(*nests)
        return tuple(HyperMap(function)(*items) for items in zip(*nests, strict=True))


def depend(value: Any, expr: object) -> Any:
    return value


def identity(input_x: Any) -> Any:
    return input_x


def jit(fn: Any = None, **_: object) -> Any:
    """Nothing is compiled, so the function stays as it is."""
    return fn or identity


def assign(variable: Any, value: Any) -> Any:
    if isinstance(variable, Parameter):
        return variable.set_data(
            np.broadcast_to(
                as_tensor(value).asnumpy() if hasattr(value, "dtype") else value, variable.shape
            )
        )
    variable[...] = value
    return variable


def assign_add(variable: Any, value: Any) -> Any:
    return assign(variable, variable + value)


def assign_sub(variable: Any, value: Any) -> Any:
    return assign(variable, variable - value)


def dtype(input_x: Any) -> Any:
    return input_x.dtype


def shape(input_x: Any) -> tuple[int, ...]:
    return tuple(input_x.shape)


def size(input_x: Any) -> int:
    return int(input_x.size)


def scalar_cast(input_x: Any, input_y: Any) -> Any:
    return np.asarray(input_x).astype(input_y).item()


def scalar_to_tensor(input_x: Any, dtype: Any = np.float32) -> Tensor:
    return Tensor(input_x, dtype)


def all_finite(inputs: Any) -> Tensor:
    return Tensor(all(np.isfinite(np.asarray(one, np.float64)).all() for one in leaves(inputs)))


Map, scalar_to_array = HyperMap, scalar_to_tensor
