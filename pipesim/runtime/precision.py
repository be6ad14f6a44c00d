"""Half precision as accelerators do it: stored in 16 bits, computed in float32, rounded once."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Dtype = np.dtype[Any]

bfloat16 = ml_dtypes.bfloat16
_BY_NAME: dict[str, DTypeLike] = {
    "bf16": bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
    "fp64": np.float64,
}


def is_float(dtype: Dtype) -> bool:
    return bool(dtype.kind == "f" or dtype == bfloat16)


def float_dtype(dtype: DTypeLike) -> Dtype:
    """A numpy type, or its name as numpy or a scenario spells it."""
    found = np.dtype(_BY_NAME.get(dtype.lower(), dtype) if isinstance(dtype, str) else dtype)
    if not is_float(found):
        raise TypeError(f"{found} is not a floating-point type; use {', '.join(_BY_NAME)}")
    return found


def wide_dtype(dtype: Dtype) -> Dtype:
    """The type in which arithmetic on `dtype` is done."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def wide(array: Array) -> Array:
    return array.astype(np.float32) if array.itemsize < 4 else array


def like(result: Array, source: Array) -> Array:
    """Round a result to the precision of its source, if that is a half."""
    is_half = source.itemsize == 2 and is_float(source.dtype)
    return result.astype(source.dtype) if is_half else result


def matmul(left: Array, right: Array) -> Array:
    """Over the last axis of `left`. numpy multiplies one matrix far faster than a stack of them."""
    if left.itemsize == 2 or right.itemsize == 2:
        product = matmul(wide(left), wide(right))
        return like(product, left) if left.dtype == right.dtype else product
    if left.ndim < 3 or len(left) == 1:
        return left @ right
    product = left.reshape(-1, left.shape[-1]) @ right
    return product.reshape(*left.shape[:-1], right.shape[1])


def squared_norm(array: Array) -> float:
    """Summed in float64, since the squares of half-precision gradients overflow."""
    return float(np.square(array, dtype=np.float64).sum())
