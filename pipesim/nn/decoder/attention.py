"""Causal attention: grouped-query as in Llama, or latent as in DeepSeek."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pipesim.model.parts import AttentionSpec, LatentAttentionSpec
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.layers.dense import Dense, split_region
from pipesim.runtime.blocks import Block, Branches, Chain
from pipesim.runtime.precision import Array, Dtype, like, wide

Frequencies = tuple[float, ...]  # radians per position, for each pair of rotated features
MakeDense = Callable[[int, int, bool], Dense]
MakeNorm = Callable[[int], Cell]


class _Rotation(NamedTuple):
    """Turns each head's last features by position, pairing i with i + half as Hugging Face does.

    The tables span all heads, which makes it four passes over contiguous memory.
    """

    cos: Array
    sin: Array
    partner: Array

    def turn(self, x: Array) -> Array:
        turned: Array = x * self.cos + x.take(self.partner, axis=-1) * self.sin
        return turned

    def turn_back(self, x: Array) -> Array:
        turned: Array = x * self.cos - x.take(self.partner, axis=-1) * self.sin
        return turned


@lru_cache(maxsize=8)
def _rotation(
    frequencies: Frequencies, head_dim: int, shape: tuple[int, ...], dtype: Dtype
) -> _Rotation:
    """For arrays of (tokens, heads · head_dim). It also applies half of the scores' scaling."""
    (length, width), half, rates = shape, len(frequencies), np.array(frequencies)
    still = np.zeros(head_dim - 2 * half)
    signed = np.tile(np.concatenate([still, -rates, rates]), width // head_dim)
    offsets = np.tile(np.repeat([0, half, -half], [len(still), half, half]), width // head_dim)
    angles, scale = np.outer(np.arange(length), signed), head_dim**-0.25
    cos, sin = (scale * np.cos(angles)).astype(dtype), (scale * np.sin(angles)).astype(dtype)
    return _Rotation(cos, sin, np.arange(width) + offsets)


@lru_cache(maxsize=8)
def _causal_bias(length: int, window: int | None, dtype: Dtype) -> Array:
    age = np.subtract.outer(np.arange(length), np.arange(length))
    return np.where((age >= 0) & (age < (window or length)), 0, -np.inf).astype(dtype)


class AttentionCore(Cell):
    """From (q, k, v), each (batch, tokens, heads · width), to the weighted values.

    The head counts follow from the shapes, so it works on any device's share of the heads.
    """

    def __init__(self, head_dim: int, frequencies: Frequencies, window: int | None) -> None:
        super().__init__()
        self.head_dim, self.frequencies, self.window = head_dim, frequencies, window

    def _rotation_for(self, x: Array) -> _Rotation:
        return _rotation(self.frequencies, self.head_dim, x.shape[1:], x.dtype)

    def forward(self, x: Any, /, *_: Any) -> tuple[Array, Any]:
        source = x[0]
        if source.ndim != 3:
            raise ValueError(f"attention takes (batch, tokens), not {source.shape[:-1]}")
        q, k, v = map(wide, x)
        groups, queries_per_group = k.shape[2] // self.head_dim, q.shape[2] // k.shape[2]
        q = _by_head(self._rotation_for(q).turn(q), groups, queries_per_group)
        k = _by_head(self._rotation_for(k).turn(k), groups, 1)
        v = _by_head(v, groups, 1)
        scores = q @ k.mT
        scores += _causal_bias(scores.shape[-1], self.window, scores.dtype)
        scores -= scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores, out=scores)
        weights /= weights.sum(axis=-1, keepdims=True)
        saved = [like(array, source) for array in (q, k, v, weights)]
        return like(_by_token(weights @ v), source), saved

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Any, None]:
        q, k, v, weights = map(wide, saved)
        d_out = _by_head(wide(dy), *q.shape[1:3])
        d_scores = d_out @ v.mT
        d_scores -= np.vecdot(d_scores, weights)[..., None]
        d_scores *= weights
        dq = _by_token(d_scores @ k)
        dk = _by_token((d_scores.mT @ q).sum(axis=2, keepdims=True))
        dv = _by_token((weights.mT @ d_out).sum(axis=2, keepdims=True))
        dq, dk = self._rotation_for(dq).turn_back(dq), self._rotation_for(dk).turn_back(dk)
        return (like(dq, dy), like(dk, dy), like(dv, dy)), None


def _by_head(x: Array, groups: int, heads: int) -> Array:
    """To (batch, key-value group, head of the group, tokens, width)."""
    return x.reshape(*x.shape[:2], groups, heads, -1).transpose(0, 2, 3, 1, 4)


