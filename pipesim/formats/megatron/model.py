"""A model's shape from Megatron's arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.layout import noop_layers
from pipesim.formats.megatron.pattern import read_hybrid, read_marks
from pipesim.formats.rows import Row, read_rows, switch
from pipesim.spec import values
from pipesim.spec.model_keys import MAX_LAYERS

_EXPERTS = "model.experts"
_or_zero = partial(values.whole, low=0)
MODEL_ROWS = (
    Row("model.top_k", "moe_router_topk", 2, needs=_EXPERTS),
    Row("model.expert_ffn_hidden", "moe_ffn_hidden_size|moe_intermediate_size", needs=_EXPERTS),
    Row("model.expert_latent", "moe_latent_size", needs=_EXPERTS),
    Row("model.top_groups", "moe_router_group_topk|topk_group", needs=_EXPERTS),
    Row("model.expert_groups", "moe_router_num_groups|n_group", needs="model.top_groups"),
    switch("model.shared_expert_gate", "moe_shared_expert_gate|shared_expert_gate", None, _EXPERTS),
    switch("model.attention_gate", "attention_output_gate", None),
    switch("model.mtp_tied", "mtp_use_repeated_layer", None, "model.mtp_layers"),
)
_LATENT = "multi_latent_attention|multi_head_latent_attention"
_VARIANT = "experimental_attention_variant|linear_attention_type"
NESTED_ROWS = {  # the rows of each key that holds a mapping
    "latent_attention": (
        Row("query_rank", "q_lora_rank", 0, _or_zero),
        Row("kv_rank", "kv_lora_rank", 32),
        Row("rope_dim", "qk_pos_emb_head_dim|qk_rope_head_dim", 64),
        Row("value_dim", "v_head_dim", 128),
    ),
    "indexer": (
        Row("heads", "dsa_indexer_n_heads|index_n_heads", 64),
        Row("head_dim", "dsa_indexer_head_dim|index_head_dim", 128),
        Row("top_k", "dsa_indexer_topk|index_topk", 2048),
    ),
    "mamba": (
        Row("heads", "mamba_num_heads"),
        Row("head_dim", "mamba_head_dim", 64),
        Row("state", "mamba_state_dim", 128),
        Row("groups", "mamba_num_groups", 8),
    ),
    "delta_net": (
        Row("key_heads", "linear_num_key_heads", 16),
        Row("key_dim", "linear_key_head_dim", 128),
        Row("value_heads", "linear_num_value_heads", 32),
        Row("value_dim", "linear_value_head_dim", 128),
        Row("conv_taps", "linear_conv_kernel_dim", 4),
    ),
    "residual_streams": (Row("count", "mhc_num_residual_streams", 4),),
}


def read_model(imported: Imported, arguments: Arguments) -> None:
    if arguments.has("decoder_num_layers"):
        problem = "pipesim simulates decoder-only models, and no others"
        raise arguments.error("decoder_num_layers", problem)
    shape = _Shape(imported, arguments)
    whole, on = arguments.whole, arguments.switch
    has_biases = partial(on, "add_bias_linear", default=True)
    sizes: dict[str, Callable[[], object]] = {
        "layers": lambda: len(shape.pattern()) or shape.layers(),
        "hidden": lambda: arguments.required("hidden_size"),
        "heads": lambda: arguments.required("num_attention_heads"),
        "vocab": lambda: _vocab(arguments),
        "kv_heads": lambda: _kv_heads(arguments),
        "head_dim": lambda: (
            whole("qk_head_dim|qk_nope_head_dim", 128)
            if shape.has("latent_attention")
            else whole("kv_channels")
        ),
        "ffn_hidden": lambda: _ffn_hidden(imported, arguments),
        "layer_pattern": shape.pattern,
        "experts": shape.experts,
        **{key: partial(shape.nested, key) for key in NESTED_ROWS},
        "sliding_window": lambda: _window(arguments),
        "norm": lambda: arguments.read("normalization", _norm, "layer"),
        "norms_per_layer": lambda: 4 * on("post_norm"),
        "learned_positions": lambda: _learned_positions(arguments),
        "mtp_layers": lambda: (
            len(read_hybrid(arguments).predictions)
            or whole("mtp_num_layers|num_nextn_predict_layers", low=0)
        ),
    }
    switches: dict[str, Callable[[], object]] = {
        "gated_mlp": lambda: on("swiglu|geglu|quick_geglu|glu_activation"),
        "tied_embeddings": lambda: not on("untie_embeddings_and_output_weights"),
        "qk_norm": lambda: on("qk_layernorm") and not shape.has("latent_attention"),
        "qkv_bias": lambda: on("add_qkv_bias") or has_biases(),
        "attention_output_bias": lambda: on("add_dense_bias") or has_biases(),
        "mlp_bias": has_biases,
        "router_bias": lambda: bool(shape.experts()) and has_biases() and not on("deepspeed"),
        "attention_sinks": lambda: arguments.word("softmax_type") == "learnable",
        "embedding_norm": lambda: on("embed_layernorm"),
    }

    def decide(field: str, read: Callable[[], object]) -> None:
        imported.decide(f"model.{field}", lambda: read() or None, switch=field in switches)

    for field, read in (sizes | switches).items():
        decide(field, read)
    read_rows(imported, arguments, MODEL_ROWS)
    if on("deepspeed"):
        decide("top_k", lambda: shape.experts() and whole("topk", 1))
    decide("shared_experts", lambda: shape.shared_experts()[0])
    decide("shared_ffn_hidden", lambda: shape.shared_experts()[1])
    decide("dense_layers", lambda: 0 if shape.pattern() else _leading(shape.dense_layers()))
    decide("full_attention_every", shape.window_period)
    decide("layer_changes", shape.layer_changes)


class _Shape:
    """The keys that several arguments decide together."""

    def __init__(self, imported: Imported, arguments: Arguments) -> None:
        self._imported, self._given = imported, arguments

    def layers(self) -> int:
        """Megatron's own, each with attention or a delta net and then an MLP or experts."""
        stated = self._given.required("num_layers|encoder_num_layers")
        return stated - len(noop_layers(self._given))

    def _marked(self, name: str, at_period: int) -> list[int] | None:
        if self._given.text(name) is None:
            return None
        return read_marks(self._given, name, self._layer_count(), at_period)

    def _layer_count(self) -> int:
        if self._is_linear():
            return min(self.layers(), MAX_LAYERS)
        return self._imported.count("model.layers")

    def _is_linear(self) -> bool:
        return self._given.word(_VARIANT).startswith(("gdn", "gated_delta"))

    def pattern(self) -> str:
        if hybrid := read_hybrid(self._given).symbols:
            return hybrid
        if self._given.read("hybrid_attention_ratio", values.number, 0):
            raise Undecided("--hybrid-attention-ratio leaves the order of the layers to Megatron")
        if not self._is_linear():
            return ""
        if not (linear := self._marked("linear_attention_freq|full_attention_interval", 0)):
            raise Undecided("the file has no --linear-attention-freq")
        dense = set(self.dense_layers() if self._stated_experts() else range(len(linear)))
        return "".join("*G"[mark] + "E-"[n in dense] for n, mark in enumerate(linear))

    def has(self, key: str) -> bool:
        given, symbols = self._given, set(read_hybrid(self._given).written)
        if key == "latent_attention":
            return given.switch(_LATENT) or bool(symbols & {"+", "D"})
        if key == "indexer":
            is_sparse = given.word(_VARIANT) == "dsa" or given.switch("enable_dsa_indexer")
            return is_sparse or "D" in symbols
        if key == "residual_streams":
            return given.switch("enable_mhc_connections")
        return {"mamba": "M", "delta_net": "G"}[key] in self.pattern()

    def nested(self, key: str) -> dict[str, Any]:
        read = {row.key: row.read(self._given) for row in NESTED_ROWS[key]} if self.has(key) else {}
        if key == "delta_net" and "K" in read_hybrid(self._given).written:
            read["channel_decay"] = True
        return {name: value for name, value in read.items() if value is not None}

    def _stated_experts(self) -> int:
        experts = self._given.whole("num_experts", low=0)
        return experts if experts > 1 else 0

    def experts(self) -> int:
        return self._stated_experts() if "E" in (self.pattern() or "E") else 0

    def shared_experts(self) -> tuple[int, int]:
        """Their number, and their width if that is not a routed expert's."""
        if not self.experts():
            return 0, 0
        if not (width := self._given.whole("moe_shared_expert_intermediate_size")):
            return self._given.whole("n_shared_experts", low=0), 0
        count = self._imported.count
        dense = count("model.ffn_hidden", 4 * count("model.hidden"))
        routed = count("model.expert_ffn_hidden", dense)
        return (1, width) if width % routed else (width // routed, 0)

    def dense_layers(self) -> list[int]:
        given = self._given
        if not self._stated_experts():
            return []
        if (leading := given.whole("first_k_dense_replace", low=-1)) > 0:
            return list(range(min(leading, self._layer_count())))
        if given.switch("deepspeed"):
            interval = given.whole("expert_interval", 2)
            return [n for n in range(self._layer_count()) if (n + 1) % interval]
        return [n for n, mark in enumerate(self._marked("moe_layer_freq", 1) or ()) if not mark]

    def window_period(self) -> int:
        name = "window_attn_skip_freq"
        is_period = _window(self._given) and self._given.word(name).isdecimal()
        return self._given.whole(name) if is_period else 0

    def layer_changes(self) -> list[dict[str, Any]]:
        dense = [] if self.pattern() else self.dense_layers()
        changes: list[dict[str, Any]] = [{"layers": dense[_leading(dense) :], "dense": True}]
        if _window(self._given) and not self.window_period():
            marks, each = self._marked("window_attn_skip_freq", 0) or (), 1 + self._is_linear()
            full = [n * each for n, mark in enumerate(marks) if not mark]
            changes.append({"layers": full, "sliding_window": 0})
        return [change for change in changes if change["layers"]]


def _leading(layers: Iterable[int]) -> int:
    return sum(place == layer for place, layer in enumerate(layers))


def _vocab(arguments: Arguments) -> int:
    if size := arguments.whole("padded_vocab_size|pad_vocab_size_to|vocab_size"):
        return size
    raise Undecided("the vocabulary size is in the tokenizer, and the file does not repeat it")


def _kv_heads(arguments: Arguments) -> int:
    if arguments.switch("group_query_attention"):
        return arguments.whole("num_query_groups", 1)
    return arguments.whole("num_key_value_heads")  # in Megatron-DeepSpeed


def _ffn_hidden(imported: Imported, arguments: Arguments) -> int:
    if (width := arguments.whole("ffn_hidden_size")) or not arguments.switch("swiglu"):
        return width
    return int(4 * imported.count("model.hidden") * 2 / 3 / 64) * 64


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


def _norm(name: object) -> str:
    """NeMo's layernorm1p differs only in how its weight is stored."""
    known = values.choice(name, ("layernorm", "layernorm1p", "rmsnorm"))
    return "rms" if known == "rmsnorm" else "layer"
