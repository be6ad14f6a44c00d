"""The parts of a model. Each holds every size that its formulas need."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

KeySource = Literal["own", "shared", "earlier"]


class Part:
    @property
    def title(self) -> str:
        """For messages."""
        raise NotImplementedError

    @property
    def parameters(self) -> int:
        raise NotImplementedError

    @property
    def routed_parameters(self) -> int:
        """Those of routed experts, which expert parallelism divides."""
        return 0

    @property
    def divisible_heads(self) -> int:
        """The heads or groups that tensor parallelism must divide; 0 if any size will do."""
        return 0

    def takes_tp(self, tp: int) -> bool:
        return self.divisible_heads % tp == 0


@dataclass(frozen=True)
class NormSpec:
    hidden: int
    bias: bool  # a layer norm has one, an RMS norm has none

    @property
    def parameters(self) -> int:
        return self.hidden * (1 + self.bias)


@dataclass(frozen=True)
class ProjectionsSpec(Part):
    """Small matrices beside the main path, which tensor parallelism does not split."""

    name: str
    matrices: tuple[tuple[int, int], ...]  # inputs and outputs
    vectors: int = 0  # the elements of its norms and biases
    streamed: int = 0  # values of a token that it reads, rewrites and keeps, besides the products
    table: int = 0  # the elements of an embedding of its own, split by vocabulary

    @property
    def title(self) -> str:
        return self.name

    @property
    def parameters(self) -> int:
        return sum(rows * columns for rows, columns in self.matrices) + self.vectors + self.table


@dataclass(frozen=True)
class IndexerSpec:
    """Scores every earlier key with a few narrow heads, so that attention can skip most of them."""

    heads: int
    head_dim: int
    stride: int  # tokens pooled into one of its keys
    weights: ProjectionsSpec


@dataclass(frozen=True, kw_only=True)
class Attending(Part):
    """What the kinds of softmax attention have in common."""

    hidden: int
    heads: int
    head_dim: int
    window: int | None
    rotary: bool
    output_bias: bool
    chunked: bool = False  # the window stands still, and starts again after its length
    sinks: bool = False  # a learned logit for each head
    picked: int | None = None  # keys that an indexer, here or in an earlier layer, leaves a query
    indexer: IndexerSpec | None = None

    @property
    def divisible_heads(self) -> int:
        return self.heads

    @property
    def side_parameters(self) -> int:
        return self.sinks * self.heads + (self.indexer.weights.parameters if self.indexer else 0)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Attending):
    title = "attention"
    kv_heads: int
    value_dim: int
    qkv_bias: bool
    qk_norm: bool
    norm_across_heads: bool = False
    gate: bool = False
    keys: KeySource = "own"  # `shared`: the keys serve as values too

    @property
    def divisible_heads(self) -> int:
        return self.kv_heads

    def takes_tp(self, tp: int) -> bool:
        """Or else several devices share each key head, as Megatron allows."""
        return self.kv_heads % tp == 0 or self.heads % tp == tp % self.kv_heads == 0

    @property
    def projected(self) -> tuple[int, ...]:
        """The widths of the queries (with their gate), and of keys and values if it makes them."""
        queries = self.heads * (self.head_dim + self.gate * self.value_dim)
        widths = queries, self.kv_heads * self.head_dim, self.kv_heads * self.value_dim
        return widths[: {"own": 3, "shared": 2, "earlier": 1}[self.keys]]

    @property
    def normed_heads(self) -> tuple[int, ...]:
        return (self.heads, self.kv_heads)[: self.qk_norm * len(self.projected)]

    @property
    def parameters(self) -> int:
        output = (self.heads * self.value_dim + self.output_bias) * self.hidden
        norms = sum(count if self.norm_across_heads else 1 for count in self.normed_heads)
        qkv = (self.hidden + self.qkv_bias) * sum(self.projected)
        return qkv + output + norms * self.head_dim + self.side_parameters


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
            + self.side_parameters
        )


@dataclass(frozen=True)
class MlpSpec(Part):
    title = "dense MLP"
    hidden: int
    width: int
    gated: bool
    bias: bool
    activation_parameters: int = 0

    @property
    def parameters(self) -> int:
        inputs = (1 + self.gated) * self.width
        matrices = (self.hidden + self.bias) * inputs + (self.width + self.bias) * self.hidden
        return matrices + self.activation_parameters


@dataclass(frozen=True)
class MoeSpec(Part):
    title = "experts"
    hidden: int
    experts: int
    top_k: int
    expert: MlpSpec  # if its `hidden` is narrower, two projections lead into and out of it
    shared: int
    shared_gate: bool
    shared_width: int  # of each
    groups: int = 1
    top_groups: int = 1
    router_bias: bool = False
    zero_experts: int = 0  # choices of the router that leave a token as it is

    @property
    def outputs(self) -> int:
        return self.experts + self.zero_experts

    @property
    def copies(self) -> float:
        """The experts with weights that a token reaches, on average."""
        return self.top_k * self.experts / self.outputs

    @property
    def shared_mlp(self) -> MlpSpec | None:
        """All the shared experts as one."""
        width = self.shared * self.shared_width
        return replace(self.expert, hidden=self.hidden, width=width) if width else None

    @property
    def routed_parameters(self) -> int:
        return self.experts * self.expert.parameters

    @property
    def parameters(self) -> int:
        router = self.outputs * (self.hidden + self.router_bias) + self.shared_gate * self.hidden
        shared = replace(self.expert, hidden=self.hidden, width=self.shared_width).parameters
        latent = (self.expert.hidden != self.hidden) * 2 * self.hidden * self.expert.hidden
        return router + self.shared * shared + latent + self.routed_parameters


@dataclass(frozen=True)
class EmbeddingSpec(Part):
    title = "embedding"
    hidden: int
    vocab: int
    positions: int  # rows of a learned position table
    norm: NormSpec | None
    vectors: int = 0  # elements of a norm that the layers' own embeddings share

    @property
    def parameters(self) -> int:
        norm = self.norm.parameters if self.norm else 0
        return (self.vocab + self.positions) * self.hidden + norm + self.vectors


@dataclass(frozen=True)
class HeadSpec(Part):
    title = "head"
    hidden: int
    vocab: int
    norm: NormSpec | None
    tied: bool  # its matrix is the embedding's
    merge: ProjectionsSpec | None = None  # of several residual streams into one

    @property
    def parameters(self) -> int:
        before = sum(part.parameters for part in (self.merge, self.norm) if part)
        return before + (not self.tied) * self.vocab * self.hidden
