"""Causal attention: grouped-query as in Llama, or latent as in DeepSeek."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pipesim.model.parts import Attending, AttentionSpec, LatentAttentionSpec
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.decoder.maker import Maker
from pipesim.nn.layers.activations import Gated, Sigmoid
from pipesim.nn.layers.dense import Dense, Flatten, split_region
from pipesim.nn.parameter import Parameter
from pipesim.runtime.blocks import Block, Branches, Chain
from pipesim.runtime.precision import Array, Dtype, like, wide
from pipesim.runtime.sequence import Queries, attending

Frequencies = tuple[float, ...]  # radians per position, for each pair of rotated features


class _Rotation(NamedTuple):
    """Turns each head's last features by position, pairing i with i + half as Hugging Face does.

    The tables span all heads, which makes it four passes over contiguous memory.
    """

    cos: Array
    sin: Array
    partner: Array

    def at(self, positions: Array | slice) -> _Rotation:
        return _Rotation(self.cos[positions], self.sin[positions], self.partner)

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
def _causal_bias(length: int, window: int | None, chunked: bool, dtype: Dtype) -> Array:
    query, key = np.indices((length, length), sparse=True)
    reach = window or length
    oldest = query - (query % reach if chunked else reach - 1)
    return np.where((oldest <= key) & (key <= query), 0, -np.inf).astype(dtype)


class AttentionCore(Cell):
    """From (q, k, v), each (batch, tokens, heads · width), to the weighted values.

    The head counts follow from the shapes, so it works on any device's share of the heads. A sink
    is one more logit for each head, whose value is zero.
    """

    def __init__(
        self,
        head_dim: int,
        frequencies: Frequencies,
        window: int | None,
        chunked: bool = False,
        sinks: Parameter | None = None,
    ) -> None:
        super().__init__()
        self.head_dim, self.frequencies, self.window = head_dim, frequencies, window
        self.chunked, self.sinks = chunked, sinks

    @classmethod
    def of(cls, part: Attending, head_dim: int, make: Maker) -> AttentionCore:
        sinks = make.vector(part.heads, "zeros", split=True) if part.sinks else None
        return cls(head_dim, make.frequencies, part.window, part.chunked, sinks)

    def _rotation_for(self, x: Array, length: int) -> _Rotation:
        return _rotation(self.frequencies, self.head_dim, (length, x.shape[2]), x.dtype)

    def forward(self, x: Any, /, *_: Any) -> tuple[Array, Any]:
        source, queries = x[0], x[3] if len(x) > 3 else Queries()
        if source.ndim != 3:
            raise ValueError(f"attention takes (batch, tokens), not {source.shape[:-1]}")
        q, k, v = map(wide, x[:3])
        length, groups, heads = k.shape[1], k.shape[2] // self.head_dim, q.shape[2] // k.shape[2]
        q = _by_head(self._rotation_for(q, length).at(queries.positions).turn(q), groups, heads)
        k = _by_head(self._rotation_for(k, length).turn(k), groups, 1)
        v = _by_head(v, groups, 1)
        scores = q @ k.mT
        scores += _causal_bias(length, self.window, self.chunked, scores.dtype)[queries.positions]
        peak = scores.max(axis=-1, keepdims=True)
        scores -= peak
        weights = np.exp(scores, out=scores)
        total = weights.sum(axis=-1, keepdims=True)
        if self.sinks:
            sinks = wide(self.sinks.data).reshape(queries.peers, groups, heads, 1, 1)
            total += np.exp(sinks[queries.peer] - peak)
        weights /= total
        saved = [like(array, source) for array in (q, k, v, weights)]
        return like(_by_token(weights @ v), source), (saved, queries)

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Any, Any]:
        (q, k, v, weights), queries = map(wide, saved[0]), saved[1]
        d_out, length = _by_head(wide(dy), *q.shape[1:3]), k.shape[3]
        d_scores = d_out @ v.mT
        mean = np.vecdot(d_scores, weights)
        d_scores -= mean[..., None]
        d_scores *= weights
        dq = _by_token(d_scores @ k)
        dk = _by_token((d_scores.mT @ q).sum(axis=2, keepdims=True))
        dv = _by_token((weights.mT @ d_out).sum(axis=2, keepdims=True))
        dq = self._rotation_for(dq, length).at(queries.positions).turn_back(dq)
        dk = self._rotation_for(dk, length).turn_back(dk)
        d_sinks = None
        if self.sinks:
            d_sinks = np.zeros((queries.peers, *q.shape[1:3]), mean.dtype)
            d_sinks[queries.peer] = ((weights.sum(axis=-1) - 1) * mean).sum(axis=(0, 3))
        return (like(dq, dy), like(dk, dy), like(dv, dy)), d_sinks

    def backward_weight(self, pending: Any, /) -> dict[str, Array]:
        return {"sinks": pending.ravel()}


def _by_head(x: Array, groups: int, heads: int) -> Array:
    """To (batch, key-value group, head of the group, tokens, width)."""
    return x.reshape(*x.shape[:2], groups, heads, -1).transpose(0, 2, 3, 1, 4)


def _by_token(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2, 4).reshape(x.shape[0], x.shape[3], -1)


class _Reshape(Flatten):
    """Cuts the last axis into heads of `width`, or with None joins them again."""

    def __init__(self, width: int | None) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Array, /, *_: Any) -> tuple[Array, Any]:
        return x.reshape(*x.shape[:2], -1, *([self.width] if self.width else [])), x.shape


class GroupedQueryAttention(Cell):
    def __init__(self, part: AttentionSpec, make: Maker) -> None:
        super().__init__()

        def projection(outputs: int) -> Dense:
            return make.dense(part.hidden, outputs, part.qkv_bias, "qkv").split_columns()

        outputs = part.heads * part.value_dim
        self.q = projection(part.heads * part.head_dim)
        self.k = projection(part.kv_heads * part.head_dim)
        self.v = projection(part.kv_heads * part.value_dim)
        self.gate = projection(outputs) if part.gate else None
        self.q_norm = make.inner_norm(part.head_dim) if part.qk_norm else None
        self.k_norm = make.inner_norm(part.head_dim) if part.qk_norm else None
        self.core = AttentionCore.of(part, part.head_dim, make)
        self.output = make.dense(outputs, part.hidden, part.output_bias, "proj").split_rows()

    def build(self, builder: Builder) -> Block:
        inside = builder.split()

        def normed(projection: Dense, norm: Cell | None) -> Block:
            by_head = (_Reshape(self.core.head_dim), norm, _Reshape(None)) if norm else ()
            return inside.chain(projection, *by_head)

        projections = Branches(
            normed(self.q, self.q_norm), normed(self.k, self.k_norm), inside.block(self.v)
        )
        mixed = Chain(projections, attending(builder.site, inside.block(self.core)))
        if self.gate:
            mixed = Chain(Branches(inside.block(self.gate), mixed), inside.block(Gated(Sigmoid())))
        return split_region(builder, self, mixed, inside.block(self.output))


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

    def __init__(self, part: LatentAttentionSpec, make: Maker) -> None:
        super().__init__()

        def projection(inputs: int, outputs: int) -> Dense:
            return make.dense(inputs, outputs, False, "qkv")

        hidden, heads, query_rank = part.hidden, part.heads, part.query_rank
        key_dim = part.head_dim + part.rope_dim
        self.q_down = projection(hidden, query_rank) if query_rank else None
        self.q_norm = make.inner_norm(query_rank) if query_rank else None
        self.q = projection(query_rank or hidden, heads * key_dim).split_columns()
        self.kv_down = projection(hidden, part.kv_rank)
        self.kv_norm = make.inner_norm(part.kv_rank)
        self.kv = projection(part.kv_rank, heads * (part.head_dim + part.value_dim)).split_columns()
        self.k_rotary = projection(hidden, part.rope_dim)
        self.share = _ShareRotaryKey(part.head_dim, part.value_dim)
        self.core = AttentionCore.of(part, key_dim, make)
        self.output = make.dense(heads * part.value_dim, hidden, False, "proj").split_rows()

    def build(self, builder: Builder) -> Block:
        inside = builder.split()
        projections = Branches(
            inside.chain(self.q_down, self.q_norm, self.q),
            inside.chain(self.kv_down, self.kv_norm, self.kv),
            inside.block(self.k_rotary),
        )
        share, core = inside.block(self.share), attending(builder.site, inside.block(self.core))
        return split_region(builder, self, projections, share, core, inside.block(self.output))