def _by_token(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2, 4).reshape(x.shape[0], x.shape[3], -1)


class _Reshape(Cell):
    """Cuts the last axis into heads of `width`, or with None joins them again."""

    def __init__(self, width: int | None) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Array, /, *_: Any) -> tuple[Array, Any]:
        return x.reshape(*x.shape[:2], -1, *([self.width] if self.width else [])), x.shape

    def backward_input(self, shape: Any, dy: Array, /) -> tuple[Array, None]:
        return dy.reshape(shape), None


class GroupedQueryAttention(Cell):
    def __init__(
        self, part: AttentionSpec, core: AttentionCore, dense: MakeDense, norm: MakeNorm
    ) -> None:
        super().__init__()
        queries, keys = part.heads * part.head_dim, part.kv_heads * part.head_dim
        self.q = dense(part.hidden, queries, part.qkv_bias).split_columns()
        self.k = dense(part.hidden, keys, part.qkv_bias).split_columns()
        self.v = dense(part.hidden, keys, part.qkv_bias).split_columns()
        self.q_norm = norm(part.head_dim) if part.qk_norm else None
        self.k_norm = norm(part.head_dim) if part.qk_norm else None
        self.core = core
        self.output = dense(queries, part.hidden, part.output_bias).split_rows()

    def build(self, builder: Builder) -> Block:
        inside = builder.split()

        def normed(projection: Dense, norm: Cell | None) -> Block:
            by_head = (_Reshape(self.core.head_dim), norm, _Reshape(None)) if norm else ()
            return inside.chain(projection, *by_head)

        projections = Branches(
            normed(self.q, self.q_norm), normed(self.k, self.k_norm), inside.block(self.v)
        )
        return split_region(builder, self, projections, inside.chain(self.core, self.output))


class _ShareRotaryKey(Cell):
    """From (q, (keys and values by head), one rotary key for all heads) to (q, k, v)."""

    def __init__(self, key_dim: int, value_dim: int) -> None:
        super().__init__()
        self.key_dim, self.value_dim = key_dim, value_dim

    def forward(self, x: Any, /, *_: Any) -> tuple[Any, Any]:
        q, both, rotary = x
        both = both.reshape(*both.shape[:2], -1, self.key_dim + self.value_dim)
        k, v = np.split(both, [self.key_dim], axis=-1)
        shared = np.broadcast_to(rotary[:, :, None], (*k.shape[:3], rotary.shape[-1]))
        k, v = (a.reshape(*q.shape[:2], -1) for a in (np.concatenate([k, shared], -1), v.copy()))
        return (q, k, v), both.shape[:3]

    def backward_input(self, shape: Any, dy: Any, /) -> tuple[Any, None]:
        dq, dk, dv = dy
        dk, d_shared = np.split(dk.reshape(*shape, -1), [self.key_dim], axis=-1)
        d_both = np.concatenate([dk, dv.reshape(*shape, -1)], axis=-1).reshape(*shape[:2], -1)
        return (dq, d_both, like(wide(d_shared).sum(axis=2), dq)), None


class MultiLatentAttention(Cell):
    """Every device computes the low-rank projections, and expands them for its own heads."""

    def __init__(
        self, part: LatentAttentionSpec, core: AttentionCore, dense: MakeDense, norm: MakeNorm
    ) -> None:
        super().__init__()
        hidden, heads, query_rank = part.hidden, part.heads, part.query_rank
        self.q_down = dense(hidden, query_rank, False) if query_rank else None
        self.q_norm = norm(query_rank) if query_rank else None
        self.q = dense(query_rank or hidden, heads * core.head_dim, False).split_columns()
        self.kv_down = dense(hidden, part.kv_rank, False)
        self.kv_norm = norm(part.kv_rank)
        expanded = heads * (part.head_dim + part.value_dim)
        self.kv = dense(part.kv_rank, expanded, False).split_columns()
        self.k_rotary = dense(hidden, part.rope_dim, False)
        self.share = _ShareRotaryKey(part.head_dim, part.value_dim)
        self.core = core
        self.output = dense(heads * part.value_dim, hidden, False).split_rows()

    def build(self, builder: Builder) -> Block:
        inside = builder.split()
        projections = Branches(
            inside.chain(self.q_down, self.q_norm, self.q),
            inside.chain(self.kv_down, self.kv_norm, self.kv),
            inside.block(self.k_rotary),
        )
        rest = inside.chain(self.share, self.core, self.output)
        return split_region(builder, self, Chain(projections, rest))
