"""What a device keeps between a micro-batch's passes, and how many bytes that is."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np


def buffer_bytes(value: object) -> int:
    """The bytes that the arrays in `value` keep alive: a buffer with many views counts once."""
    buffers: dict[int, int] = {}
    unseen: list[Any] = [value]
    for item in unseen:  # which grows; the commonest cases come first, as this runs every pass
        if type(item) is tuple or type(item) is list:
            unseen += item
        elif item is None:
            continue
        elif isinstance(item, np.ndarray):
            while isinstance(item.base, np.ndarray):
                item = item.base
            buffers[id(item)] = item.nbytes
        elif isinstance(item, (tuple, list)):
            unseen += item
        elif isinstance(item, dict):
            unseen += item.values()
        elif dataclasses.is_dataclass(item):
            unseen += (getattr(item, field.name) for field in dataclasses.fields(item))
    return sum(buffers.values())


class Ledger:
    """One entry per (stage, micro-batch) in flight. Entries share no buffers."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, int], tuple[object, int]] = {}
        self.live_bytes = 0

    def hold(self, stage: int, microbatch: int, value: object) -> None:
        size_bytes = buffer_bytes(value)
        self._entries[stage, microbatch] = (value, size_bytes)
        self.live_bytes += size_bytes

    def release(self, stage: int, microbatch: int) -> Any:
        value, size_bytes = self._entries.pop((stage, microbatch))
        self.live_bytes -= size_bytes
        return value
