"""Elementwise mathematics, comparisons, reductions and products."""

from __future__ import annotations

import builtins
import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipesim.nn.functional import shapes
from pipesim.nn.functional.rules import RULES
from pipesim.nn.tape.recording import apply
from pipesim.runtime.precision import is_float


def _of(name: str) -> Callable[..., Any]:
    return lambda input, *others: apply(RULES[name], input, *others)


add, sub, mul, pow, remainder = map(_of, ("add", "sub", "mul", "pow", "remainder"))
maximum, minimum, atan2, neg, abs = map(_of, ("maximum", "minimum", "atan2", "neg", "abs"))
square, sqrt, rsqrt, reciprocal = map(_of, ("square", "sqrt", "rsqrt", "reciprocal"))
exp, expm1, log, log1p, erf = map(_of, ("exp", "expm1", "log", "log1p", "erf"))
sin, cos, tan, asin, acos, atan = map(_of, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, matmul, solve = map(_of, ("sinh", "cosh", "tanh", "matmul", "solve"))
floor, ceil, trunc, round, sign = map(_of, ("floor", "ceil", "trunc", "round", "sign"))
isfinite, isnan, isinf, floor_divide = map(_of, ("isfinite", "isnan", "isinf", "floor_divide"))
equal, not_equal, less, less_equal = map(_of, ("equal", "not_equal", "less", "less_equal"))
greater, greater_equal, logical_not = map(_of, ("greater", "greater_equal", "logical_not"))
logical_and, logical_or, logical_xor = map(_of, ("logical_and", "logical_or", "logical_xor"))
eq, ne, lt, le, gt, ge = equal, not_equal, less, less_equal, greater, greater_equal
subtract, multiply, negative, absolute, floor_div, floor_mod = (
    sub,
    mul,
    neg,
    abs,
    floor_divide,
    remainder,
)
bmm = mm = matmul


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    quotient = apply(RULES["div"], input, other)
    return quotient if rounding_mode is None else _of(rounding_mode)(quotient)


def log2(input: Any) -> Any:
    return div(log(input), math.log(2))


def log10(input: Any) -> Any:
    return div(log(input), math.log(10))


def erfc(input: Any) -> Any:
    return sub(1, erf(input))


def addn(x: Sequence[Any]) -> Any:
    return functools.reduce(add, x)


def lerp(input: Any, end: Any, weight: Any) -> Any:
    return add(input, mul(weight, sub(end, input)))


def where(condition: Any, input: Any, other: Any) -> Any:
    return apply(RULES["where"], input, other, condition)


def masked_fill(input_x: Any, mask: Any, value: Any) -> Any:
    with np.errstate(over="ignore"):  # as -1e9 does in float16
        return where(mask, shapes.cast(value, input_x.dtype), input_x)


def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else where(less(input, min), min, input)
    return input if max is None else where(greater(input, max), max, input)


def clip_by_value(x: Any, clip_value_min: Any = None, clip_value_max: Any = None) -> Any:
    if isinstance(x, tuple | list):
        return type(x)(clamp(one, clip_value_min, clip_value_max) for one in x)
    return clamp(x, clip_value_min, clip_value_max)


def tril(input: Any, diagonal: int = 0) -> Any:
    return masked_fill(input, ~np.tri(input.shape[-2], input.shape[-1], diagonal, bool), 0)


def triu(input: Any, diagonal: int = 0) -> Any:
    return masked_fill(input, np.tri(input.shape[-2], input.shape[-1], diagonal - 1, bool), 0)


def _reduction(name: str) -> Callable[..., Any]:
    """MindSpore spells the axis and whether to keep it in several ways."""

    def reduce(input: Any, axis: Any = None, keepdims: bool = False, **other: Any) -> Any:
        axis, dtype = other.pop("dim", axis), other.pop("dtype", None)
        keepdims = other.pop("keep_dims", other.pop("keepdim", keepdims))
        if other:
            raise TypeError(f"{name} has no argument {next(iter(other))}")
        axis = tuple(axis) or None if isinstance(axis, tuple | list) else axis
        input = input if dtype is None else shapes.cast(input, dtype)
        if name != "mean":
            return apply(RULES[name], input, axis=axis, keepdims=keepdims)
        is_half = is_float(input.dtype) and input.dtype.itemsize < 4  # whose sum may overflow
        total = sum(shapes.cast(input, np.float32) if is_half else input, axis, keepdims)
        found = div(total, input.size // builtins.max(total.size, 1))
        return shapes.cast(found, input.dtype) if is_half else found

    return reduce


sum, mean, amax, amin, prod = map(_reduction, ("sum", "mean", "amax", "amin", "prod"))
reduce_sum, reduce_mean, reduce_max, reduce_min = sum, mean, amax, amin


def any(input: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return amax(not_equal(input, 0), axis, keep_dims)


def all(input: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return amin(not_equal(input, 0), axis, keep_dims)


def argmax(input: Any, dim: int | None = None, keepdim: bool = False, **other: Any) -> Any:
    return apply(
        RULES["argmax"], input, axis=other.get("axis", dim), keepdims=other.get("keepdims", keepdim)
    )


def _in_reverse_order(x: Any) -> Any:
    """Its own inverse. Negating would wrap unsigned numbers round, and fail on flags."""
    if x.dtype.kind == "b":
        return logical_not(x)
    return sub(x.dtype.type(np.iinfo(x.dtype).max), x) if x.dtype.kind == "u" else neg(x)


def argmin(input: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    return argmax(_in_reverse_order(input), axis, keepdims)


def max(input: Any, axis: int | None = None, keepdims: bool = False) -> tuple[Any, Any]:
    """The values, and where they first stand."""
    if axis is None:
        return max(shapes.reshape(input, -1), 0)
    places = argmax(input, axis, True)
    found = shapes.gather_elements(input, axis, places), places
    return found if keepdims else (shapes.squeeze(found[0], axis), shapes.squeeze(places, axis))


def min(input: Any, axis: int | None = None, keepdims: bool = False) -> tuple[Any, Any]:
    turned, places = max(_in_reverse_order(input), axis, keepdims)
    return _in_reverse_order(turned), places


def argsort(input: Any, axis: int = -1, descending: bool = False) -> Any:
    return apply(RULES["argsort"], _in_reverse_order(input) if descending else input, axis=axis)


def sort(input_x: Any, axis: int = -1, descending: bool = False) -> tuple[Any, Any]:
    places = argsort(input_x, axis, descending)
    return shapes.gather_elements(input_x, axis, places), places


def topk(
    input: Any, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Any, Any]:
    axis = -1 if dim is None else dim
    places = shapes.narrow(argsort(input, axis, largest), axis, 0, k)
    return shapes.gather_elements(input, axis, places), places


def var(input: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
    squares = sum(square(sub(input, mean(input, axis, True))), axis, keepdims)
    return div(squares, input.size // squares.size - ddof)


def std(input: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
    return sqrt(var(input, axis, ddof, keepdims))


def norm(A: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    """Of vectors, or Frobenius'. At zero its gradient is taken as zero."""
    if ord not in (None, "fro") and np.size(range(A.ndim) if dim is None else dim) > 1:
        raise ValueError("of a matrix's norms only Frobenius' is supported; give one dim")
    if (power := 2 if ord in (None, "fro") else ord) == math.inf:
        return amax(abs(A), dim, keepdim)
    is_zero = equal(total := sum(pow(abs(A), power), dim, keepdim), 0)
    return where(is_zero, 0, pow(where(is_zero, 1, total), 1 / power))


def logsumexp(input: Any, axis: Any, keep_dims: bool = False) -> Any:
    peak = shapes.stop_gradient(amax(input, axis, True))
    total = log(sum(exp(sub(input, peak)), axis, keep_dims))
    return add(total, shapes.reshape(peak, total.shape))


def cumsum(x: Any, axis: int, dtype: Any = None) -> Any:
    return apply(RULES["cumsum"], x if dtype is None else shapes.cast(x, dtype), axis=axis)


def cumprod(input: Any, dim: int) -> Any:
    products = list(shapes.unstack(input, dim))
    for place in range(1, len(products)):
        products[place] = mul(products[place - 1], products[place])
    return shapes.stack(products, dim)


def einsum(equation: str, *operands: Any) -> Any:
    given, arrow, output = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    counts = [
        x.ndim - len(term) + 3 if "..." in term else 0
        for term, x in zip(given.split(","), operands, strict=True)
    ]
    batch = spare[: builtins.max(counts)]
    terms = [
        term.replace("...", batch[len(batch) - n :])
        for term, n in zip(given.split(","), counts, strict=True)
    ]
    if builtins.any(len(set(term)) < len(term) for term in terms):
        raise ValueError("einsum cannot repeat a letter in one operand; use ops.diagonal")
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    output = output.replace("...", batch) if arrow else batch + "".join(once)
    (own, *terms), (result, *others) = terms, operands
    for place, (term, other) in enumerate(zip(terms or [""], others or [1], strict=True), 1):
        later = "".join(terms[place:])
        kept = (
            "".join(dict.fromkeys(c for c in own + term if c in later + output))
            if later
            else output
        )
        result, own = apply(RULES["einsum"], result, other, terms=(own, term, kept)), kept
    return result


def outer(input: Any, vec2: Any) -> Any:
    return einsum("i,j->ij", input, vec2)


def dot(input: Any, other: Any) -> Any:
    return matmul(input, other) if other.ndim < 3 else einsum("...k,akb->...ab", input, other)


def addmm(input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    return add(mul(beta, input), mul(alpha, matmul(mat1, mat2)))


def inverse(input: Any) -> Any:
    return solve(input, np.eye(input.shape[-1], dtype=input.dtype))


select, clip, divide, true_divide, baddbmm = where, clamp, div, div, addmm
