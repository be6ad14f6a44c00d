"""What a device keeps between a micro-batch's passes, and how many bytes that is."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from pipesim.runtime.precision import Array

Slot = tuple[int, int, int]


def arrays_in(value: object) -> list[Array]:
    found: list[Array] = []
    unseen: list[Any] = [value]
    for item in unseen:  # which grows; the commonest cases come first, as this runs every pass
        if type(item) is tuple or type(item) is list:
            unseen += item
        elif item is None:
            continue
        elif isinstance(item, np.ndarray):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            unseen += item
        elif isinstance(item, dict):
            unseen += item.values()
        elif dataclasses.is_dataclass(item):
            unseen += (getattr(item, field.name) for field in dataclasses.fields(item))
    return found


def buffer_bytes(value: object, ignored: object = ()) -> int:
    """The bytes that the arrays in `value` keep alive: a buffer with many views counts once."""
    buffers = {id(buffer): buffer.nbytes for buffer in map(_buffer_of, arrays_in(value))}
    for array in arrays_in(ignored):
        buffers.pop(id(_buffer_of(array)), None)
    return sum(buffers.values())


def _buffer_of(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Ledger:
    """One entry per stage, micro-batch and piece in flight. Entries share no buffers."""

    def __init__(self) -> None:
        self._entries: dict[Slot, tuple[object, int]] = {}
        self.live_bytes = 0

    def hold(self, slot: Slot, value: object, not_activations: object) -> None:
        size_bytes = buffer_bytes(value, not_activations)
        self._entries[slot] = (value, size_bytes)
        self.live_bytes += size_bytes

    def release(self, slot: Slot) -> Any:
        value, size_bytes = self._entries.pop(slot)
        self.live_bytes -= size_bytes
        return value
