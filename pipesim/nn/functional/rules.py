"""Every operation that has a derivative of its own. All others are written with these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipesim.nn.tape.recording import CAST
from pipesim.nn.tape.rule import Rule
from pipesim.runtime.precision import Array

Shapes = Sequence[tuple[int, ...]]


def _special(name: str, a: Array) -> Any:
    from scipy import special

    return getattr(special, name)(a)


def _restored(g: Array, shape: tuple[int, ...], axis: Any) -> Array:
    """A reduction's output, with the reduced axes back at length 1."""
    axes = range(len(shape)) if axis is None else [n % len(shape) for n in np.atleast_1d(axis)]
    return g.reshape([1 if n in axes else size for n, size in enumerate(shape)])


def _to_extremes(g: Array, a: Array, y: Array, axis: Any) -> Any:
    is_extreme = a == _restored(y, a.shape, axis)
    return _restored(g, a.shape, axis) * is_extreme / is_extreme.sum(axis, keepdims=True)


def _of_product(g: Array, a: Array, axis: Any) -> Any:
    is_zero = a == 0
    others = np.where(is_zero, 1, a).prod(axis, keepdims=True) / np.where(is_zero, 1, a)
    return _restored(g, a.shape, axis) * others * (is_zero.sum(axis, keepdims=True) == is_zero)


def _as_matrices(g: Array, shapes: Shapes) -> Array:
    g = g[..., None] if len(shapes[1]) == 1 else g
    return g[..., None, :] if len(shapes[0]) == 1 else g


def _matmul_left(g: Array, b: Array, shapes: Shapes) -> Any:
    product = _as_matrices(g, shapes) @ (b[None] if b.ndim == 1 else b.mT)
    return product[..., 0, :] if len(shapes[0]) == 1 else product


def _matmul_right(g: Array, a: Array, shapes: Shapes) -> Any:
    g, a = _as_matrices(g, shapes), np.atleast_2d(a)
    if len(shapes[1]) <= 2:  # one product, in place of a stack that is then summed
        return (a.reshape(-1, a.shape[-1]).T @ g.reshape(-1, g.shape[-1])).reshape(shapes[1])
    return a.mT @ g


def _einsum_back(g: Array, other: Array, terms: Sequence[str], n: int, shapes: Shapes) -> Array:
    own, beside, output = terms[n], terms[1 - n], terms[2]
    kept = [letter for letter in own if letter in beside + output]
    found = np.einsum(f"{output},{beside}->{''.join(kept)}", g, other, optimize=True)
    found = found[tuple(slice(None) if letter in kept else None for letter in own)]
    return np.broadcast_to(found, np.broadcast_shapes(found.shape, shapes[n]))


def _placed(index: Any, arrays: Sequence[Array]) -> tuple[Any, ...]:
    """`index` has the string "array" where each of the arrays goes."""
    given = iter(arrays)
    return tuple(next(given) if isinstance(part, str) else part for part in index)


def _added_at(g: Array, shape: tuple[int, ...], index: tuple[Any, ...]) -> Array:
    total = np.zeros(shape, g.dtype)
    if any(isinstance(part, np.ndarray) for part in index):
        np.add.at(total, index, g)
    else:
        total[index] = g
    return total


def _set_at(a: Any, b: Any, *indices: Array, index: Any) -> Array:
    changed = np.array(a)
    changed[_placed(index, indices)] = b
    return changed


def _last_writes(g: Array, index: tuple[Any, ...]) -> Any:
    """Of several values for one place, only the last gets its gradient."""
    numbers = np.arange(g[index].size).reshape(g[index].shape)
    return g[index] * (_set_at(np.zeros(g.shape, int), numbers, index=index)[index] == numbers)


def _piece(g: Array, n: int, shapes: Shapes, axis: int) -> Array:
    return np.split(g, np.cumsum([shape[axis] for shape in shapes])[:-1], axis)[n]


