"""The devices of a run, and which part of a tensor each holds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from pipesim.errors import InputError
from pipesim.runtime.precision import Array

Region = tuple[slice, ...]  # one slice per axis, each with its start and stop


class Device(NamedTuple):
    """A position along the pipeline, among the replicas, and in the tensor-parallel group."""

    rank: int = 0
    replica: int = 0
    tensor: int = 0

    def on_rank(self, rank: int) -> Device:
        return Device(rank, self.replica, self.tensor)

    def __str__(self) -> str:
        return f"rank {self.rank}, replica {self.replica}, tensor shard {self.tensor}"


class Grid(NamedTuple):
    pp: int = 1
    dp: int = 1
    tp: int = 1

    @property
    def devices(self) -> tuple[Device, ...]:
        """In the order of MindSpore's `global_rank`: the pipeline is the outermost axis."""
        return tuple(Device(*position) for position in product(*map(range, self)))

    def number_of(self, device: Device) -> int:
        return (device.rank * self.dp + device.replica) * self.tp + device.tensor


class Numbering(NamedTuple):
    """The devices of a rank as replicas × slots × `tp` shards. Each slot has other experts."""

    grid: Grid
    replicas: int
    slots: int
    tp: int

    def of(self, device: Device) -> tuple[int, int, int]:
        rest, tensor = divmod(device.replica * self.grid.tp + device.tensor, self.tp)
        return (*divmod(rest, self.slots), tensor)

    def at(self, peer: Device, replica: int, slot: int, tensor: int) -> Device:
        """The device of the peer's rank that has these numbers."""
        number = (replica * self.slots + slot) * self.tp + tensor
        return Device(peer.rank, *divmod(number, self.grid.tp))


@dataclass(frozen=True)
class Mesh:
    """How a model uses its grid beyond pipeline, data and tensor parallelism."""

    cp: int = 1  # this many consecutive replicas share the tokens of the same rows
    trades_heads: bool = False  # they exchange heads for tokens, and do not gather keys
    ep: int = 1
    etp: int | None = None  # default: tp
    vocabulary: bool = False  # all ranks share the embedding and the head
    pieces: tuple[int, ...] = ()  # the relative lengths of a sequence's pieces; default: equal

    @property
    def dispatches(self) -> bool:
        """Whether tokens travel to their experts."""
        return self.ep > 1 or self.etp is not None

    def least_replicas(self, tp: int) -> int:
        """What a grid's `dp` must be a multiple of."""
        return math.lcm(self.cp * tp, self.ep * (self.etp or tp)) // tp

    def numbering(self, grid: Grid, of_experts: bool) -> Numbering:
        """Experts number the devices of a rank afresh, as in Megatron's parallel folding."""
        slots, tp = (self.ep, self.etp or grid.tp) if of_experts else (1, grid.tp)
        return Numbering(grid, grid.dp * grid.tp // (slots * tp), slots, tp)

    def check(self, grid: Grid) -> None:
        devices = grid.dp * grid.tp
        needed = self.least_replicas(grid.tp) * grid.tp
        if devices % needed:
            problem = (
                f"a rank has {devices} devices, and cp, ep and etp need a multiple of {needed}"
            )
            raise InputError(f"{problem}; use {grid.pp * needed}", key="device_num")


class Piece(NamedTuple):
    """The part `region` of a tensor of this `shape`."""

    shape: tuple[int, ...]
    region: Region
    array: Array


def whole(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)


def cut(region: Region, axis: int, index: int, parts: int) -> Region:
    """Block `index` of `parts` along the axis. Their sizes differ by at most one."""
    start, size = region[axis].start, shape_of(region)[axis]
    block = slice(start + size * index // parts, start + size * (index + 1) // parts)
    return (*region[:axis], block, *region[axis + 1 :])


def assemble(name: str, pieces: Iterable[Piece]) -> Array:
    """The whole tensor, as a new array. Of several copies of a region, the first is taken."""
    distinct: dict[tuple[int, ...], Piece] = {}
    for piece in pieces:
        distinct.setdefault(tuple(part.start for part in piece.region), piece)
    found = list(distinct.values())
    if not found or sum(piece.array.size for piece in found) != math.prod(found[0].shape):
        raise RuntimeError(f"part of {name} is held by another process; collect its shards first")
    tensor = np.empty(found[0].shape, found[0].array.dtype)
    for piece in found:
        tensor[piece.region] = piece.array
    return tensor
