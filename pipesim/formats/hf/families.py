"""Every family that pipesim reads, with those whose layers differ among themselves.

The defaults of their configs are in data/hf-defaults.json, from the classes of transformers 5.27.
"""

from __future__ import annotations

from pipesim.formats.hf import special
from pipesim.formats.hf.classic import (
    ANY,
    ATTENTION_BIAS,
    CLASSIC,
    EXPERTS,
    GATED,
    LATENT_EXPERTS,
    NARROW_EXPERTS,
    SHARED_EXPERTS,
    WINDOW,
)
from pipesim.formats.hf.family import Family, Rule
from pipesim.formats.hf.layers import dense_by_type, hybrid, listed, wide_shared
from pipesim.formats.keys import Keys


def _nested(outer: str, **rules: Rule) -> dict[str, Rule]:
    return {f"{outer}.{key}": rule for key, rule in rules.items()}


def _at_interval(layer: int, config: Keys) -> bool:
    return (layer + 1) % config.whole("full_attention_interval", 4) == 0


def _kimi_attends(layer: int, config: Keys) -> bool:
    full = listed(config, "linear_attn_config.full_attn_layers")
    return layer + 1 in full if full else layer > 0 and layer % 4 == 0


def _lfm_attends(layer: int, config: Keys) -> bool:
    return (full := listed(config, "full_attn_idxs")) is None or layer in full


_PLAIN = GATED.like(reads=ATTENTION_BIAS)
_NORMED = _PLAIN.like(qk_norm=True)
_OLMO = _NORMED.like(qk_norm_across_heads=True)
_DEEPSEEK = LATENT_EXPERTS.limited(attention_bias=False, mlp_bias=False).then(dense_by_type)
_INDEXER = _nested("indexer", heads="index_n_heads", head_dim="index_head_dim", top_k="index_topk")
_DELTA_NET = _nested(
    "delta_net",
    key_heads="linear_num_key_heads",
    key_dim="linear_key_head_dim",
    value_heads="linear_num_value_heads",
    value_dim="linear_value_head_dim",
    conv_taps="linear_conv_kernel_dim",
)
_KIMI_HEADS = "linear_attn_config.num_heads|linear_num_heads"
_KIMI_DIM = "linear_attn_config.head_dim|linear_head_dim"
_MAMBA = _nested(
    "mamba",
    heads="mamba_num_heads|mamba_n_heads",
    head_dim=special.mamba_head_dim,
    state="ssm_state_size|mamba_d_state",
    groups="mamba_n_groups|n_groups",
    conv_taps="mamba_d_conv|conv_kernel",
)
_MAMBA_ONLY = {"mamba_proj_bias": False, "mamba_conv_bias": True}
_QWEN_LINEAR = _NORMED.like(reads=_DELTA_NET, attention_gate=True)
_QWEN_EXPERTS = NARROW_EXPERTS | {"shared_ffn_hidden": "shared_expert_intermediate_size"}
_QWEN_LINEAR_MOE = _QWEN_LINEAR.like(reads=_QWEN_EXPERTS, shared_expert_gate=True).then(wide_shared)
_QWEN4 = _nested(
    "indexer",
    heads="indexer_n_heads",
    head_dim="indexer_head_dim",
    top_k="indexer_budget",
    stride="indexer_compress_ratio",
) | _nested("residual_streams", count="hc_count", rank="hc_lowrank")
_AS_DELTA_NETS = hybrid("G", _at_interval)