def _softmax(a: Array, axis: int) -> Any:
    powers = np.exp(a - a.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _log_softmax(a: Array, axis: int) -> Any:
    shifted = a - a.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _of_solution(g: Array, a: Array) -> Any:
    return np.linalg.solve(a.mT, g)


_FLAT = "floor ceil trunc sign isfinite isnan isinf logical_not".split()  # noqa: SIM905
_COMPARING = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
_COMPARING += ["logical_and", "logical_or", "logical_xor", "floor_divide"]
RULES: dict[str, Rule] = {
    "add": Rule(np.add, lambda g: g, lambda g: g),
    "sub": Rule(np.subtract, lambda g: g, lambda g: -g),
    "mul": Rule(np.multiply, lambda g, b: g * b, lambda g, a: g * a),
    "div": Rule(np.divide, lambda g, b: g / b, lambda g, b, y: -g * y / b),
    "pow": Rule(
        np.power,
        lambda g, a, b: g * b * a ** np.where(b == 0, 1, b - 1),
        lambda g, a, y: g * y * np.log(np.where(a > 0, a, 1)),
    ),
    "remainder": Rule(np.remainder, lambda g: g, lambda g, a, b: -g * np.floor(a / b)),
    "maximum": Rule(
        np.maximum,
        lambda g, a, b: g * (1 + np.sign(a - b)) / 2,
        lambda g, a, b: g * (1 + np.sign(b - a)) / 2,
    ),
    "minimum": Rule(
        np.minimum,
        lambda g, a, b: g * (1 + np.sign(b - a)) / 2,
        lambda g, a, b: g * (1 + np.sign(a - b)) / 2,
    ),
    "atan2": Rule(
        np.arctan2,
        lambda g, a, b: g * b / (a * a + b * b),
        lambda g, a, b: -g * a / (a * a + b * b),
    ),
    "neg": Rule(np.negative, lambda g: -g),
    "abs": Rule(np.abs, lambda g, a: g * np.sign(a)),
    "square": Rule(np.square, lambda g, a: 2 * g * a),
    "sqrt": Rule(np.sqrt, lambda g, y: g / (2 * y)),
    "rsqrt": Rule(lambda a: 1 / np.sqrt(a), lambda g, y: -0.5 * g * y**3),
    "reciprocal": Rule(lambda a: 1 / a, lambda g, y: -g * y * y),
    "exp": Rule(np.exp, lambda g, y: g * y),
    "expm1": Rule(np.expm1, lambda g, y: g * (y + 1)),
    "log": Rule(np.log, lambda g, a: g / a),
    "log1p": Rule(np.log1p, lambda g, a: g / (1 + a)),
    "sin": Rule(np.sin, lambda g, a: g * np.cos(a)),
    "cos": Rule(np.cos, lambda g, a: -g * np.sin(a)),
    "tan": Rule(np.tan, lambda g, y: g * (1 + y * y)),
    "asin": Rule(np.arcsin, lambda g, a: g / np.sqrt(1 - a * a)),
    "acos": Rule(np.arccos, lambda g, a: -g / np.sqrt(1 - a * a)),
    "atan": Rule(np.arctan, lambda g, a: g / (1 + a * a)),
    "sinh": Rule(np.sinh, lambda g, a: g * np.cosh(a)),
    "cosh": Rule(np.cosh, lambda g, a: g * np.sinh(a)),
    "tanh": Rule(np.tanh, lambda g, y: g * (1 - y * y)),
    "erf": Rule(
        lambda a: _special("erf", a), lambda g, a: g * np.exp(-a * a) * 2 / math.sqrt(math.pi)
    ),
    "sigmoid": Rule(lambda a: np.exp(-np.logaddexp(0, -a)), lambda g, y: g * y * (1 - y)),
    "softplus": Rule(lambda a: np.logaddexp(0, a), lambda g, y: -g * np.expm1(-y)),
    "relu": Rule(lambda a: np.maximum(a, 0), lambda g, y: g * (y > 0)),
    "where": Rule(
        lambda a, b, is_a: np.where(is_a, a, b),
        lambda g, indices: np.where(indices[0], g, 0),
        lambda g, indices: np.where(indices[0], 0, g),
    ),
    "softmax": Rule(_softmax, lambda g, y, axis: y * (g - (g * y).sum(axis, keepdims=True))),
    "log_softmax": Rule(
        _log_softmax, lambda g, y, axis: g - np.exp(y) * g.sum(axis, keepdims=True)
    ),
    "sum": Rule(
        np.sum, lambda g, shapes, axis: np.broadcast_to(_restored(g, shapes[0], axis), shapes[0])
    ),
    "amax": Rule(np.max, _to_extremes),
    "amin": Rule(np.min, _to_extremes),
    "prod": Rule(np.prod, _of_product),
    "cumsum": Rule(np.cumsum, lambda g, axis: np.flip(np.flip(g, axis).cumsum(axis), axis)),
    "matmul": Rule(np.matmul, _matmul_left, _matmul_right),
    "einsum": Rule(
        lambda a, b, terms: np.einsum("{},{}->{}".format(*terms), a, b, optimize=True),
        lambda g, b, terms, shapes: _einsum_back(g, b, terms, 0, shapes),
        lambda g, a, terms, shapes: _einsum_back(g, a, terms, 1, shapes),
    ),
    "solve": Rule(np.linalg.solve, lambda g, a, y: -_of_solution(g, a) @ y.mT, _of_solution),
    "cast": CAST,
    "reshape": Rule(
        lambda a, shape: np.reshape(a, shape), lambda g, shapes: g.reshape(shapes[0]), exact=True
    ),
    "transpose": Rule(np.transpose, lambda g, axes: g.transpose(np.argsort(axes)), exact=True),
    "broadcast_to": Rule(np.broadcast_to, lambda g: g, exact=True),
    "concat": Rule(lambda *arrays, axis: np.concatenate(arrays, axis), _piece, variadic=True),
    "index": Rule(
        lambda a, *indices, index: np.asarray(a)[_placed(index, indices)],
        lambda g, shapes, index, indices: _added_at(g, shapes[0], _placed(index, indices)),
        exact=True,
    ),
    "index_set": Rule(
        _set_at,
        lambda g, index, indices: _set_at(g, 0, *indices, index=index),
        lambda g, index, indices: _last_writes(g, _placed(index, indices)),
        exact=True,
    ),
    "index_add": Rule(
        lambda a, b, *indices, index: a + _added_at(b, a.shape, _placed(index, indices)),
        lambda g: g,
        lambda g, index, indices: g[_placed(index, indices)],
    ),
    "stop_gradient": Rule(lambda a: a, None, exact=True),
    "round": Rule(np.round, None),
    "argmax": Rule(np.argmax, None, exact=True),
    "argsort": Rule(lambda a, axis: np.argsort(a, axis, kind="stable"), None, exact=True),
    **{name: Rule(getattr(np, name), None) for name in _FLAT},
    **{name: Rule(getattr(np, name), None, None) for name in _COMPARING},
}
