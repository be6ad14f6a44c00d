"""A model's shape from Megatron's arguments, and the flags that give it back."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pipesim.errors import shown
from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.layout import noop_layers
from pipesim.formats.rows import Row, read_rows, switch, written
from pipesim.spec import values
from pipesim.spec.model import Model
from pipesim.spec.model_keys import MAX_LAYERS

_OTHER_ARCHITECTURES = ("decoder_num_layers", "hybrid_layer_pattern", "hybrid_override_pattern")
_PATTERN_PART = re.compile(r"\[([01](?:,[01])*+)\](?:\*([0-9]{1,4}))?")
_EXPERTS = "model.experts"
_ROWS = (
    Row("model.top_k", "moe_router_topk", 2, needs=_EXPERTS),
    Row("model.expert_ffn_hidden", "moe_ffn_hidden_size|moe_intermediate_size", needs=_EXPERTS),
    switch("model.shared_expert_gate", "moe_shared_expert_gate|shared_expert_gate", None, _EXPERTS),
    Row("model.full_attention_every", "window_attn_skip_freq", needs="model.sliding_window"),
)
_LATENT = "multi_latent_attention|multi_head_latent_attention"
_LATENT_ROWS = (
    Row("query_rank", "q_lora_rank", 0, partial(values.whole, low=0)),
    Row("kv_rank", "kv_lora_rank", 32),
    Row("rope_dim", "qk_pos_emb_head_dim|qk_rope_head_dim", 64),
    Row("value_dim", "v_head_dim", 128),
)


def read_model(imported: Imported, arguments: Arguments) -> None:
    for name in _OTHER_ARCHITECTURES:
        if arguments.given.get(name, ["None"]) != ["None"]:
            raise arguments.error(
                name, "pipesim simulates decoder-only transformers, and no others"
            )

    whole, on = arguments.whole, arguments.switch
    has_biases = partial(on, "add_bias_linear", default=True)
    sizes: dict[str, Callable[[], object]] = {
        "layers": lambda: (
            arguments.required("num_layers|encoder_num_layers") - len(noop_layers(arguments))
        ),
        "hidden": lambda: arguments.required("hidden_size"),
        "heads": lambda: arguments.required("num_attention_heads"),
        "vocab": lambda: _vocab(arguments),
        "kv_heads": lambda: _kv_heads(arguments),
        "head_dim": lambda: (
            whole("qk_head_dim|qk_nope_head_dim", 128) if on(_LATENT) else whole("kv_channels")
        ),
        "ffn_hidden": lambda: _ffn_hidden(imported, arguments),
        "experts": lambda: _experts(arguments),
        "latent_attention": lambda: (
            on(_LATENT) and {r.key: r.read(arguments) for r in _LATENT_ROWS}
        ),
        "sliding_window": lambda: _window(arguments),
        "norm": lambda: "rms" if arguments.word("normalization") == "rmsnorm" else "layer",
        "norms_per_layer": lambda: 4 * on("post_norm"),
        "learned_positions": lambda: _learned_positions(arguments),
    }
    switches: dict[str, Callable[[], object]] = {
        "gated_mlp": lambda: on("swiglu|geglu|quick_geglu|glu_activation"),
        "tied_embeddings": lambda: not on("untie_embeddings_and_output_weights"),
        "qk_norm": lambda: on("qk_layernorm") and not on(_LATENT),
        "qkv_bias": lambda: on("add_qkv_bias") or has_biases(),
        "attention_output_bias": lambda: on("add_dense_bias") or has_biases(),
        "mlp_bias": has_biases,
        "embedding_norm": lambda: on("embed_layernorm"),
    }

    def decide(field: str, read: Callable[[], object]) -> None:
        imported.decide(f"model.{field}", lambda: read() or None, switch=field in switches)

    for field, read in (sizes | switches).items():
        decide(field, read)
    read_rows(imported, arguments, _ROWS)
    if on("deepspeed"):
        decide("top_k", lambda: _experts(arguments) and whole("topk", 1))
    decide("shared_experts", lambda: _experts(arguments) and _shared_experts(imported, arguments))
    decide("dense_layers", lambda: _experts(arguments) and _dense_layers(imported, arguments))


def _vocab(arguments: Arguments) -> int:
    if size := arguments.whole("padded_vocab_size|pad_vocab_size_to|vocab_size"):
        return size
    raise Undecided("the vocabulary size is in the tokenizer, and no --vocab-size repeats it")


def _kv_heads(arguments: Arguments) -> int:
    if arguments.switch("group_query_attention"):
        return arguments.whole("num_query_groups", 1)
    return arguments.whole("num_key_value_heads")  # in Megatron-DeepSpeed


def _ffn_hidden(imported: Imported, arguments: Arguments) -> int:
    if (width := arguments.whole("ffn_hidden_size")) or not arguments.switch("swiglu"):
        return width
    return int(4 * imported.count("model.hidden") * 2 / 3 / 64) * 64


def _experts(arguments: Arguments) -> int:
    experts = arguments.whole("num_experts", low=0)
    return experts if experts > 1 else 0


def _shared_experts(imported: Imported, arguments: Arguments) -> int:
    name = "moe_shared_expert_intermediate_size"
    if not (width := arguments.whole(name)):
        return arguments.whole("n_shared_experts", low=0)
    dense = imported.count("model.ffn_hidden", 4 * imported.count("model.hidden"))
    routed = imported.count("model.expert_ffn_hidden", dense)
    count = max(1, round(width / routed))
    if count * routed != width:
        imported.unmodelled.append(f"{arguments.flag(name)} {width}, taken as {count * routed}")
    return count


def _dense_layers(imported: Imported, arguments: Arguments) -> int:
    if (leading := arguments.whole("first_k_dense_replace", low=-1)) > 0:
        return leading
    layers = imported.count("model.layers")
    if arguments.switch("deepspeed"):
        interval = arguments.whole("expert_interval", 2)
        pattern = [int((layer + 1) % interval == 0) for layer in range(layers)]
    elif arguments.text("moe_layer_freq") in (None, "1", "-1"):  # MindSpeed writes -1 for none
        return 0
    else:
        pattern = arguments.read("moe_layer_freq", lambda text: _pattern(text, layers), [])[:layers]
    if pattern != sorted(pattern):
        imported.unmodelled.append("dense layers between expert layers; all of them are put first")
    return pattern.count(0)


def _pattern(text: str, layers: int) -> list[int]:
    """A period, or a Python expression such as `([0]*3+[1]*58)`, which is not evaluated."""
    if text.isdecimal():
        return [int(layer % values.whole(text) == 0) for layer in range(layers)]
    expression = re.sub(r"\s", "", text).strip("'\"")
    group = re.fullmatch(r"\(*([^()]*)\)(?:\*([0-9]{1,4}))?\)*", expression)
    pattern: list[int] = []
    for part in (group[1] if group else expression).split("+"):
        if not (match := _PATTERN_PART.fullmatch(part)) or len(pattern) > MAX_LAYERS:
            raise ValueError(f"expected a number or a list such as [0]*3+[1]*58, not {shown(text)}")
        pattern += [int(kind) for kind in match[1].split(",")[:layers]] * min(
            int(match[2] or 1), layers
        )
        del pattern[layers + 1 :]
    return pattern * int(group[2] or 1) if group else pattern


def _window(arguments: Arguments) -> int:
    """`--window-size 127,0` counts the tokens to the left of the query."""

    def read(text: str) -> int:
        return values.whole(text.strip("()[]").partition(",")[0], low=-1) + 1

    return arguments.read("window_size", read, 0) or arguments.whole("sliding_window")


def _learned_positions(arguments: Arguments) -> int:
    kind = arguments.word("position_embedding_type", "learned_absolute")
    learns = kind.endswith("absolute") and arguments.switch("add_position_embedding", default=True)
    if not learns or arguments.switch("use_rotary_position_embeddings"):
        return 0
    return arguments.whole("max_position_embeddings")


def model_flags(model: Model, keys: Mapping[str, Any]) -> dict[str, object]:
    """By argument name; False and None stand for a flag that is left out."""
    latent, is_grouped = model.latent_attention, model.kv_heads != model.heads
    has_own_head_dim = model.head_dim * model.heads != model.hidden
    flags: dict[str, object] = {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn_hidden,
        "num_attention_heads": model.heads,
        "group_query_attention": is_grouped,
        "num_query_groups": is_grouped and model.kv_heads,
        "kv_channels": has_own_head_dim and not latent and model.head_dim,
        "vocab_size": model.vocab,
        "max_position_embeddings": model.learned_positions or keys["training.seq_len"],
        "position_embedding_type": "learned_absolute" if model.learned_positions else "rope",
        "normalization": "RMSNorm" if model.norm == "rms" else "LayerNorm",
        "swiglu": model.gated_mlp,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "disable_bias_linear": not model.mlp_bias,
        "add_qkv_bias": model.qkv_bias and not model.mlp_bias,
        "qk_layernorm": model.qk_norm or bool(latent),
        "window_size": model.sliding_window and f"{model.sliding_window - 1},0",
    }
    if latent:
        flags |= {"multi_latent_attention": True, "qk_head_dim": model.head_dim}
        flags |= written(_LATENT_ROWS, dict(latent))
    return flags | (_expert_flags(model) if model.experts else {}) | written(_ROWS, keys)


def _expert_flags(model: Model) -> dict[str, object]:
    dense = min(model.dense_layers, model.layers)
    return {
        "num_experts": model.experts,
        "moe_router_pre_softmax": model.top_k == 1,  # without which Megatron refuses one expert
        "moe_shared_expert_intermediate_size": model.shared_experts * model.expert_ffn_hidden,
        "moe_layer_freq": dense > 0 and f"([0]*{dense}+[1]*{model.layers - dense})",
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": True,
    }
