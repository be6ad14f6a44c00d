"""Clipping by the norm of all gradients together.

Squared norms add up over stages and shards, so devices need only exchange one number each.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.tensor import as_tensor
from pipesim.runtime.precision import Array, squared_norm


def clip_factor(norm: float, clip_norm: float) -> float:
    """As in MindSpore there is no epsilon, and a norm of NaN turns clipping off."""
    return clip_norm / norm if norm > clip_norm else 1.0


def clip_by_global_norm(
    x: Iterable[ArrayLike], clip_norm: float = 1.0, use_norm: None = None
) -> tuple[Array, ...]:
    """The arrays, scaled alike so that their joint L2 norm is at most `clip_norm`."""
    limit = checks.number(clip_norm, "clip_norm", positive=True)
    if use_norm is not None:
        raise InputError("is not supported, as in MindSpore; leave it None", key="use_norm")
    if isinstance(x, (np.ndarray, Mapping)):
        raise TypeError(f"x: expected a tuple or list of arrays, not a {type(x).__name__}")
    arrays = [np.atleast_1d(array) for array in x]
    factor = clip_factor(sum(map(squared_norm, arrays)) ** 0.5, limit)
    with np.errstate(invalid="ignore"):  # an infinite entry times 0
        return tuple(as_tensor(_scaled(array, factor)) for array in arrays)


def _scaled(array: Array, factor: float) -> Array:
    # A small factor would itself underflow in half precision.
    scaled: Array = array * np.float64(factor)
    return scaled if array.dtype.kind in "iub" else scaled.astype(array.dtype)
