"""The families whose layers are all alike: how each spells its shape, and what it leaves unsaid.

The defaults are those of the config classes in transformers 5. A family reads only the keys that
its class honours: Qwen2 has biases on its queries whatever `attention_bias` says.
"""

from __future__ import annotations

from typing import Any

from pipesim.formats.hf.family import Family, Rule
from pipesim.formats.hf.layers import wide_shared
from pipesim.formats.keys import Keys


def _biases(key: str, *fields: str) -> dict[str, Rule]:
    return dict.fromkeys(fields or ("qkv_bias", "attention_output_bias", "mlp_bias"), key)


def _qwen_window(config: Keys) -> int | None:
    """Only layers from `max_window_layers` on have the window; some of them count as none."""
    everywhere = config.flag("use_sliding_window") and not config.whole("max_window_layers", 28, 0)
    return config.whole("sliding_window", 4096) if everywhere else None


def _falcon_kv_heads(config: Keys) -> int | None:
    if config.flag("new_decoder_architecture"):
        return config.whole("num_kv_heads", 0) or None
    return 1 if config.flag("multi_query", True) else None


def _falcon_norms(config: Keys) -> int:
    if not config.flag("parallel_attn", True):
        return 2
    return config.whole("num_ln_in_parallel_attn", 1 + config.flag("new_decoder_architecture"))


def _opt_positions(config: Keys) -> int:
    hidden = config.whole("hidden_size", 768)
    if config.whole("word_embed_proj_dim", hidden) != hidden:
        problem = "pipesim has no projection after the embedding; give the model as a mapping"
        raise config.error("word_embed_proj_dim", problem)
    return config.whole("max_position_embeddings", 2048) + 2


ATTENTION_BIAS = _biases("attention_bias", "qkv_bias", "attention_output_bias")
WINDOW = {"sliding_window": "sliding_window"}
ANY = Family(
    {
        "layers": "num_hidden_layers|n_layer",
        "hidden": "hidden_size|n_embd|n_embed",
        "heads": "num_attention_heads|n_head",
        "vocab": "vocab_size",
        "tied_embeddings": "tie_word_embeddings",
        "published_mtp_layers": "num_nextn_predict_layers|num_mtp_layers|mtp_num_hidden_layers",
    },
    {},
)
_GPT = ANY.like(
    norm="layer", tied_embeddings=True, qkv_bias=True, attention_output_bias=True, mlp_bias=True
)
_GPT2 = _GPT.like(
    *(12, 768, 12, 50257),
    reads={"ffn_hidden": "n_inner", "learned_positions": "n_positions"},
    learned_positions=1024,
).limited(add_cross_attention=False)
_GROUPED = {
    "ffn_hidden": "intermediate_size",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}
GATED = ANY.like(reads=_GROUPED, gated_mlp=True)
_LLAMA = GATED.like(32, 4096, 32, 32000, 11008, reads=ATTENTION_BIAS | {"mlp_bias": "mlp_bias"})
_MISTRAL = GATED.like(32, 4096, 32, 32000, 14336, reads=WINDOW, kv_heads=8)
_QWEN = GATED.like(32, 4096, 32, 151936, 22016, reads={"sliding_window": _qwen_window}, kv_heads=32)
_GEMMA = GATED.like(reads=ATTENTION_BIAS, head_dim=256, tied_embeddings=True)
_GEMMA2 = _GEMMA.like(
    *(26, 2304, 8, 256000, 9216),
    reads=WINDOW,
    kv_heads=4,
    norms_per_layer=4,
    sliding_window=4096,
    full_attention_every=2,
)
_GLM = GATED.like(
    *(40, 4096, 32, 151552, 13696),
    reads={"qkv_bias": "attention_bias"},
    kv_heads=2,
    head_dim=128,
    qkv_bias=True,
)
EXPERTS = {
    "experts": "n_routed_experts|num_experts|num_local_experts|moe_num_experts",
    "top_k": "num_experts_per_tok|num_experts_per_token|moe_k|moe_topk|top_k_experts",
}
NARROW_EXPERTS = EXPERTS | {"expert_ffn_hidden": "moe_intermediate_size"}
SHARED_EXPERTS = NARROW_EXPERTS | {
    "shared_experts": "n_shared_experts|num_shared_experts|moe_num_shared_experts",
    "dense_layers": "first_k_dense_replace",
    "expert_groups": "n_group|num_expert_group",
    "top_groups": "topk_group",
}
_QWEN_MOE = _QWEN.like(reads=NARROW_EXPERTS).limited(decoder_sparse_step=1, mlp_only_layers=[])
_LATENT = {
    "latent_attention.query_rank": "q_lora_rank",
    "latent_attention.kv_rank": "kv_lora_rank",
    "latent_attention.rope_dim": "qk_rope_head_dim",
    "latent_attention.value_dim": "v_head_dim",
}
_USUAL_LATENT: dict[str, Any] = dict(zip(_LATENT, (1536, 512, 64, 128), strict=True))
LATENT_EXPERTS = ANY.like(
    reads=SHARED_EXPERTS
    | {"ffn_hidden": "intermediate_size", "head_dim": "qk_nope_head_dim"}
    | _LATENT,
    gated_mlp=True,
)
_DEEPSEEK = LATENT_EXPERTS.like(head_dim=128, **_USUAL_LATENT).limited(
    moe_layer_freq=1, attention_bias=False, mlp_bias=False
)

