"""The only way by which a value leaves a device. Swapping the transport moves a run to MPI."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Literal, NamedTuple, Protocol

import numpy as np

from pipesim.graph.tasks import Task
from pipesim.runtime.devices import Device, Grid
from pipesim.runtime.precision import Array, like, wide

Operation = Literal[
    "all_reduce", "all_max", "all_gather", "reduce_scatter", "all_to_all", "broadcast"
]
Purpose = Literal[
    "activation",  # to the next stage
    "gradient",  # to the stage before
    "result",  # the loss or output, from the last stage
    "tensor",  # tensor and sequence parallelism, inside a pass
    "context",  # keys and values, or heads, between context-parallel devices
    "experts",  # tokens to their experts and back
    "vocabulary",  # between the ranks' shares of the embedding and the head
    "partial",  # gradients of weights that a tensor-parallel group holds whole
    "reduce",  # gradients, over the replicas
    "tied",  # gradients of a weight that several ranks hold: tied, or of a stage held twice
    "gather",  # sharded weights
    "initial",  # replica 0's weights, under `parameter_broadcast`
    "tokens",  # the count of labelled tokens, and the loss per token
    "norm",  # squared gradient norms, which also carry the overflow flag
]


class Tag(NamedTuple):
    """Names a message between two devices. `stage` is the one that receives it."""

    purpose: Purpose
    stage: int = 0
    microbatch: int = 0
    piece: int = 0


class Collective(NamedTuple):
    """Gathers and scatters work on equal blocks of axis 0; a broadcast starts from `group[0]`."""

    operation: Operation
    group: tuple[Device, ...]
    purpose: Purpose


class Transport(Protocol):
    """What it returns is a new array, and it keeps no reference to what it was given."""

    def local_devices(self, grid: Grid) -> Sequence[Device]:
        """The devices that this process runs, in the grid's order. Called once, before the rest."""

    def send(self, source: Device, target: Device, tag: Tag, array: Array) -> None:
        """Returns without waiting for the target."""

    def receive(self, source: Device, target: Device, tag: Tag) -> Array:
        """Waits for the message, whose shape the target need not know."""

    def collective(self, call: Collective, arrays: Sequence[Array]) -> Sequence[Array]:
        """Takes and returns one array for each local member, in the group's order."""

    def running(self, device: Device, task: Task) -> AbstractContextManager[object]:
        """Entered for as long as the device works on the task."""
        return nullcontext()


class InProcessTransport(Transport):
    """All devices in one process."""

    def __init__(self) -> None:
        self._messages: dict[tuple[Device, Device, Tag], Array] = {}

    def local_devices(self, grid: Grid) -> Sequence[Device]:
        return grid.devices

    def send(self, source: Device, target: Device, tag: Tag, array: Array) -> None:
        self._messages[source, target, tag] = np.array(array, order="C")

    def receive(self, source: Device, target: Device, tag: Tag) -> Array:
        return self._messages.pop((source, target, tag))

    def collective(self, call: Collective, arrays: Sequence[Array]) -> Sequence[Array]:
        return results_of(call.operation, arrays)


def results_of(operation: Operation, arrays: Sequence[Array]) -> list[Array]:
    """Each member's result. Sums run in the members' order, so that a run can be repeated."""
    match operation:
        case "all_to_all":
            blocks = [np.split(array, len(arrays)) for array in arrays]
            return [np.concatenate(received) for received in zip(*blocks, strict=True)]
        case "all_gather":
            result = np.concatenate(arrays)
        case "all_max":
            result = reduce(np.maximum, arrays)
        case "broadcast":
            result = arrays[0]
        case _:
            result = like(reduce(np.add, map(wide, arrays)), arrays[0])
    if operation == "reduce_scatter":
        return [block.copy() for block in np.split(result, len(arrays))]
    return [result.copy() for _ in arrays]
