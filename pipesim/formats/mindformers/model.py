"""A model's shape from MindFormers' `model_config`, and the keys that give it back.

Its newer classes are those of transformers with further keys, and its legacy ones spell them
differently, so both are read through the Hugging Face families.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pipesim.errors import placed_in, shown
from pipesim.files import is_file, read_text
from pipesim.formats.hf.classic import CLASSIC, SHARED_EXPERTS
from pipesim.formats.hf.family import SIZES, Family, Rule
from pipesim.formats.imported import Undecided
from pipesim.formats.json_text import parse_json
from pipesim.formats.keys import Keys
from pipesim.spec import values
from pipesim.spec.model import Model

_SPELLINGS = {
    "layers": "num_hidden_layers|num_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads|num_heads",
    "vocab": "vocab_size|padded_vocab_size",
    "ffn_hidden": "intermediate_size|ffn_hidden_size",
    "gated_mlp": "gated_linear_unit",
    "tied_embeddings": "tie_word_embeddings",
    "experts": "n_routed_experts|num_experts|num_moe_experts|expert_num",
    "top_k": "num_experts_per_tok|moe_router_topk|num_experts_chosen",
    "expert_ffn_hidden": "moe_intermediate_size|moe_ffn_hidden_size",
    "shared_experts": "n_shared_experts|shared_expert_num",
    "dense_layers": "first_k_dense_replace",
}
_PLAIN_ATTENTION = {
    "kv_heads": "num_key_value_heads|n_kv_heads|multi_query_group_num|num_query_groups",
    "head_dim": "head_dim|kv_channels",
    "qk_norm": "qk_layernorm|use_qk_norm",
    "qkv_bias": "add_qkv_bias|qkv_has_bias|attention_bias",
    "attention_output_bias": "attn_proj_has_bias|out_proj_has_bias",
}
_LEGACY_LLAMA = Family({}, {"layers": 32, "hidden": 4096, "heads": 32, "vocab": 32000})
_UNNAMED = Family({}, {"gated_mlp": True})
_CLASSES = {
    **{name: CLASSIC[name] for name in CLASSIC if name.startswith(("deepseek", "qwen", "glm"))},
    "llamaconfig": _LEGACY_LLAMA.like(gated_mlp=True),
    "mixtralconfig": _LEGACY_LLAMA.like(gated_mlp=True),
    "qwen2config": CLASSIC["qwen2"],
    "gpt2config": Family({}, CLASSIC["gpt2"].defaults)
    .like(reads={"learned_positions": "max_position_embeddings"})
    .limited(expand_ratio=4),
    "telechatconfig": _UNNAMED,
    "chatglm2config": CLASSIC["glm"].like(layers=28, vocab=65024),
    "deepseekv2config": CLASSIC["deepseek_v2"],
    "deepseekv3config": CLASSIC["deepseek_v3"],
    "llama": CLASSIC["llama"],
    "telechat2": _UNNAMED,
    "telechat3": _UNNAMED,
}


def read_model(file: Keys, folder: Path) -> dict[str, Any]:
    own = file.section("model.model_config")
    inherited = {} if "type" in own else _pretrained_config(file, folder, own)
    config = Keys(
        inherited | file.section("moe_config").entries | own.entries, "model.model_config."
    )
    name = config.word("type") or config.word("model_type")
    if name and name not in _CLASSES:
        raise Undecided(f"pipesim does not know the layers of {shown(name)}")
    family = _CLASSES.get(name, _UNNAMED)
    has_latent = "latent_attention.kv_rank" in family.defaults
    is_latent = has_latent or config.flag("multi_latent_attention")
    rules: dict[str, Rule] = {**_SPELLINGS, **({} if is_latent else _PLAIN_ATTENTION)}
    if is_latent and not has_latent:
        family = CLASSIC["deepseek_v3"]
    model = family.like(reads=rules).read(config)
    if lacking := [_SPELLINGS[size].partition("|")[0] for size in SIZES if size not in model]:
        raise Undecided(f"model_config has no {', '.join(lacking)}")
    if name in ("llamaconfig", "mixtralconfig") and "ffn_hidden" not in model:
        model["ffn_hidden"] = _llama_ffn_hidden(config, model["hidden"])
    if model.get("experts", 0) <= 1:
        model = {key: value for key, value in model.items() if key not in SHARED_EXPERTS}
    depths = config.whole("mtp_depth", 0, low=0) or model.pop("published_mtp_layers", 0)
    model |= _stated_switches(config) | {"mtp_layers": depths}
    return {key: model[key] for key in Model.model_fields if model.get(key)}


def _pretrained_config(file: Keys, folder: Path, own: Keys) -> dict[str, Any]:
    """The Hugging Face config that `model_config` changes, if the file names one."""
    if not (name := str(file.get("pretrained_model_dir", ""))):
        return {}
    if is_file(path := folder / name / "config.json"):
        with placed_in(path):
            return Keys(parse_json(read_text(path))).entries
    if "model_type" in own and all(_SPELLINGS[size] in own for size in SIZES):
        return {}
    raise Undecided(f"its pretrained_model_dir, {shown(name)}, is not here")


def _llama_ffn_hidden(config: Keys, hidden: int) -> int:
    """MindFormers adds 0.01 to the multiplier, unlike Meta's code."""
    multiplier = config.read("ffn_dim_multiplier", lambda value: values.number(value, 0, 1000), 0)
    width = int((multiplier + 0.01) * (4 * hidden)) if multiplier else 4 * hidden
    width = int(2 * width / 3)
    return width + -width % config.whole("multiple_of", 256)


