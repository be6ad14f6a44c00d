"""Collectives over several arrays at once, as one message for each data type among them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from pipesim.runtime.messages.lockstep import Group, Program
from pipesim.runtime.messages.transport import Purpose
from pipesim.runtime.precision import Array, Dtype

Arrays = Mapping[str, Array]


async def all_reduce(group: Group, arrays: Arrays, purpose: Purpose) -> Arrays:
    return await _fused(group, arrays, lambda message: group.all_reduce(message, purpose))


async def reduce_scatter(group: Group, arrays: Arrays, purpose: Purpose) -> Arrays:
    """Each member gets its block of axis 0 of every sum."""
    return await _fused(
        group, arrays, lambda message: group.reduce_scatter(message, purpose), blocks=len(group)
    )


async def all_gather(group: Group, arrays: Arrays, purpose: Purpose) -> Arrays:
    return await _fused(group, arrays, lambda message: group.all_gather(message, purpose))


async def _fused(
    group: Group, arrays: Arrays, collective: Callable[[Array], Program[Array]], blocks: int = 1
) -> Arrays:
    """A message has one row for each block of axis 0, and the arrays side by side."""
    if len(group) == 1:
        return arrays
    by_dtype: dict[Dtype, list[str]] = {}
    for name, array in arrays.items():
        by_dtype.setdefault(array.dtype, []).append(name)
    results = {}
    for names in by_dtype.values():
        rows = [arrays[name].reshape(blocks, -1) for name in names]
        answer = await collective(np.concatenate(rows, axis=1))
        ends = np.cumsum([row.shape[1] for row in rows])
        for name, part in zip(names, np.split(answer, ends[:-1], axis=1), strict=True):
            shape = arrays[name].shape
            results[name] = part.reshape((-1, *shape[1:]) if shape else ())
    return results
