"""A device's messages to its counterparts on other ranks, and between two stages of its own."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np

from pipesim.runtime.execution import Traffic
from pipesim.runtime.holding import Holding
from pipesim.runtime.ledger import arrays_in
from pipesim.runtime.messages.transport import Tag, Transport
from pipesim.runtime.precision import Array


class Post:
    """A message has a value for each slice: an array, or any nest of tuples and lists of them."""

    def __init__(self, holding: Holding, transport: Transport) -> None:
        self._holding, self._device, self._transport = holding, holding.device, transport
        self._handed_over: dict[Tag, Array] = {}

    def send(self, rank: int, tag: Tag, slices: list[Any]) -> None:
        message = _packed(slices)
        if rank == self._device.rank:
            self._handed_over[tag] = message.copy()
            return
        self._transport.send(self._device, self._device.on_rank(rank), tag, message)
        size_bytes = sum(array.nbytes for array in arrays_in(slices))
        moved = Traffic(self._device, self._holding.task, "send", tag.purpose, size_bytes)
        self._holding.report.traffic.append(moved)

    def receive(self, rank: int, tag: Tag) -> list[Any]:
        if rank == self._device.rank:
            message = self._handed_over.pop(tag)
        else:
            message = self._transport.receive(self._device.on_rank(rank), self._device, tag)
        return message.item() if message.dtype == object else [message]


def _packed(slices: list[Any]) -> Array:
    """Transports move arrays, so all but a lone one travels inside an array of one object."""
    if len(slices) == 1 and isinstance(slices[0], np.ndarray):
        return slices[0]
    message = np.empty((), object)
    message[()] = deepcopy(slices)
    return message
