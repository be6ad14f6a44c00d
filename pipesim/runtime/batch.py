"""Which rows and tokens of the global batch go where. Rows are cut into equal blocks of axis 0."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipesim.runtime.blocks import Labels
from pipesim.runtime.precision import Array


class Tokens:
    """Positions in a sequence of `length`: one piece of it, and a device's share of that piece.

    Context parallelism gives peer i the chunks i and 2·cp − 1 − i, as Megatron does, so that all
    attend to equally many keys.
    """

    def __init__(self, length: int, piece: range, peer: int, cp: int) -> None:
        chunks = np.reshape(piece, (2 * cp if cp > 1 else 1, -1))
        by_peer = np.hstack([chunks[:cp], chunks[cp:][::-1]]) if cp > 1 else chunks
        self.length, self.piece = length, slice(piece.start, piece.stop)
        self.own: Array = by_peer[peer]
        self.gathered: Array = by_peer.ravel() - piece.start  # each peer's in turn, in the piece

    def spread(self, own: Array) -> Array:
        return spread(own, self.own, self.length)


def spread(x: Array, positions: Array | slice, length: int) -> Array:
    """Whole sequences, which are zero but at these positions."""
    whole = np.zeros((len(x), length, *x.shape[2:]), x.dtype)
    whole[:, positions] = x
    return whole


class Cut(NamedTuple):
    """What a device runs at once: one slice of one piece of a micro-batch."""

    rows: Array  # their numbers in the global batch
    tokens: Tokens | None  # None: all
    x: Array
    labels: Labels
    whole_labels: Labels  # of all the rows' tokens


class Batching(NamedTuple):
    readers: int  # the replicas that have rows of their own
    microbatches: int
    slices: int  # of each micro-batch
    full_batch: bool  # cut the batch into micro-batches first, and among the replicas second
    cp: int = 1  # this many replicas share the tokens of the same rows
    pieces: tuple[int, ...] = (1,)  # the relative lengths of a sequence's pieces

    @property
    def token_blocks(self) -> int:
        """What must divide a sequence's length."""
        return sum(self.pieces) * (2 * self.cp if self.cp > 1 else 1)

    def check(self, inputs: Sequence[Array]) -> None:
        if inputs[0].size == 0:
            raise ValueError(f"input 0 of shape {inputs[0].shape} is empty; pass at least one row")
        cuts = {"replicas": self.readers, "micro-batches": self.microbatches, "slices": self.slices}
        blocks = self.readers * self.microbatches * self.slices
        for position, array in enumerate(inputs if blocks > 1 else ()):
            rows = len(array) if array.ndim else 0
            if rows % blocks or not rows:
                rule = " × ".join(f"{count} {what}" for what, count in cuts.items() if count > 1)
                raise ValueError(
                    f"input {position} has {rows} rows, which cannot be cut into {rule}; "
                    f"pass a multiple of {blocks}"
                )
        for position, array in enumerate(inputs if (blocks := self.token_blocks) > 1 else ()):
            if array.ndim < 2 or array.shape[1] % blocks or array.shape[1] != inputs[0].shape[1]:
                raise ValueError(
                    f"input {position} has the shape {array.shape}; to cut the sequence, pass "
                    f"(rows, tokens) with the same multiple of {blocks} tokens in every input"
                )

    def rows_of(self, array: Array, replica: int, microbatch: int | None = None) -> Array:
        """One micro-batch of a replica, or all of them."""
        counts, reader = (self.readers, self.microbatches), replica // self.cp
        if counts == (1, 1):
            return array
        if self.full_batch:
            own = array.reshape(*counts[::-1], -1, *array.shape[1:])[:, reader]
        else:
            own = array.reshape(*counts, -1, *array.shape[1:])[reader]
        rows: Array = own.reshape(-1, *array.shape[1:]) if microbatch is None else own[microbatch]
        return rows

    def row_numbers(self, array: Array, replica: int) -> Array:
        """Those of a replica, by micro-batch and slice."""
        numbers = np.arange(len(array) if array.ndim else 1)
        return self.rows_of(numbers, replica).reshape(self.microbatches, self.slices, -1)

    def cuts(self, inputs: Sequence[Array], replica: int) -> dict[tuple[int, int], list[Cut]]:
        """By micro-batch and piece, one for each slice."""
        numbers = self.row_numbers(inputs[0], replica)
        cuts: dict[tuple[int, int], list[Cut]] = {}
        for microbatch, number in np.ndindex(*numbers.shape[:2]):
            whole = [self.rows_of(array, replica, microbatch) for array in inputs]
            if self.slices > 1:
                whole = [np.split(array, self.slices)[number] for array in whole]
            for piece in range(len(self.pieces)):
                tokens, own = None, whole
                if self.token_blocks > 1:
                    tokens = _tokens(
                        whole[0].shape[1], self.pieces, piece, replica % self.cp, self.cp
                    )
                    own = [array[:, tokens.own] for array in whole]
                cut = Cut(
                    numbers[microbatch, number], tokens, own[0], tuple(own[1:]), tuple(whole[1:])
                )
                cuts.setdefault((microbatch, piece), []).append(cut)
        return cuts


@lru_cache(maxsize=256)
def _tokens(length: int, pieces: tuple[int, ...], piece: int, peer: int, cp: int) -> Tokens:
    start, stop = (length * sum(pieces[:count]) // sum(pieces) for count in (piece, piece + 1))
    return Tokens(length, range(start, stop), peer, cp)
