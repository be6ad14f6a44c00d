"""The devices of a run, and which part of a tensor each holds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np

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
