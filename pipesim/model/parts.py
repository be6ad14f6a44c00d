"""The parts of a model. Each holds every size that its formulas need."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar


class Part:
    title: ClassVar[str]  # in messages

    @property
    def parameters(self) -> int:
        raise NotImplementedError

    @property
    def routed_parameters(self) -> int:
        """Those of routed experts, which expert parallelism divides."""
        return 0


@dataclass(frozen=True)
class NormSpec:
    hidden: int
    bias: bool  # a layer norm has one, an RMS norm has none

    @property
    def parameters(self) -> int:
        return self.hidden * (1 + self.bias)


@dataclass(frozen=True, kw_only=True)
class Attending(Part):
    """What the kinds of softmax attention have in common."""

    hidden: int
    heads: int
    head_dim: int
    window: int | None
    rotary: bool
    output_bias: bool


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Attending):
    title = "attention"
    kv_heads: int
    qkv_bias: bool
    qk_norm: bool

    @property
    def parameters(self) -> int:
        qkv = (self.heads + 2 * self.kv_heads) * self.head_dim
        output = (self.heads * self.head_dim + self.output_bias) * self.hidden
        return (self.hidden + self.qkv_bias) * qkv + output + self.qk_norm * 2 * self.head_dim


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(Attending):
    title = "latent attention"
    query_rank: int
    kv_rank: int
    rope_dim: int
    value_dim: int

    @property
    def parameters(self) -> int:
        queries, rank = self.heads * (self.head_dim + self.rope_dim), self.query_rank
        return (
            ((self.hidden + 1 + queries) * rank if rank else self.hidden * queries)
            + self.hidden * (self.kv_rank + self.rope_dim)
            + self.kv_rank * (1 + self.heads * (self.head_dim + self.value_dim))
            + self.heads * self.value_dim * self.hidden
        )


@dataclass(frozen=True)
class MlpSpec(Part):
    title = "dense MLP"
    hidden: int
    width: int
    gated: bool
    bias: bool

    @property
    def parameters(self) -> int:
        inputs = (1 + self.gated) * self.width
        return (self.hidden + self.bias) * inputs + (self.width + self.bias) * self.hidden


@dataclass(frozen=True)
class MoeSpec(Part):
    title = "experts"
    hidden: int
    experts: int
    top_k: int
    expert: MlpSpec
    shared: int
    shared_gate: bool

    @property
    def routed_parameters(self) -> int:
        return self.experts * self.expert.parameters

    @property
    def parameters(self) -> int:
        router = (self.experts + self.shared_gate) * self.hidden
        return router + self.shared * self.expert.parameters + self.routed_parameters


@dataclass(frozen=True)
class EmbeddingSpec(Part):
    title = "embedding"
    hidden: int
    vocab: int
    positions: int  # rows of a learned position table
    norm: NormSpec | None

    @property
    def parameters(self) -> int:
        norm = self.norm.parameters if self.norm else 0
        return (self.vocab + self.positions) * self.hidden + norm


@dataclass(frozen=True)
class HeadSpec(Part):
    title = "head"
    hidden: int
    vocab: int
    norm: NormSpec
    tied: bool  # its matrix is the embedding's

    @property
    def parameters(self) -> int:
        return self.norm.parameters + (not self.tied) * self.vocab * self.hidden