def _stated_switches(config: Keys) -> dict[str, Any]:
    model: dict[str, Any] = {}
    if "untie_embeddings_and_output_weights" in config and "tie_word_embeddings" not in config:
        model["tied_embeddings"] = not config.flag("untie_embeddings_and_output_weights")
    if config.flag("add_bias_linear"):
        model |= {"qkv_bias": True, "attention_output_bias": True, "mlp_bias": True}
    if config.word("normalization") == "layernorm" or not config.flag("rmsnorm", True):
        model["norm"] = "layer"
    if config.word("position_embedding_type") == "learned_absolute":
        model["learned_positions"] = config.whole("max_position_embeddings", 0)
    if not config.flag("multi_query_attention", True):
        model["kv_heads"] = None
    if config.flag("post_self_attn_layernorm"):
        model["norms_per_layer"] = 4
    return model


def class_of(model: Model) -> str | None:
    """The MindFormers class with the model's layers, if there is one."""
    if not model.gated_mlp or model.norm != "rms" or model.learned_positions or model.mlp_bias:
        return None
    if model.latent_attention:
        return "deepseek_v3" if model.experts else None
    if model.qk_norm:
        is_plain = not (model.shared_experts or model.dense_layers)
        return ("qwen3_moe" if is_plain else None) if model.experts else "qwen3"
    is_usual = model.head_dim * model.heads == model.hidden and not model.experts
    return "LlamaConfig" if is_usual else None


def model_config(model: Model) -> dict[str, Any]:
    name = class_of(model)
    if name == "LlamaConfig":
        return {
            "type": name,
            "num_layers": model.layers,
            "hidden_size": model.hidden,
            "num_heads": model.heads,
            "n_kv_heads": model.kv_heads,
            "intermediate_size": model.ffn_hidden,
            "vocab_size": model.vocab,
            "qkv_has_bias": model.qkv_bias,
            "attn_proj_has_bias": model.attention_output_bias,
            "tie_word_embeddings": model.tied_embeddings,
        }
    config: dict[str, Any] = {"model_type": name} if name else {}
    config |= {_SPELLINGS[size].partition("|")[0]: getattr(model, size) for size in SIZES}
    config |= {"intermediate_size": model.ffn_hidden, "tie_word_embeddings": model.tied_embeddings}
    config |= _attention_config(model) | {"add_bias_linear": model.mlp_bias}
    if not name:
        config["gated_linear_unit"] = model.gated_mlp
        config["normalization"] = "RMSNorm" if model.norm == "rms" else "LayerNorm"
    if model.learned_positions:
        config["position_embedding_type"] = "learned_absolute"
        config["max_position_embeddings"] = model.learned_positions
    if model.experts or model.latent_attention:
        config["num_experts" if name == "qwen3_moe" else "n_routed_experts"] = model.experts
        config["num_experts_per_tok"] = model.top_k
        config["moe_intermediate_size"] = model.expert_ffn_hidden
        if name != "qwen3_moe":
            config["n_shared_experts"] = model.shared_experts
            config["first_k_dense_replace"] = model.dense_layers
        if model.expert_groups > 1:
            config |= {"n_group": model.expert_groups, "topk_group": model.top_groups}
    return config


def _attention_config(model: Model) -> dict[str, Any]:
    if not (latent := model.latent_attention):
        return {
            "num_key_value_heads": model.kv_heads,
            "head_dim": model.head_dim,
            "qk_layernorm": model.qk_norm,
            "add_qkv_bias": model.qkv_bias,
        }
    return {
        "multi_latent_attention": True,
        "q_lora_rank": latent.query_rank or None,
        "kv_lora_rank": latent.kv_rank,
        "qk_nope_head_dim": model.head_dim,
        "qk_rope_head_dim": latent.rope_dim,
        "v_head_dim": latent.value_dim,
        "num_nextn_predict_layers": model.mtp_layers,
    }