FAMILIES: dict[str, Family] = CLASSIC | {
    "afmoe": _NORMED.like(
        reads=SHARED_EXPERTS
        | WINDOW
        | {
            "dense_layers": "num_dense_layers",
            "full_attention_every": "global_attn_every_n_layers",
        },
        attention_gate=True,
        norms_per_layer=4,
        router_bias=True,
    ),
    "apertus": _NORMED.like(gated_mlp=False, activation_parameters=2),
    "cohere2": _PLAIN.like(reads=WINDOW, full_attention_every=4, norms_per_layer=1),
    "deepseek_v32": _DEEPSEEK.like(reads=_INDEXER),
    "deepseek_v4": ANY.like(
        reads=NARROW_EXPERTS
        | WINDOW
        | _INDEXER
        | {"head_dim": "head_dim", "residual_streams.count": "hc_mult"}
        | _nested(
            "compressed_attention",
            query_rank="q_lora_rank",
            output_groups="o_groups",
            output_rank="o_lora_rank",
        ),
        gated_mlp=True,
        shared_experts=1,
        attention_sinks=True,
    ).then(special.compressors),
    "ernie4_5_moe": GATED.like(reads=SHARED_EXPERTS, router_bias=True)
    .limited(use_bias=False)
    .then(special.ernie_experts),
    "exaone4": GATED.like(reads=WINDOW, full_attention_every=4, qk_norm=True),
    "falcon_h1": _PLAIN.like(
        reads=_MAMBA | {"mamba.norm": lambda config: config.flag("mamba_rms_norm")},
        layer_blocks="M*-",
    ).limited(mlp_bias=False, projectors_bias=False, **_MAMBA_ONLY),
    "gemma4_text": _NORMED.like(
        reads=NARROW_EXPERTS | WINDOW | {"layer_embedding": "hidden_size_per_layer_input"},
        full_attention_every=6,
    ).then(special.gemma4_layers),
    "glm4_moe_lite": _DEEPSEEK.like(dense_layers=1),
    "glm_moe_dsa": _DEEPSEEK.like(reads=_INDEXER).then(special.shared_indexers),
    "gpt_oss": _PLAIN.like(
        reads=EXPERTS | WINDOW,
        full_attention_every=2,
        attention_sinks=True,
        mlp_bias=True,
        router_bias=True,
    ),
    "granitemoehybrid": _PLAIN.like(reads=EXPERTS | _MAMBA)
    .limited(**_MAMBA_ONLY)
    .then(special.granite_shared, hybrid("M", lambda layer, config: False)),
    "hunyuan_v1_moe": _NORMED.like(reads=EXPERTS, shared_experts=1),
    "hy_v3": _NORMED.like(reads=SHARED_EXPERTS, dense_layers=1).then(dense_by_type),
    "kimi_linear": _DEEPSEEK.like(
        reads=_nested(
            "delta_net",
            key_heads=_KIMI_HEADS,
            value_heads=_KIMI_HEADS,
            key_dim=_KIMI_DIM,
            value_dim=_KIMI_DIM,
            conv_taps="linear_attn_config.short_conv_kernel_size|linear_conv_kernel_dim",
            channel_decay=lambda config: True,
        ),
        dense_layers=1,
    ).then(hybrid("G", _kimi_attends)),
    "lfm2": GATED.like(
        reads={"ffn_hidden": special.lfm_width, "conv_taps": "conv_l_cache"}, qk_norm=True
    )
    .limited(conv_bias=False)
    .then(hybrid("C", _lfm_attends)),
    "llama4_text": _PLAIN.like(
        reads=EXPERTS
        | {"ffn_hidden": "intermediate_size_mlp", "expert_ffn_hidden": "intermediate_size"}
        | {
            "sliding_window": "attention_chunk_size",
            "full_attention_every": "no_rope_layer_interval",
        },
        shared_experts=1,
        chunked_window=True,
    ).then(special.llama4_experts),
    "longcat_flash": _DEEPSEEK.like(
        reads={"layers": "num_layers", "ffn_hidden": "ffn_hidden_size"}
        | {"expert_ffn_hidden": "expert_ffn_hidden_size", "zero_experts": "zero_expert_num"},
        layer_blocks="*-E*-",
        norms_per_layer=4,
    ),
    "mimo_v2_flash": _PLAIN.like(
        reads=SHARED_EXPERTS | WINDOW | {"value_dim": "v_head_dim"}, dense_layers=1
    ).then(dense_by_type, special.mimo_windows),
    "minimax_m2": GATED.like(reads=EXPERTS, qk_norm=True, qk_norm_across_heads=True),
    "mistral4": _DEEPSEEK,
    "nemotron_h": GATED.like(
        reads=SHARED_EXPERTS
        | _MAMBA
        | {
            "shared_ffn_hidden": "moe_shared_expert_intermediate_size",
            "expert_latent": "moe_latent_size",
        },
        gated_mlp=False,
    )
    .limited(use_bias=False, mlp_bias=False, use_conv_bias=True)
    .then(wide_shared, special.nemotron_pattern),
    "olmo2": _OLMO,
    "olmo3": _OLMO.like(reads=WINDOW, full_attention_every=4),
    "olmo_hybrid": _OLMO.like(reads=_DELTA_NET).then(special.olmo_delta_net, _AS_DELTA_NETS),
    "olmoe": _OLMO.like(reads=EXPERTS),
    "qwen3_5_moe_text": _QWEN_LINEAR_MOE.then(_AS_DELTA_NETS),
    "qwen3_5_text": _QWEN_LINEAR.then(_AS_DELTA_NETS),
    "qwen3_next": _QWEN_LINEAR_MOE.then(special.qwen_dense_layers, _AS_DELTA_NETS),
    "qwen4_moe_text": _QWEN_LINEAR_MOE.like(reads=_QWEN4)
    .limited(ple_layer_ids=[])
    .then(_AS_DELTA_NETS),
    "qwen4_text": _QWEN_LINEAR.like(reads=_QWEN4).then(_AS_DELTA_NETS),
    "seed_oss": GATED.like(
        reads={
            "qkv_bias": "attention_bias",
            "attention_output_bias": "attention_out_bias",
            "mlp_bias": "mlp_bias",
        }
    ),
}

# Other names for a family's layers. Their defaults differ, so a config must state its sizes.
SAME_LAYERS = {
    "kimi_k2": "deepseek_v3",
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), "qwen2"),
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
    "glm4v_moe_text": "glm4_moe",
}
