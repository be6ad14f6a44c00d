"""How each family of Hugging Face models spells its shape, and what it leaves unsaid.

The defaults are those of the config classes in transformers 5. A family reads only the keys that
its class honours: Qwen2 has biases on its queries whatever `attention_bias` says.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipesim.formats.keys import Keys

Rule = str | Callable[[Keys], Any]  # a key of the config, or a function of several
SIZES = ("layers", "hidden", "heads", "vocab")
LATENT = ("query_rank", "kv_rank", "rope_dim", "value_dim")


@dataclass(frozen=True)
class Family:
    """`rules` and `defaults` go by the fields of `Model` and `LatentAttention`.

    `only` has the keys whose other values give an architecture that pipesim cannot describe.
    """

    rules: Mapping[str, Rule]
    defaults: Mapping[str, Any]
    only: Mapping[str, Any] = field(default_factory=dict)

    def like(self, *sizes: int, reads: Mapping[str, Rule] | None = None, **defaults: Any) -> Family:
        """A relative, with its own default sizes, further rules and other defaults."""
        defaults |= dict(zip((*SIZES, "ffn_hidden"), sizes, strict=False))
        return Family({**self.rules, **(reads or {})}, {**self.defaults, **defaults}, self.only)

    def limited(self, **only: Any) -> Family:
        return Family(self.rules, self.defaults, {**self.only, **only})


def _biases(key: str, *fields: str) -> dict[str, Rule]:
    return dict.fromkeys(fields or ("qkv_bias", "attention_output_bias", "mlp_bias"), key)


def _qwen_window(config: Keys) -> int | None:
    """Only layers from `max_window_layers` on have the window; some of them count as none."""
    everywhere = config.flag("use_sliding_window") and not config.whole("max_window_layers", 28, 0)
    return config.whole("sliding_window", 4096) if everywhere else None


def _qwen_shared_experts(config: Keys) -> int:
    """One wide shared expert, counted as several of the routed experts' width."""
    key, routed = "shared_expert_intermediate_size", config.whole("moe_intermediate_size", 1408)
    count, rest = divmod(config.whole(key, 5632, 0), routed)
    if rest:
        raise config.error(key, f"pipesim needs a multiple of moe_intermediate_size, {routed}")
    return count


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


