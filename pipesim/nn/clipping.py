"""Clipping by the norm of all gradients together.

Squared norms add up over stages and shards, so devices need only exchange one number each.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipesim.errors import InputError
from pipesim.nn import checks


def squared_norm(arrays: Iterable[NDArray[Any]]) -> float:
    """Summed in float64, since the squares of half-precision gradients overflow."""
    flat = (array.astype(np.float64, copy=False).ravel() for array in arrays)
    return float(sum(values @ values for values in flat))


def clip_factor(norm: float, clip_norm: float) -> float:
    """As in MindSpore there is no epsilon, and a norm of NaN turns clipping off."""
    return clip_norm / norm if norm > clip_norm else 1.0


def clip_by_global_norm(
    x: Iterable[ArrayLike], clip_norm: float = 1.0, use_norm: None = None
) -> tuple[NDArray[Any], ...]:
    """The arrays, scaled alike so that their joint L2 norm is at most `clip_norm`."""
    limit = checks.number(clip_norm, "clip_norm", positive=True)
    if use_norm is not None:
        raise InputError("is not supported, as in MindSpore; leave it None", key="use_norm")
    arrays = [np.atleast_1d(array) for array in x]
    factor = clip_factor(squared_norm(arrays) ** 0.5, limit)
    with np.errstate(invalid="ignore"):  # an infinite entry times 0
        return tuple(_scaled(array, factor) for array in arrays)


def _scaled(array: NDArray[Any], factor: float) -> NDArray[Any]:
    # A small factor would itself underflow in half precision.
    scaled: NDArray[Any] = array * np.float64(factor)
    return scaled if array.dtype.kind in "iub" else scaled.astype(array.dtype)
