"""Embeddings: MindSpore's, and the transformer's, which adds positions and tensor parallelism."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipesim.nn import checks
from pipesim.nn.cell import Cell
from pipesim.nn.layers.dense import shared_or_new
from pipesim.nn.parameter import Init, Parameter
from pipesim.runtime.precision import Array, wide


class Embedding(Cell):
    """Looks up rows of `embedding_table`."""

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        use_one_hot: bool = False,  # the same values either way
        embedding_table: Init | Parameter = "normal",
        dtype: DTypeLike | None = None,
        padding_idx: None = None,
    ) -> None:
        super().__init__()
        checks.flag(use_one_hot, "use_one_hot")
        checks.only(None, padding_idx=padding_idx)
        self.vocab_size = checks.whole(vocab_size, "vocab_size")
        self.embedding_size = checks.whole(embedding_size, "embedding_size")
        self.embedding_table = shared_or_new(embedding_table, (vocab_size, embedding_size), dtype)

    def forward(self, ids: Array, /, *_: Any) -> tuple[Array, Array]:
        return _look_up(self.embedding_table, ids, self.vocab_size), ids

    def backward_input(self, ids: Array, dy: Array, /) -> tuple[None, Any]:
        return None, (ids, dy)

    def backward_weight(self, pending: Any, /) -> dict[str, Array]:
        return {"embedding_table": _table_gradient(self.embedding_table, *pending)}


class TokenEmbedding(Cell):
    """Split by vocabulary. With `max_positions`, it adds a learned row for each position."""

    def __init__(self, weight: Parameter, max_positions: int) -> None:
        super().__init__()
        self.weight, (self.vocab_size, width) = weight, weight.shape
        self.positions: Parameter | None = None
        if max_positions:
            self.positions = Parameter("normal", shape=(max_positions, width), dtype=weight.dtype)

    @property
    def _adds_positions(self) -> bool:
        return not self.weight.region[0].start  # of a sum's terms, only the first

    def forward(self, ids: Array, /, *_: Any) -> tuple[Array, Array]:
        y = _look_up(self.weight, ids, self.vocab_size)
        if self.positions and (length := ids.shape[-1]) > self.positions.shape[0]:
            raise ValueError(f"{length} tokens exceed the {self.positions.shape[0]} positions")
        if self.positions and self._adds_positions:
            y += self.positions.data[: ids.shape[-1]]
        return y, ids

    def backward_input(self, ids: Array, dy: Array, /) -> tuple[None, Any]:
        return None, (ids, dy)

    def backward_weight(self, pending: Any, /) -> dict[str, Array]:
        ids, dy = pending[0], wide(pending[1])
        gradients = {"weight": _table_gradient(self.weight, ids, dy)}
        if self.positions:
            gradients["positions"] = by_position = np.zeros(self.positions.shape, dy.dtype)
            if self._adds_positions:
                by_position[: ids.shape[-1]] = dy.reshape(-1, *dy.shape[-2:]).sum(axis=0)
        return gradients


def _own(table: Parameter, ids: Array) -> tuple[Array, Array]:
    """Which tokens are in this device's part of the vocabulary, and their rows in it."""
    part = table.region[0]
    is_own = (ids >= part.start) & (ids < part.stop)
    return is_own, ids[is_own] - part.start


def _look_up(table: Parameter, ids: Array, vocab_size: int) -> Array:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"token ids must be integers, not {ids.dtype}")
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise ValueError(f"token id {outside[0]} is not in 0..{vocab_size - 1}")
    is_own, own_rows = _own(table, ids)
    y = np.zeros((*ids.shape, table.shape[1]), table.dtype)
    y[is_own] = table.data[own_rows]
    return y


def _table_gradient(table: Parameter, ids: Array, dy: Array) -> Array:
    (is_own, own_rows), dy = _own(table, ids), wide(dy)
    gradient = np.zeros(table.shape, dy.dtype)
    np.add.at(gradient, own_rows, dy[is_own])
    return gradient
