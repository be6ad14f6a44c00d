"""How each family's checkpoint spells the transformer's parameters and its arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipesim.errors import shown
from pipesim.formats.keys import Keys
from pipesim.runtime.precision import Array
from pipesim.spec import values
from pipesim.spec.model import Model

_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "gelu": "gelu_exact",
    "relu": "relu",
}


class Place(NamedTuple):
    """Where a parameter stands in a checkpoint: it is part `part` of the rows of `name`."""

    name: str
    transposed: bool = False
    part: int = 0
    parts: int = 1

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        fused = (shape[0] * self.parts, *shape[1:])
        return fused[::-1] if self.transposed else fused

    def take(self, stored: Array) -> Array:
        return np.split(stored.T if self.transposed else stored, self.parts)[self.part]


class Family(NamedTuple):
    prefix: str  # which a checkpoint of the bare model, without a head, leaves out
    layers: str
    outside: dict[str, str]
    inside: dict[str, Place]  # by the cell's name within a layer
    read_options: Callable[[Keys, Model], dict[str, Any]]

    def place(self, name: str) -> Place:
        if name in self.outside:
            return Place(self.outside[name])
        _, layer, *cell, leaf = name.split(".")
        place = self.inside[".".join(cell)]
        stored_leaf = "bias" if leaf in ("bias", "beta") else "weight"
        return place._replace(name=f"{self.layers}.{layer}.{place.name}.{stored_leaf}")


def _gpt2_options(config: Keys, model: Model) -> dict[str, Any]:
    for key, usual in (("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False)):
        if config.flag(key, usual) != usual:
            raise config.error(key, f"pipesim computes only with {usual}; use another checkpoint")
    return {
        "norm_eps": config.read("layer_norm_epsilon", values.number, 1e-5),
        "activation": _activation(config, "activation_function", "gelu_new"),
    }


def _llama_options(config: Keys, model: Model) -> dict[str, Any]:
    return {
        "norm_eps": config.read("rms_norm_eps", values.number, 1e-6),
        "activation": _activation(config, "hidden_act", "silu"),
        "rope_frequencies": _rope_frequencies(config, model.head_dim // 2),
    }


def _activation(config: Keys, key: str, default: str) -> str:
    known = {name.replace("_", "-"): ours for name, ours in _ACTIVATIONS.items()}
    return known[
        config.read(key, lambda name: values.choice(name, known), default.replace("_", "-"))
    ]


def _rope_frequencies(config: Keys, pairs: int) -> Array:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    theta = rope.read("rope_theta", _positive, config.read("rope_theta", _positive, 10_000.0))
    frequencies: Array = theta ** -(np.arange(pairs) / pairs)
    kind = rope.word("rope_type|type", "default")
    if kind == "default":
        return frequencies
    if kind not in ("linear", "llama3"):
        problem = f"pipesim computes default, linear and llama3 positions, not {shown(kind)}"
        raise rope.error("rope_type|type", f"{problem}; use another checkpoint")
    kept: Array | float = 0.0
    if kind == "llama3":  # pairs that turn often within the first context keep their frequency
        turns = rope.whole("original_max_position_embeddings", 8192) * frequencies / math.tau
        ends = [rope.read(f"{end}_freq_factor", _positive, usual) for end, usual in _LLAMA3_TURNS]
        kept = np.interp(turns, ends, [0, 1])
    return frequencies * (kept + (1 - kept) / rope.read("factor", _positive, 1.0))


def _positive(value: object) -> float:
    if not (number := values.number(value)):
        raise ValueError("must be above 0")
    return number


_LLAMA3_TURNS = (("low", 1.0), ("high", 4.0))
_GPT2 = Family(
    prefix="transformer.",
    layers="h",
    outside={
        "embedding.weight": "wte.weight",
        "embedding.positions": "wpe.weight",
        "norm.gamma": "ln_f.weight",
        "norm.beta": "ln_f.bias",
        "head.weight": "lm_head.weight",
    },
    inside={
        "attention_norm": Place("ln_1"),
        **{f"attention.{x}": Place("attn.c_attn", True, part, 3) for part, x in enumerate("qkv")},
        "attention.output": Place("attn.c_proj", transposed=True),
        "mlp_norm": Place("ln_2"),
        "mlp.up": Place("mlp.c_fc", transposed=True),
        "mlp.down": Place("mlp.c_proj", transposed=True),
    },
    read_options=_gpt2_options,
)
_LLAMA = Family(
    prefix="model.",
    layers="layers",
    outside={
        "embedding.weight": "embed_tokens.weight",
        "norm.gamma": "norm.weight",
        "head.weight": "lm_head.weight",
    },
    inside={
        "attention_norm": Place("input_layernorm"),
        **{f"attention.{x}": Place(f"self_attn.{x}_proj") for x in "qkv"},
        **{f"attention.{x}_norm": Place(f"self_attn.{x}_norm") for x in "qk"},
        "attention.output": Place("self_attn.o_proj"),
        "mlp_norm": Place("post_attention_layernorm"),
        **{f"mlp.{x}": Place(f"mlp.{x}_proj") for x in ("gate", "up", "down")},
    },
    read_options=_llama_options,
)
FAMILIES = {"gpt2": _GPT2, **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA)}
