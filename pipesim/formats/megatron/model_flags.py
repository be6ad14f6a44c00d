"""The flags that give a model and its split. False and None stand for a flag that is left out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipesim.formats.megatron.layout import split_flags
from pipesim.formats.megatron.model import MODEL_ROWS, NESTED_ROWS
from pipesim.formats.megatron.pattern import format_hybrid, format_marks
from pipesim.formats.rows import written
from pipesim.frameworks.megatron_techniques import is_hybrid
from pipesim.model.layers import LayerSpec
from pipesim.model.mixers import DeltaNetSpec, MambaSpec
from pipesim.model.parts import Attending, AttentionSpec, MlpSpec, MoeSpec
from pipesim.spec.job import Workload
from pipesim.spec.model import Model

_SYMBOLS = {MambaSpec: "M", AttentionSpec: "*", MlpSpec: "-", MoeSpec: "E"}


def blocks_per_layer(work: Workload) -> int:
    """How many of pipesim's layers make one of Megatron's."""
    return 2 if work.model.layer_pattern and not is_hybrid(work) else 1


def model_flags(work: Workload, ranks: int, keys: Mapping[str, Any]) -> dict[str, object]:
    model, each = work.model, blocks_per_layer(work)
    latent = model.latent_attention
    is_grouped = model.kv_heads != model.heads and not latent
    has_own_head_dim = model.head_dim * model.heads != model.hidden
    flags: dict[str, object] = {
        "num_layers": model.layers // each,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn_hidden,
        "num_attention_heads": model.heads,
        "group_query_attention": is_grouped,
        "num_query_groups": is_grouped and model.kv_heads,
        "kv_channels": has_own_head_dim and not latent and model.head_dim,
        "vocab_size": model.vocab,
        "max_position_embeddings": model.learned_positions or work.seq_len,
        "position_embedding_type": "learned_absolute" if model.learned_positions else "rope",
        "normalization": "RMSNorm" if model.norm == "rms" else "LayerNorm",
        "swiglu": model.gated_mlp,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "disable_bias_linear": not model.mlp_bias,
        "add_qkv_bias": model.qkv_bias and not model.mlp_bias,
        "qk_layernorm": model.qk_norm or bool(latent),
        "softmax_type": model.attention_sinks and "learnable",
        "multi_latent_attention": bool(latent),
        "qk_head_dim": latent and model.head_dim,
        "no_rope_fusion": bool(model.indexer),
        "enable_mhc_connections": bool(model.residual_streams),
        "mtp_num_layers": model.mtp_layers,
    }
    for key, rows in NESTED_ROWS.items():
        if nested := getattr(model, key):
            flags |= written(rows, dict(nested))
    layers = [model.spec.layers[n : n + each] for n in range(0, model.layers, each)]
    flags |= _window_flags(model, layers) | _expert_flags(model) | written(MODEL_ROWS, keys)
    if is_hybrid(work):
        predictions = [_symbols(layer) for layer in model.spec.predictions]
        symbols = "".join(map(_symbols, model.spec.layers))
        pattern = format_hybrid(symbols, work.layers_per_stage, predictions)
        return flags | {"hybrid_layer_pattern": pattern}
    linear, routed = (_marks(layers, kind) for kind in (DeltaNetSpec, MoeSpec))
    counts = [count // each for count in work.layers_per_stage]
    return flags | {
        "experimental_attention_variant": "gated_delta_net"
        if any(linear)
        else model.indexer and "dsa",
        "linear_attention_freq": any(linear) and format_marks(linear),
        "moe_layer_freq": model.experts and not all(routed) and format_marks(routed),
        **split_flags(counts, ranks, model.mtp_layers),
    }


def _marks(layers: list[tuple[LayerSpec, ...]], kind: type) -> list[bool]:
    return [any(isinstance(p, kind) for one in blocks for p in one.parts) for blocks in layers]


def _symbols(layer: LayerSpec) -> str:
    def symbol(part: object) -> str:
        if isinstance(part, DeltaNetSpec):
            return "K" if part.channel_decay else "G"
        if isinstance(part, Attending) and not isinstance(part, AttentionSpec):
            return "D" if part.picked else "+"
        return _SYMBOLS.get(type(part), "")

    return "".join(map(symbol, layer.parts))


def _window_flags(model: Model, layers: list[tuple[LayerSpec, ...]]) -> dict[str, object]:
    if not model.sliding_window:
        return {}
    full = [
        any(isinstance(p, Attending) and not p.window for one in blocks for p in one.parts)
        for blocks in layers
    ]
    is_periodic = not model.layer_pattern and not model.layer_changes
    listed = any(full) and format_marks([not is_full for is_full in full])
    return {
        "window_size": f"{model.sliding_window - 1},0",
        "window_attn_skip_freq": model.full_attention_every if is_periodic else listed,
    }


def _expert_flags(model: Model) -> dict[str, object]:
    width = model.shared_ffn_hidden or model.expert_ffn_hidden
    return {
        "num_experts": model.experts,
        "moe_router_pre_softmax": model.experts and model.top_k == 1,  # or Megatron refuses it
        "moe_shared_expert_intermediate_size": model.shared_experts * width,
    }
