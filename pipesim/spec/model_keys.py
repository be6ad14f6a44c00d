"""The keys that describe a decoder-only model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from pipesim.errors import shown
from pipesim.model.parts import KeySource
from pipesim.spec import values
from pipesim.spec.section import Section
from pipesim.spec.values import Count, CountOrZero, Flag, Text, one_of, whole_between

MAX_LAYERS = 4096
SYMBOLS = {
    "*": "attention",
    "M": "Mamba-2",
    "G": "gated delta net",
    "C": "short convolution",
    "-": "dense MLP",
    "E": "experts",
}
_LEGEND = ", ".join(f"{symbol} {name}" for symbol, name in SYMBOLS.items())


def read_pattern(value: object) -> str:
    pattern = "".join(value.split()).upper() if isinstance(value, str) else ""
    if not pattern or set(pattern) - SYMBOLS.keys():
        raise ValueError(f"expected a string of symbols ({_LEGEND}), not {shown(value)}")
    if len(pattern) > MAX_LAYERS:
        raise ValueError(f"has {len(pattern):,} symbols, past the limit of {MAX_LAYERS:,}")
    return pattern


def _layer_numbers(value: Any) -> tuple[int, ...]:
    listed = value if values.is_list(value) else [value]
    return values.each(listed, lambda number: values.whole(number, 0, MAX_LAYERS - 1))


# Far above any real model, and low enough that products of them stay within 64-bit integers.
_Width = Annotated[int, whole_between(1, 2**20)]
_WidthOrZero = Annotated[int, whole_between(0, 2**20)]
_Heads = Annotated[int, whole_between(1, 2**14)]
_Experts = Annotated[int, whole_between(0, 2**16)]
_Few = Annotated[int, whole_between(1, 64)]
_FewOrZero = Annotated[int, whole_between(0, 64)]
_Pattern = Annotated[str, PlainValidator(read_pattern, json_schema_input_type=str)]
_Layers = Annotated[
    tuple[int, ...], PlainValidator(_layer_numbers, json_schema_input_type=list[int])
]
_Keys = Annotated[KeySource, one_of("own", "shared", "earlier")]
_Index = Annotated[Literal["own", "earlier", "none"], one_of("own", "earlier", "none")]


class LatentAttention(Section):
    """DeepSeek's low-rank queries, keys and values. `head_dim` is the part without rotation."""

    query_rank: _WidthOrZero = Field(0, description="0 for a full-rank query projection")
    kv_rank: _Width = Field(examples=[512])
    rope_dim: _Width = Field(examples=[64])
    value_dim: _Width = Field(examples=[128])


class CompressedAttention(Section):
    """DeepSeek-V4's attention, in which one head is both key and value."""

    query_rank: _Width = Field(examples=[1024])
    output_groups: _Heads = Field(examples=[8])
    output_rank: _Width = Field(examples=[1024])
    stride: CountOrZero = Field(0, description="tokens pooled into a key beyond the window")


class Indexer(Section):
    """Sparse attention: a few narrow heads pick the keys that each query attends to."""

    heads: _Heads = Field(examples=[64])
    head_dim: _Width = Field(examples=[128])
    top_k: Count = Field(examples=[2048], description="keys picked for a query")
    stride: Count = Field(1, description="tokens pooled into one of the keys that it scores")


class Mamba(Section):
    heads: _Heads | None = Field(None, description="default: 2 × hidden / head_dim")
    head_dim: _Width = 64
    state: _Width = 128
    groups: _Heads = Field(8, description="of heads that share the state's input and output maps")
    conv_taps: _Few = 4
    norm: Flag = Field(True, description="a gated norm before the output projection")


class DeltaNet(Section):
    key_heads: _Heads = 16
    key_dim: _Width = 128
    value_heads: _Heads = 32
    value_dim: _Width = 128
    conv_taps: _Few = 4
    channel_decay: Flag = Field(False, description="Kimi's decay by channel and low-rank gates")


class ResidualStreams(Section):
    """Hyper-connections: several hidden states, mixed before and after each block."""

    count: Annotated[int, whole_between(2, 64)] = Field(examples=[4])
    rank: _WidthOrZero = Field(0, description="of mixers that replace the norms; 0 for DeepSeek's")


