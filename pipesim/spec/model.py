"""A model whose keys agree with each other, and the layers that they stand for."""

from __future__ import annotations

from functools import lru_cache
from typing import Self

from pydantic import model_validator

from pipesim.errors import InputError
from pipesim.model.layers import ModelSpec
from pipesim.model.mixers import DeltaNetSpec, MambaSpec
from pipesim.model.parts import AttentionSpec, MoeSpec, Part
from pipesim.spec.model_keys import SYMBOLS, ModelKeys
from pipesim.spec.model_layers import build_spec

MAX_PARAMETERS = 10**15
MAX_KINDS = 64

_NEEDS = {
    **dict.fromkeys(("shared_experts", "expert_latent", "expert_groups"), "experts"),
    **dict.fromkeys(("router_bias", "zero_experts"), "experts"),
    **dict.fromkeys(("full_attention_every", "chunked_window"), "sliding_window"),
    "shared_ffn_hidden": "shared_experts",
    "qk_norm_across_heads": "qk_norm",
}
_ONLY_PLAIN_ATTENTION = ("value_dim", "attention_gate", "qk_norm_across_heads")
_EXCLUDES = {
    "layer_pattern": ("layer_blocks", "dense_layers", "norms_per_layer"),
    "latent_attention": ("compressed_attention", *_ONLY_PLAIN_ATTENTION),
    "compressed_attention": _ONLY_PLAIN_ATTENTION,
}
_KEY_OF_SYMBOL = {"M": "mamba", "G": "delta_net", "C": "conv_taps", "E": "experts"}


class Model(ModelKeys):
    preset_folder = "models"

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
        if self.top_k > max(self.experts + self.zero_experts, 1):
            problem = f"{self.top_k} is more than the {self.experts} experts; set experts: 8"
            raise InputError(f"{problem} or top_k: 1", key="top_k")
        _check_keys_take_effect(self)
        _check_layers(self)
        if len(self.spec.kinds) > MAX_KINDS:
            problem = f"gives {len(self.spec.kinds)} kinds of layer, past the limit of {MAX_KINDS}"
            raise InputError(problem, key="layer_changes")
        for part in self.spec.parts:
            _check_part(part)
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
        """The heads, or groups of them, that tensor parallelism must divide."""
        return self.spec.divisible_heads or self.heads

    @property
    def left_out(self) -> tuple[str, ...]:
        """What the published model has and these keys do not switch on."""
        if self.mtp_layers or not (depths := self.published_mtp_layers):
            return ()
        return (f"the model's multi-token prediction; set model.mtp_layers: {depths} to train it",)


@lru_cache(maxsize=256)  # not on the instance, where `model_copy` would copy a stale value
def model_spec(model: Model) -> ModelSpec:
    return build_spec(model)


def _check_keys_take_effect(model: Model) -> None:
    def is_set(key: str) -> bool:
        return bool(getattr(model, key) != Model.model_fields[key].default)

    for key, needed in _NEEDS.items():
        if is_set(key) and not is_set(needed):
            raise InputError(f"has no effect without {needed}; give that too", key=key)
    for other, keys in _EXCLUDES.items():
        for key in filter(is_set, keys if is_set(other) else ()):
            raise InputError(f"cannot go with {other}; remove one of them", key=key)
    blocks_key = "layer_blocks" if model.layer_blocks else "layer_pattern"
    symbols = getattr(model, blocks_key) or "E" * bool(model.experts)
    if "E" in symbols and not model.experts:
        raise InputError("has E, but the model has no experts; set experts: 8", key=blocks_key)
    for symbol, key in _KEY_OF_SYMBOL.items():
        if is_set(key) and symbol not in symbols:
            fix = f"put {symbol} ({SYMBOLS[symbol]}) into {blocks_key}"
            raise InputError(f"no layer uses it; {fix}, or remove this key", key=key)


def _check_layers(model: Model) -> None:
    if model.layer_pattern and (count := len(model.layer_pattern)) != model.layers:
        problem = f"each symbol of layer_pattern is a layer, so it is {count}, not {model.layers}"
        raise InputError(f"{problem}; change the pattern, or remove this key", key="layers")
    plain = not (model.latent_attention or model.compressed_attention)
    has = {"index": model.indexer, "stride": model.compressed_attention, "dense": model.experts}
    for number, change in enumerate(model.layer_changes):
        if (last := max(change.layers, default=0)) >= model.layers:
            problem = f"names layer {last}, but the last is {model.layers - 1}"
            raise InputError(f"{problem}; shorten or remove it", key=f"layer_changes.{number}")
        for key, is_there in (has | {"keys": plain, "kv_heads": plain}).items():
            if getattr(change, key) is not None and not is_there:
                problem = "this model has no such part; remove it"
                raise InputError(problem, key=f"layer_changes.{number}.{key}")


def _check_part(part: Part) -> None:
    def require_divisor(groups: int, count: int, what: str, key: str) -> None:
        if count % groups:
            raise InputError(f"{groups} do not divide {count} {what}; use {count} or 1", key=key)

    if isinstance(part, AttentionSpec):
        require_divisor(part.kv_heads, part.heads, "heads", "kv_heads")
    elif isinstance(part, MambaSpec):
        require_divisor(part.groups, part.heads, "heads", "mamba.groups")
    elif isinstance(part, DeltaNetSpec):
        require_divisor(part.key_heads, part.value_heads, "value heads", "delta_net.key_heads")
    elif isinstance(part, MoeSpec):
        require_divisor(part.groups, part.experts, "experts", "expert_groups")
        least = -(-min(part.top_k, part.experts) * part.groups // part.experts)
        if not least <= part.top_groups <= part.groups:
            problem = f"must hold top_k experts and be at most expert_groups, {part.groups}"
            raise InputError(f"{problem}; use {least} to {part.groups}", key="top_groups")
