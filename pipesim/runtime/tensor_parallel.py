"""The collectives of Megatron's tensor and sequence parallelism, as blocks.

Between `Enter` and `Leave` every device has the whole sequence and a part of the width. Outside it
has the whole width, and under sequence parallelism a part of the sequence.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.runtime.blocks import Labels, Pending
from pipesim.runtime.devices import cut, whole
from pipesim.runtime.lockstep import Group
from pipesim.runtime.precision import Array

SEQUENCE_AXIS = 1


@dataclass(frozen=True)
class _Border:
    group: Group
    splits_sequence: bool

    async def _spread(self, array: Array) -> Array:
        if self.splits_sequence:
            return await self.group.all_gather(array, "tensor", SEQUENCE_AXIS)
        return array

    async def _collect(self, array: Array) -> Array:
        if not self.splits_sequence:
            return await self.group.all_reduce(array, "tensor")
        if (length := array.shape[SEQUENCE_AXIS]) % len(self.group):
            raise ValueError(
                f"sequence parallelism cannot share {length} tokens among tp = {len(self.group)} "
                f"devices; pad to {length + -length % len(self.group)}"
            )
        return await self.group.reduce_scatter(array, "tensor", SEQUENCE_AXIS)


class Enter(_Border):
    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        return await self._spread(x), None

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return await self._collect(dy)


class Leave(_Border):
    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        return await self._collect(x), None

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return await self._spread(dy)


class GatherColumns:
    """Joins the devices' parts of the last axis, which need not be equal."""

    def __init__(self, group: Group, columns: int) -> None:
        self.group, self.columns = group, columns
        (self.own,) = cut(whole((columns,)), 0, group.index, len(group))

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        padded = np.zeros((*x.shape[:-1], self.columns), x.dtype)
        padded[..., self.own] = x
        return await self.group.all_reduce(padded, "tensor"), None

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return dy[..., self.own].copy()
