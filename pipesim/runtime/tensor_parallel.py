"""The collectives of Megatron's tensor and sequence parallelism, as blocks.

Between `Enter` and `Leave` every device has the whole sequence and a part of the width. Outside it
has the whole width, and under sequence parallelism a part of the sequence.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.runtime.blocks import Block, Labels, Pending
from pipesim.runtime.devices import cut, whole
from pipesim.runtime.messages.lockstep import Group
from pipesim.runtime.precision import Array

SEQUENCE_AXIS = 1
_GATHER_AGAIN = object()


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
        _check_length(array, self.group)
        return await self.group.reduce_scatter(array, "tensor", SEQUENCE_AXIS)


def _check_length(array: Array, group: Group) -> None:
    if (length := array.shape[SEQUENCE_AXIS]) % len(group):
        raise ValueError(
            f"sequence parallelism cannot share {length} tokens among tp = {len(group)} "
            f"devices; pad to {length + -length % len(group)}"
        )


@dataclass(frozen=True)
class Enter(_Border):
    """Runs `body` on the whole sequence. If it `regathers`, it saves only the device's part."""

    body: Block
    regathers: bool

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        sequence = await self._spread(x)
        y, saved = await self.body.forward(sequence, labels)
        return y, (x, _swap(saved, sequence, _GATHER_AGAIN)) if self.regathers else saved

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        if self.regathers:
            saved = _swap(saved[1], _GATHER_AGAIN, await self._spread(saved[0]))
        return await self._collect(await self.body.backward(saved, dy, pending))


def _swap(saved: Any, old: object, new: object) -> Any:
    if type(saved) is tuple or type(saved) is list:
        return type(saved)(_swap(item, old, new) for item in saved)
    return new if saved is old else saved


class Leave(_Border):
    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        return await self._collect(x), None

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return await self._spread(dy)


@dataclass(frozen=True)
class OnOwnTokens:
    """Without sequence parallelism all devices have all tokens. Each runs `body` on its share."""

    group: Group
    body: Block

    def _own(self, x: Array) -> Array:
        _check_length(x, self.group)
        return np.split(x, len(self.group), SEQUENCE_AXIS)[self.group.index]

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        y, saved = await self.body.forward(self._own(x), labels)
        return await self.group.all_gather(y, "tensor", SEQUENCE_AXIS), saved

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        dx = await self.body.backward(saved, self._own(dy), pending)
        return await self.group.all_gather(dx, "tensor", SEQUENCE_AXIS)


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
