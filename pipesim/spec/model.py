"""The shape of a decoder-only transformer, and the parameters that follow from it."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipesim.errors import InputError
from pipesim.spec.section import Section
from pipesim.spec.values import Count, CountOrZero, Flag, Text, one_of, whole_between

MAX_LAYERS = 4096
MAX_PARAMETERS = 10**15

# Far above any real model, and low enough that products of them stay within 64-bit integers.
_Width = Annotated[int, whole_between(1, 2**20)]
_Heads = Annotated[int, whole_between(1, 2**14)]
_Experts = Annotated[int, whole_between(0, 2**16)]


class LatentAttention(Section):
    """DeepSeek's low-rank queries, keys and values. `head_dim` is the part without rotation."""

    query_rank: Annotated[int, whole_between(0, 2**20)] = Field(
        0, description="0 for a full-rank query projection"
    )
    kv_rank: _Width = Field(examples=[512])
    rope_dim: _Width = Field(examples=[64])
    value_dim: _Width = Field(examples=[128])


class Model(Section):
    preset_folder = "models"

    name: Text | None = None
    source: str | None = Field(None, description="where the figures come from")
    layers: Annotated[int, whole_between(1, MAX_LAYERS)] = Field(examples=[32])
    hidden: _Width = Field(examples=[4096])
    heads: _Heads = Field(examples=[32])
    vocab: Count = Field(examples=[128256])
    kv_heads: _Heads = Field(0, description="default: heads")
    head_dim: _Width = Field(0, description="default: hidden / heads")
    ffn_hidden: _Width = Field(0, description="default: 4 × hidden")
    gated_mlp: Flag = False
    tied_embeddings: Flag = False

    experts: _Experts = Field(0, description="routed experts per layer; 0 for a dense model")
    top_k: Count = Field(0, description="experts per token; default 2")
    expert_ffn_hidden: _Width = Field(0, description="default: ffn_hidden")
    shared_experts: _Experts = 0
    shared_expert_gate: Flag = Field(False, description="a learned weight on the shared experts")
    dense_layers: CountOrZero = Field(0, description="leading layers without experts")

    latent_attention: LatentAttention | None = None
    sliding_window: Count | None = Field(None, description="tokens that a query attends to")
    full_attention_every: Count | None = Field(None, description="every nth layer has no window")

    norm: Annotated[Literal["rms", "layer"], one_of("rms", "layer")] = "rms"
    norms_per_layer: Annotated[int, whole_between(1, 8)] = 2
    qk_norm: Flag = False
    qkv_bias: Flag = False
    attention_output_bias: Flag = False
    mlp_bias: Flag = False
    learned_positions: CountOrZero = Field(0, description="rows of a position embedding")
    embedding_norm: Flag = False

    @model_validator(mode="after")
    def _fill_and_check(self) -> Self:
        if not self.head_dim and self.hidden % self.heads:
            fix = f"use hidden: {self.hidden + -self.hidden % self.heads} or give head_dim"
            raise InputError(f"{self.heads} do not divide hidden {self.hidden}; {fix}", key="heads")
        derived = {
            "kv_heads": self.heads,
            "head_dim": self.hidden // self.heads,
            "ffn_hidden": 4 * self.hidden,
            "top_k": min(2, self.experts) or 1,
            "expert_ffn_hidden": self.ffn_hidden or 4 * self.hidden,
        }
        self.__dict__.update({key: getattr(self, key) or value for key, value in derived.items()})
        if self.heads % self.kv_heads:
            problem = f"{self.kv_heads} do not divide {self.heads} heads; use {self.heads} or 1"
            raise InputError(problem, key="kv_heads")
        if self.top_k > max(self.experts, 1):
            problem = f"{self.top_k} is more than the {self.experts} experts; set experts: 8"
            raise InputError(f"{problem} or top_k: 1", key="top_k")
        for key, needed in (
            ("shared_experts", "experts"),
            ("full_attention_every", "sliding_window"),
        ):
            if getattr(self, key) and not getattr(self, needed):
                raise InputError(f"has no effect without {needed}; give that too", key=key)
        if self.parameters > MAX_PARAMETERS:
            raise InputError(
                f"has {self.parameters:.1e} parameters, past the limit of {MAX_PARAMETERS:.0e}; "
                "check hidden, ffn_hidden, experts and vocab"
            )
        return self

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers

    def window(self, layer: int) -> int | None:
        is_full = self.full_attention_every and (layer + 1) % self.full_attention_every == 0
        return None if is_full else self.sliding_window

    @property
    def parameters(self) -> int:
        layers = sum(self.layer_parameters(layer) for layer in range(self.layers))
        head = 0 if self.tied_embeddings else self.vocab * self.hidden
        return self.embedding_parameters + layers + self.norm_parameters + head

    @property
    def embedding_parameters(self) -> int:
        rows = self.vocab + self.learned_positions
        return rows * self.hidden + self.embedding_norm * self.norm_parameters

    @property
    def norm_parameters(self) -> int:
        return self.hidden * (2 if self.norm == "layer" else 1)

    @property
    def attention_parameters(self) -> int:
        if latent := self.latent_attention:
            queries = self.heads * (self.head_dim + latent.rope_dim)
            rank = latent.query_rank
            return (
                ((self.hidden + 1 + queries) * rank if rank else self.hidden * queries)
                + self.hidden * (latent.kv_rank + latent.rope_dim)
                + latent.kv_rank * (1 + self.heads * (self.head_dim + latent.value_dim))
                + self.heads * latent.value_dim * self.hidden
            )
        qkv = (self.heads + 2 * self.kv_heads) * self.head_dim
        output = (self.heads * self.head_dim + self.attention_output_bias) * self.hidden
        return (self.hidden + self.qkv_bias) * qkv + output + self.qk_norm * 2 * self.head_dim

    def mlp_parameters(self, width: int) -> int:
        inputs = (1 + self.gated_mlp) * width
        return (self.hidden + self.mlp_bias) * inputs + (width + self.mlp_bias) * self.hidden

    @property
    def divisible_heads(self) -> int:
        """Those that tensor parallelism must divide. Latent attention has no groups."""
        return self.heads if self.latent_attention else self.kv_heads

    def routed_parameters(self, layer: int) -> int:
        """Those of the layer's routed experts, which expert parallelism divides."""
        return self.has_experts(layer) * self.experts * self.mlp_parameters(self.expert_ffn_hidden)

    def layer_parameters(self, layer: int) -> int:
        common = self.attention_parameters + self.norms_per_layer * self.norm_parameters
        if not self.has_experts(layer):
            return common + self.mlp_parameters(self.ffn_hidden)
        shared = self.shared_experts * self.mlp_parameters(self.expert_ffn_hidden)
        router = (self.experts + self.shared_expert_gate) * self.hidden
        return common + router + shared + self.routed_parameters(layer)
