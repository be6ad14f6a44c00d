"""MindSpore's `Layout`: which block of a tensor each device of a matrix holds.

As in MindSpore, a *rank* here is the number of a device, not a position in the pipeline.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipesim.errors import InputError, shown, suggest

UNSPLIT = -1
Axes = int | tuple[int, ...]  # the device axes, numbered from the right, that cut a tensor axis
Block = tuple[int, ...]  # a block's number along each tensor axis


class Layout:
    """`Layout((2, 2), ("dp", "mp"))("mp", "None")` cuts axis 0 in two, along `mp`."""

    def __init__(
        self,
        device_matrix: tuple[int, ...],
        alias_name: tuple[str, ...],
        rank_list: list[int] | None = None,
    ) -> None:
        _require_items(device_matrix, tuple, int, "device_matrix")
        _require_items(alias_name, tuple, str, "alias_name")
        if len(alias_name) != len(device_matrix):
            problem = f"needs one name for each of the {len(device_matrix)} axes of device_matrix"
            raise InputError(problem, key="alias_name")
        if len(set(alias_name) - {"", "None"}) < len(alias_name):
            raise InputError("names must differ, and be neither empty nor 'None'", key="alias_name")
        if "interleaved_parallel" in alias_name[:-1]:
            raise InputError("interleaved_parallel must come last", key="alias_name")
        self.device_matrix = device_matrix
        self.alias_name = alias_name
        self.tensor_map: tuple[Axes, ...] | None = None
        self.has_own_ranks = rank_list is not None
        devices = math.prod(device_matrix)
        if rank_list is not None:
            _require_items(rank_list, list, int, "rank_list")
            if len(rank_list) != devices or len({r for r in rank_list if r >= 0}) != devices:
                raise InputError(f"needs {devices} different ranks, from 0 up", key="rank_list")
        self.rank_list = list(range(devices) if rank_list is None else rank_list)

    def __repr__(self) -> str:
        call = "" if self.tensor_map is None else f" with tensor_map {self.tensor_map}"
        return f"Layout({self.device_matrix}, {self.alias_name}){call}"

    def __call__(self, *tensor_map: str | tuple[str, ...]) -> Layout:
        """The layout of one tensor: an alias, a tuple of aliases or "None" for each axis."""
        numbers = {name: axis for axis, name in enumerate(reversed(self.alias_name))}
        numbers["None"] = UNSPLIT
        names = [n for entry in tensor_map for n in (entry if type(entry) is tuple else (entry,))]
        for name in names:
            if not isinstance(name, str) or name not in numbers:
                problem = f"{shown(name)} is no alias; {suggest(str(name), numbers)}"
                raise InputError(problem, key="tensor_map")
            if name != "None" and names.count(name) > 1:
                raise InputError(f"{name} can cut only one axis; use it once", key="tensor_map")
        mapped = copy.copy(self)
        mapped.tensor_map = tuple(
            numbers[entry] if isinstance(entry, str) else tuple(numbers[name] for name in entry)
            for entry in tensor_map
        )
        return mapped

    def to_dict(self) -> dict[str, Any]:
        return {
            "device_matrix": self.device_matrix,
            "tensor_map": self._mapped(),
            "interleaved_parallel": "interleaved_parallel" in self.alias_name,
            "alias_name": self.alias_name,
            "rank_list": list(self.rank_list),
        }

    @property
    def shards_per_axis(self) -> tuple[int, ...]:
        return tuple(math.prod(self.device_matrix[a] for a in axes) for axes in self._cutters())

    def block_of(self, rank: int) -> Block:
        """Where several aliases cut one axis, the first of them cuts most coarsely."""
        if rank not in self.rank_list:
            raise InputError(f"{shown(rank)} is not among {shown(self.rank_list)}", key="rank")
        place = np.unravel_index(self.rank_list.index(rank), self.device_matrix)
        block = []
        for axes in self._cutters():
            number = 0
            for axis in axes:
                number = number * self.device_matrix[axis] + int(place[axis])
            block.append(number)
        return tuple(block)

    def block_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        shards = self.shards_per_axis
        if len(shape) != len(shards):
            problem = f"maps {len(shards)} axes, but the tensor has shape {shape}; map each axis"
            raise InputError(problem, key="tensor_map")
        if any(count < 1 or size % count for size, count in zip(shape, shards, strict=True)):
            problem = f"cannot cut shape {shape} into {shards} equal blocks; use counts that divide"
            raise InputError(problem, key="tensor_map")
        return tuple(size // count for size, count in zip(shape, shards, strict=True))

    def index_of(self, rank: int, shape: tuple[int, ...]) -> tuple[slice, ...]:
        """Where the rank's block lies in a whole tensor of this shape."""
        sizes, block = self.block_shape(shape), self.block_of(rank)
        return tuple(slice(n * size, (n + 1) * size) for n, size in zip(block, sizes, strict=True))

    def slice_for_rank(self, tensor: NDArray[Any], rank: int) -> NDArray[Any]:
        """A copy of the rank's block."""
        return np.array(tensor[self.index_of(rank, tensor.shape)], order="C")

    def _mapped(self) -> tuple[Axes, ...]:
        if self.tensor_map is None:
            example = f"layout({self.alias_name[0]!r}, 'None')" if self.alias_name else "layout()"
            raise InputError(f"not set yet; call the layout, as in {example}", key="tensor_map")
        return self.tensor_map

    def _cutters(self) -> list[list[int]]:
        """For each tensor axis, the device axes that cut it, as indices of `device_matrix`."""
        entries = (entry if isinstance(entry, tuple) else (entry,) for entry in self._mapped())
        return [[-1 - axis for axis in entry if axis != UNSPLIT] for entry in entries]


def numbered_layout(
    device_matrix: tuple[int, ...], tensor_map: tuple[Axes, ...], rank_list: list[int] | None = None
) -> Layout:
    """A layout from the numbers that `to_dict` gives."""
    aliases = tuple(f"axis{axis}" for axis in reversed(range(len(device_matrix))))

    def alias(axis: int) -> str:
        return "None" if axis == UNSPLIT else f"axis{axis}"

    names = (tuple(map(alias, a)) if isinstance(a, tuple) else alias(a) for a in tensor_map)
    return Layout(device_matrix, aliases, rank_list)(*names)


def _require_items(value: Any, container: type, item: type, name: str) -> None:
    is_container = type(value) is container
    if not is_container or not all(isinstance(entry, item) for entry in value):
        expected = f"a {container.__name__} of {item.__name__}"
        raise TypeError(f"{name}: expected {expected}, not {shown(value)}")