class LayerChange(Section):
    """What the listed layers have in place of the model's own keys."""

    layers: _Layers = Field(examples=[[3, 7]], description="numbered from 0")
    sliding_window: CountOrZero | None = Field(None, description="0 for none")
    kv_heads: _Heads | None = None
    head_dim: _Width | None = None
    attention_sinks: Flag | None = None
    ffn_hidden: _Width | None = None
    dense: Flag | None = Field(None, description="a dense MLP in place of the experts")
    keys: _Keys | None = Field(None, description="shared: also values; earlier: another layer's")
    index: _Index | None = Field(None, description="earlier: reuse another layer's picks")
    stride: CountOrZero | None = Field(None, description="of compressed_attention")


class ModelKeys(Section):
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
    shared_ffn_hidden: _Width | None = Field(None, description="default: expert_ffn_hidden")
    shared_expert_gate: Flag = Field(False, description="a learned weight on the shared experts")
    dense_layers: CountOrZero = Field(0, description="leading layers without experts")
    expert_latent: _Width | None = Field(None, description="routed experts' width, if not hidden")
    expert_groups: Count = Field(1, description="equal groups of consecutive experts")
    top_groups: Count | None = Field(None, description="groups that a token may pick from")
    router_bias: Flag = Field(False, description="one more learned number for each expert")
    zero_experts: _Experts = Field(0, description="choices of the router that compute nothing")

    latent_attention: LatentAttention | None = None
    compressed_attention: CompressedAttention | None = None
    indexer: Indexer | None = None
    sliding_window: Count | None = Field(None, description="tokens that a query attends to")
    full_attention_every: Count | None = Field(None, description="every nth layer has no window")
    chunked_window: Flag = Field(False, description="the window is a fixed chunk, as in Llama 4")
    value_dim: _Width | None = Field(None, description="default: head_dim")
    attention_gate: Flag = Field(False, description="a projection gates attention's output")
    attention_sinks: Flag = Field(False, description="a learned logit for each head")

    layer_pattern: _Pattern | None = Field(None, description=f"one block a layer: {_LEGEND}")
    layer_blocks: _Pattern | None = Field(None, description="all the blocks of each layer, as M*-")
    layer_changes: tuple[LayerChange, ...] = ()
    mamba: Mamba | None = None
    delta_net: DeltaNet | None = None
    conv_taps: _Few | None = Field(None, description="of a short convolution; default 3")
    residual_streams: ResidualStreams | None = None
    layer_embedding: _Width | None = Field(None, description="width of each layer's own embedding")

    mtp_layers: _FewOrZero = Field(0, description="depths of multi-token prediction")
    mtp_tied: Flag = Field(False, description="all depths share one layer's weights")
    published_mtp_layers: _FewOrZero = Field(0, description="only for a note, if they are left out")

    norm: Annotated[Literal["rms", "layer"], one_of("rms", "layer")] = "rms"
    norms_per_layer: Annotated[int, whole_between(1, 16)] = 2
    qk_norm: Flag = False
    qk_norm_across_heads: Flag = Field(False, description="one norm spans all the heads")
    qkv_bias: Flag = False
    attention_output_bias: Flag = False
    mlp_bias: Flag = False
    activation_parameters: _FewOrZero = Field(0, description="learned numbers in an activation")
    learned_positions: CountOrZero = Field(0, description="rows of a position embedding")
    embedding_norm: Flag = False

    @classmethod
    def expand(cls, settings: object) -> object:
        """A pattern gives the number of layers. Other experts than a preset's have no groups."""
        settings = super().expand(settings)
        if not isinstance(settings, Mapping):
            return settings
        implied: dict[str, object] = {}
        if isinstance(pattern := settings.get("layer_pattern"), str):
            implied["layers"] = min(max(1, len("".join(pattern.split()))), MAX_LAYERS)
        if "preset" in settings and settings.keys() & {"experts", "top_k"}:
            implied |= {"expert_groups": 1, "top_groups": None}
        return implied | dict(settings)
