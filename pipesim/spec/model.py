"""The shape of a decoder-only transformer, as keys, and the layers that they stand for."""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipesim.errors import InputError
from pipesim.model import parts
from pipesim.model.layers import LayerSpec, ModelSpec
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

    @property
    def spec(self) -> ModelSpec:
        return model_spec(self)

    @property
    def parameters(self) -> int:
        return self.spec.parameters

    @property
    def divisible_heads(self) -> int:
        """Those that tensor parallelism must divide. Latent attention has no groups."""
        return self.heads if self.latent_attention else self.kv_heads


@lru_cache(maxsize=64)  # not on the instance, where `model_copy` would copy a stale value
def model_spec(model: Model) -> ModelSpec:
    """The only reader of the keys that say what layer n is."""
    hidden, norm = model.hidden, parts.NormSpec(model.hidden, bias=model.norm == "layer")
    layers = (
        LayerSpec((_attention(model, n), _feed_forward(model, n)), norm, model.norms_per_layer)
        for n in range(model.layers)
    )
    first_norm = norm if model.embedding_norm else None
    embedding = parts.EmbeddingSpec(hidden, model.vocab, model.learned_positions, first_norm)
    head = parts.HeadSpec(hidden, model.vocab, norm, model.tied_embeddings)
    return ModelSpec(embedding, tuple(layers), head)


def _attention(model: Model, layer: int) -> parts.Part:
    is_full = model.full_attention_every and (layer + 1) % model.full_attention_every == 0
    common = {key: getattr(model, key) for key in ("hidden", "heads", "head_dim")} | {
        "window": None if is_full else model.sliding_window,
        "rotary": not model.learned_positions,
        "output_bias": model.attention_output_bias,
    }
    if model.latent_attention:
        return parts.LatentAttentionSpec(**common, **dict(model.latent_attention))
    return parts.AttentionSpec(
        **common, kv_heads=model.kv_heads, qkv_bias=model.qkv_bias, qk_norm=model.qk_norm
    )


def _feed_forward(model: Model, layer: int) -> parts.Part:
    routed = model.experts > 0 and layer >= model.dense_layers
    width = model.expert_ffn_hidden if routed else model.ffn_hidden
    mlp = parts.MlpSpec(model.hidden, width, model.gated_mlp, model.mlp_bias)
    shared = model.shared_experts, model.shared_expert_gate
    return parts.MoeSpec(model.hidden, model.experts, model.top_k, mlp, *shared) if routed else mlp
