"""Dropout whose masks do not depend on how the batch or the network is cut.

A row's mask follows from its number in the global batch, the layer's place in the network and the
count of calls. So a recomputation draws the same mask, and nothing has to be saved for it.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.runtime.blocks import Block, Labels, Pending
from pipesim.runtime.precision import Array, like, wide
from pipesim.runtime.site import Site


class Dropout(Cell):
    """After `set_train()`, zeroes each element with probability `p` and scales up the others."""

    elementwise = True

    def __init__(self, keep_prob: float = 0.5, p: float | None = None, *, seed: int = 0) -> None:
        super().__init__()
        if p is None and checks.number(keep_prob, "keep_prob", positive=True) > 1:
            raise InputError(f"{keep_prob} is out of range; use at most 1", key="keep_prob")
        self.p = 1 - keep_prob if p is None else checks.number(p, "p", below=1)
        self.seed = checks.whole(seed, "seed", low=0)
        self.calls = 0

    def build(self, builder: Builder) -> Block:
        builder.dropouts.append(self)
        shard = builder.group.index if builder.in_split_region else 0
        return _Masking(self, builder.site, place=(len(builder.dropouts), shard))


@dataclass(frozen=True)
class _Masking:
    cell: Dropout
    site: Site
    place: tuple[int, int]

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        cell, cut = self.cell, self.site.cut
        if not (cell.training and cell.p):
            return x, None
        key = (cell.seed, zlib.crc32(cell._path.encode()), *self.place, cell.calls)
        if cut is None:  # no step counts this call
            cell.calls += 1
        rows = cut.rows if cut else np.arange(1)
        randoms = (np.random.default_rng([*key, int(row)]) for row in rows)
        draws = [random.random(x.size // len(rows)) for random in randoms]
        kept = np.reshape(draws, x.shape) >= cell.p
        return self._masked(x, kept), kept

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return dy if saved is None else self._masked(dy, saved)

    def _masked(self, array: Array, kept: Array) -> Array:
        return like(wide(array) * kept / (1 - self.cell.p), array)
