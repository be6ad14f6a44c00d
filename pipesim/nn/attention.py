"""Causal attention: grouped-query as in Llama, or latent as in DeepSeek."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from pipesim.nn.cell import Builder, Cell
from pipesim.nn.layers import Dense, split_region
from pipesim.runtime.blocks import Block, Branches, Chain
from pipesim.runtime.precision import Array, Dtype, like, wide
from pipesim.spec.model import LatentAttention, Model

Frequencies = tuple[float, ...]  # radians per position, for each pair of rotated features
MakeDense = Callable[[int, int, bool], Dense]
MakeNorm = Callable[[int], Cell]


@lru_cache(maxsize=8)
def _angles(frequencies: Frequencies, length: int, dtype: Dtype) -> tuple[Array, Array]:
    angles = np.outer(np.arange(length), frequencies)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


@lru_cache(maxsize=8)
def _causal_bias(length: int, window: int | None, dtype: Dtype) -> Array:
    age = np.subtract.outer(np.arange(length), np.arange(length))
    return np.where((age >= 0) & (age < (window or length)), 0, -np.inf).astype(dtype)


def _rotate(x: Array, frequencies: Frequencies, direction: int = 1) -> Array:
    """Turn the last features by position, pairing i with i + half as Hugging Face does."""
    if not (half := len(frequencies)):
        return np.ascontiguousarray(x)
    cos, sin = _angles(frequencies, x.shape[-2], x.dtype)
    first, second, sin = x[..., -2 * half : -half], x[..., -half:], direction * sin
    turned = (first * cos - second * sin, second * cos + first * sin)
    return np.concatenate([x[..., : -2 * half], *turned], axis=-1)


class AttentionCore(Cell):
    """From (q, k, v), each (batch, tokens, heads · width), to the weighted values.

    The head counts follow from the shapes, so it works on any device's share of the heads.
    """

    def __init__(self, head_dim: int, frequencies: Frequencies, window: int | None) -> None:
        super().__init__()
        self.head_dim, self.frequencies, self.window = head_dim, frequencies, window

    def forward(self, x: Any, /, *_: Any) -> tuple[Array, Any]:
        source = x[0]
        if source.ndim != 3:
            raise ValueError(f"attention takes (batch, tokens), not {source.shape[:-1]}")
        groups = math.prod(x[1].shape[2:]) // self.head_dim
        queries_per_group = source.size // x[1].size
        q, k, v = (
            _by_head(wide(array), groups, heads)
            for array, heads in zip(x, (queries_per_group, 1, 1), strict=True)
        )
        q = _rotate(q, self.frequencies) * self.head_dim**-0.5
        k = _rotate(k, self.frequencies)
        scores = q @ k.mT
        scores += _causal_bias(scores.shape[-1], self.window, scores.dtype)
        scores -= scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores, out=scores)
        weights /= weights.sum(axis=-1, keepdims=True)
        saved = tuple(like(array, source) for array in (q, k, v, weights))
        return like(_by_token(weights @ v), source), saved

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Any, None]:
        q, k, v, weights = map(wide, saved)
        d_out = _by_head(wide(dy), *q.shape[1:3])
        d_scores = d_out @ v.mT
        d_scores -= np.vecdot(d_scores, weights)[..., None]
        d_scores *= weights
        dq = _rotate(d_scores @ k, self.frequencies, -1) * self.head_dim**-0.5
        dk = _rotate((d_scores.mT @ q).sum(axis=2, keepdims=True), self.frequencies, -1)
        dv = (weights.mT @ d_out).sum(axis=2, keepdims=True)
        return tuple(like(_by_token(d), dy) for d in (dq, dk, dv)), None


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
    def __init__(self, model: Model, core: AttentionCore, dense: MakeDense, norm: MakeNorm) -> None:
        super().__init__()
        queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
        self.q = dense(model.hidden, queries, model.qkv_bias).split_columns()
        self.k = dense(model.hidden, keys, model.qkv_bias).split_columns()
        self.v = dense(model.hidden, keys, model.qkv_bias).split_columns()
        self.q_norm = norm(model.head_dim) if model.qk_norm else None
        self.k_norm = norm(model.head_dim) if model.qk_norm else None
        self.core = core
        self.output = dense(queries, model.hidden, model.attention_output_bias).split_rows()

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
        return (q, np.concatenate([k, shared], axis=-1), v.copy()), both.shape[:3]

    def backward_input(self, shape: Any, dy: Any, /) -> tuple[Any, None]:
        dq, dk, dv = dy
        dk, d_shared = np.split(dk.reshape(*shape, -1), [self.key_dim], axis=-1)
        d_both = np.concatenate([dk, dv.reshape(*shape, -1)], axis=-1).reshape(*shape[:2], -1)
        return (dq, d_both, like(wide(d_shared).sum(axis=2), dq)), None


class MultiLatentAttention(Cell):
    """Every device computes the low-rank projections, and expands them for its own heads."""

    def __init__(
        self,
        model: Model,
        latent: LatentAttention,
        core: AttentionCore,
        dense: MakeDense,
        norm: MakeNorm,
    ) -> None:
        super().__init__()
        hidden, heads, query_rank = model.hidden, model.heads, latent.query_rank
        self.q_down = dense(hidden, query_rank, False) if query_rank else None
        self.q_norm = norm(query_rank) if query_rank else None
        self.q = dense(query_rank or hidden, heads * core.head_dim, False).split_columns()
        self.kv_down = dense(hidden, latent.kv_rank, False)
        self.kv_norm = norm(latent.kv_rank)
        expanded = heads * (model.head_dim + latent.value_dim)
        self.kv = dense(latent.kv_rank, expanded, False).split_columns()
        self.k_rotary = dense(hidden, latent.rope_dim, False)
        self.share = _ShareRotaryKey(model.head_dim, latent.value_dim)
        self.core = core
        self.output = dense(heads * latent.value_dim, hidden, False).split_rows()

    def build(self, builder: Builder) -> Block:
        inside = builder.split()
        projections = Branches(
            inside.chain(self.q_down, self.q_norm, self.q),
            inside.chain(self.kv_down, self.kv_norm, self.kv),
            inside.block(self.k_rotary),
        )
        rest = inside.chain(self.share, self.core, self.output)
        return split_region(builder, self, Chain(projections, rest))