CLASSIC: dict[str, Family] = {
    "bloom": _GPT.like(2, 64, 8, 250880, embedding_norm=True),
    "cohere": GATED.like(
        *(40, 8192, 64, 256000, 22528),
        reads=ATTENTION_BIAS,
        tied_embeddings=True,
        norms_per_layer=1,
    ).limited(use_qk_norm=False),
    "deepseek_v2": _DEEPSEEK.like(
        32, 4096, 32, 102400, 11008, experts=64, expert_ffn_hidden=1407, shared_experts=2
    ),
    "deepseek_v3": _DEEPSEEK.like(
        *(61, 7168, 128, 129280, 18432),
        experts=256,
        top_k=8,
        expert_ffn_hidden=2048,
        shared_experts=1,
        dense_layers=3,
    ),
    "falcon": ANY.like(
        *(32, 4544, 71, 65024),
        reads=_biases("bias")
        | {"ffn_hidden": "ffn_hidden_size"}
        | {"kv_heads": _falcon_kv_heads, "norms_per_layer": _falcon_norms},
        norm="layer",
        tied_embeddings=True,
    ),
    "gemma": _GEMMA.like(28, 3072, 16, 256000, 24576, kv_heads=16),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2.like(
        reads={"full_attention_every": "sliding_window_pattern|_sliding_window_pattern"},
        vocab=262208,
        qk_norm=True,
        full_attention_every=6,
    ),
    "glm": _GLM,
    "glm4": _GLM.like(norms_per_layer=4),
    "glm4_moe": GATED.like(
        *(46, 4096, 96, 151552, 10944),
        reads=SHARED_EXPERTS | {"qkv_bias": "attention_bias", "qk_norm": "use_qk_norm"},
        kv_heads=8,
        experts=128,
        top_k=8,
        expert_ffn_hidden=1408,
        shared_experts=1,
        dense_layers=1,
    ),
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2.like(
        reads={"kv_heads": lambda config: 1 if config.flag("multi_query", True) else None}
    ),
    "gpt_neox": _GPT.like(
        *(44, 6144, 64, 50432, 24576),
        reads=ATTENTION_BIAS | {"ffn_hidden": "intermediate_size"},
        tied_embeddings=False,
    ),
    "granite": _LLAMA,
    "granitemoe": _LLAMA.like(reads=EXPERTS, experts=8, top_k=2).limited(mlp_bias=False),
    "llama": _LLAMA,
    "ministral3": _MISTRAL.like(34, 4096, 32, 131072, head_dim=128),
    "mistral": _MISTRAL.like(sliding_window=4096),
    "mixtral": _MISTRAL.like(reads=EXPERTS, experts=8, top_k=2),
    "opt": _GPT.like(
        *(12, 768, 12, 50272, 3072),
        reads=_biases("enable_bias")
        | {"ffn_hidden": "ffn_dim", "learned_positions": _opt_positions},
    ).limited(
        do_layer_norm_before=True,
        _remove_final_layer_norm=False,
        layer_norm_elementwise_affine=True,
    ),
    "phi3": GATED.like(32, 3072, 32, 32064, 8192, reads=WINDOW),
    "qwen2": _QWEN.like(qkv_bias=True),
    "qwen2_moe": _QWEN_MOE.like(
        *(24, 2048, 16, 151936, 5632),
        reads={"qkv_bias": "qkv_bias", "shared_ffn_hidden": "shared_expert_intermediate_size"},
        shared_ffn_hidden=5632,
        kv_heads=16,
        qkv_bias=True,
        experts=60,
        top_k=4,
        expert_ffn_hidden=1408,
        shared_expert_gate=True,
    ).then(wide_shared),
    "qwen3": _QWEN.like(reads=ATTENTION_BIAS, head_dim=128, qk_norm=True),
    "qwen3_moe": _QWEN_MOE.like(
        *(24, 2048, 32, 151936, 6144),
        reads=ATTENTION_BIAS,
        kv_heads=4,
        qk_norm=True,
        experts=128,
        top_k=8,
        expert_ffn_hidden=768,
    ),
    "smollm3": _LLAMA.like(36, 2048, 16, 128256, kv_heads=4, tied_embeddings=True),
    "starcoder2": _GPT.like(
        30, 3072, 24, 49152, 12288, reads=_GROUPED | WINDOW | _biases("use_bias"), kv_heads=2
    ),
}