_ATTENTION_BIAS = _biases("attention_bias", "qkv_bias", "attention_output_bias")
_WINDOW = {"sliding_window": "sliding_window"}
_ANY = Family(
    {
        "layers": "num_hidden_layers|n_layer",
        "hidden": "hidden_size|n_embd|n_embed",
        "heads": "num_attention_heads|n_head",
        "vocab": "vocab_size",
        "tied_embeddings": "tie_word_embeddings",
    },
    {},
)
_GPT = _ANY.like(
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
_GATED = _ANY.like(reads=_GROUPED, gated_mlp=True)
_LLAMA = _GATED.like(32, 4096, 32, 32000, 11008, reads=_ATTENTION_BIAS | {"mlp_bias": "mlp_bias"})
_MISTRAL = _GATED.like(32, 4096, 32, 32000, 14336, reads=_WINDOW, kv_heads=8)
_QWEN = _GATED.like(
    32, 4096, 32, 151936, 22016, reads={"sliding_window": _qwen_window}, kv_heads=32
)
_GEMMA = _GATED.like(reads=_ATTENTION_BIAS, head_dim=256, tied_embeddings=True)
_GEMMA2 = _GEMMA.like(
    *(26, 2304, 8, 256000, 9216),
    reads=_WINDOW,
    kv_heads=4,
    norms_per_layer=4,
    sliding_window=4096,
    full_attention_every=2,
)
_GLM = _GATED.like(
    *(40, 4096, 32, 151552, 13696),
    reads={"qkv_bias": "attention_bias"},
    kv_heads=2,
    head_dim=128,
    qkv_bias=True,
)
_EXPERTS = {
    "experts": "n_routed_experts|num_experts|num_local_experts",
    "top_k": "num_experts_per_tok",
}
_NARROW_EXPERTS = _EXPERTS | {"expert_ffn_hidden": "moe_intermediate_size"}
_SHARED_EXPERTS = _NARROW_EXPERTS | {
    "shared_experts": "n_shared_experts",
    "dense_layers": "first_k_dense_replace",
}
_QWEN_MOE = _QWEN.like(reads=_NARROW_EXPERTS).limited(decoder_sparse_step=1, mlp_only_layers=[])
_DEEPSEEK = _ANY.like(
    reads=_SHARED_EXPERTS
    | {"ffn_hidden": "intermediate_size", "head_dim": "qk_nope_head_dim"}
    | {"query_rank": "q_lora_rank", "kv_rank": "kv_lora_rank"}
    | {"rope_dim": "qk_rope_head_dim", "value_dim": "v_head_dim"},
    gated_mlp=True,
    head_dim=128,
    query_rank=1536,
    kv_rank=512,
    rope_dim=64,
    value_dim=128,
).limited(moe_layer_freq=1, attention_bias=False, mlp_bias=False)

FAMILIES: dict[str, Family] = {
    "bloom": _GPT.like(2, 64, 8, 250880, embedding_norm=True),
    "cohere": _GATED.like(
        *(40, 8192, 64, 256000, 22528),
        reads=_ATTENTION_BIAS,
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
    "falcon": _ANY.like(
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
    "glm4_moe": _GATED.like(
        *(46, 4096, 96, 151552, 10944),
        reads=_SHARED_EXPERTS | {"qkv_bias": "attention_bias", "qk_norm": "use_qk_norm"},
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
        reads=_ATTENTION_BIAS | {"ffn_hidden": "intermediate_size"},
        tied_embeddings=False,
    ),
    "granite": _LLAMA,
    "granitemoe": _LLAMA.like(reads=_EXPERTS, experts=8, top_k=2).limited(mlp_bias=False),
    "llama": _LLAMA,
    "ministral3": _MISTRAL.like(34, 4096, 32, 131072, head_dim=128),
    "mistral": _MISTRAL.like(sliding_window=4096),
    "mixtral": _MISTRAL.like(reads=_EXPERTS, experts=8, top_k=2),
    "opt": _GPT.like(
        *(12, 768, 12, 50272, 3072),
        reads=_biases("enable_bias")
        | {"ffn_hidden": "ffn_dim", "learned_positions": _opt_positions},
    ).limited(
        do_layer_norm_before=True,
        _remove_final_layer_norm=False,
        layer_norm_elementwise_affine=True,
    ),
    "phi3": _GATED.like(32, 3072, 32, 32064, 8192, reads=_WINDOW),
    "qwen2": _QWEN.like(qkv_bias=True),
    "qwen2_moe": _QWEN_MOE.like(
        *(24, 2048, 16, 151936, 5632),
        reads={"qkv_bias": "qkv_bias", "shared_experts": _qwen_shared_experts},
        kv_heads=16,
        qkv_bias=True,
        experts=60,
        top_k=4,
        expert_ffn_hidden=1408,
        shared_expert_gate=True,
    ),
    "qwen3": _QWEN.like(reads=_ATTENTION_BIAS, head_dim=128, qk_norm=True),
    "qwen3_moe": _QWEN_MOE.like(
        *(24, 2048, 32, 151936, 6144),
        reads=_ATTENTION_BIAS,
        kv_heads=4,
        qk_norm=True,
        experts=128,
        top_k=8,
        expert_ffn_hidden=768,
    ),
    "smollm3": _LLAMA.like(36, 2048, 16, 128256, kv_heads=4, tied_embeddings=True),
    "starcoder2": _GPT.like(
        30, 3072, 24, 49152, 12288, reads=_GROUPED | _WINDOW | _biases("use_bias"), kv_heads=2
    ),
}

# Other names for a family's layers. Their defaults differ, so a config must state its sizes.
SAME_LAYERS = {
    "kimi_k2": "deepseek_v3",
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), "qwen2"),
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
