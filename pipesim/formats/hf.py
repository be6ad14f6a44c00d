"""Reads a model from a Hugging Face `config.json`: a file, its folder, or a hub id."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

from pipesim.errors import InputError, placed_in, shown
from pipesim.files import exists, is_folder, locate, read_text, require_unsealed
from pipesim.formats.hf_families import FAMILIES, LATENT, SAME_LAYERS, SIZES, Family
from pipesim.formats.json_text import parse_json
from pipesim.formats.keys import ABSENT, Keys
from pipesim.spec import values
from pipesim.spec.model import Model

_MAY_BE_ZERO = ("experts", "shared_experts", "dense_layers", "query_rank", "sliding_window")
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")


def model_settings(reference: str, folder: Path) -> tuple[dict[str, Any], list[str]]:
    """The model mapping for a scenario's `model:`, and what it leaves out."""
    path = _find_config(reference, folder)
    with placed_in(path):
        model, left_out = read_config(read_text(path))
    source = "; without ".join([f"Hugging Face config {reference}", *left_out])
    return {"name": _name(reference), "source": source} | model, left_out


def _find_config(reference: str, folder: Path) -> Path:
    path = locate(reference, folder)
    if is_folder(path):
        return path / "config.json"
    is_local = exists(path) or reference.lower().endswith(".json")
    return path if is_local or not _HUB_ID.fullmatch(reference) else _download(reference)


def _download(hub_id: str) -> Path:
    require_unsealed(hub_id)
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        problem = f'{hub_id} is not a file, and a hub id needs the extra: pip install ".[hub]"'
        raise InputError(problem) from None
    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except Exception as error:  # its errors come from several HTTP libraries, by version
        raise InputError(
            f"{hub_id} is not a file, and the hub did not give its config.json "
            f"({type(error).__name__}); check the id, log in if the model is gated, "
            "or download the file and give its path"
        ) from None


def _name(reference: str) -> str:
    path = Path(reference)
    name = path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")
    return name[:200] if name.isprintable() and name.strip(". ") else "model"


def read_config(text: str) -> tuple[dict[str, Any], list[str]]:
    """The model's settings, and the parts of it that they leave out."""
    outer = Keys(parse_json(text))
    nested = bool(outer.get("text_config"))
    config = outer.section("text_config") if nested else outer
    name = config.word("model_type") or (nested and f"{outer.word('model_type')}_text")
    if not name:
        raise config.error("model_type", "missing; a Hugging Face config names one, such as llama")
    if (family := FAMILIES.get(SAME_LAYERS.get(name, name))) is None:
        raise config.error(
            "model_type",
            f"{shown(name)} is not a family that pipesim knows. Give the model as a mapping, or "
            f"name a family with the same layers in a copy of the file: {', '.join(FAMILIES)}",
        )
    stated = () if nested else SIZES  # only a nested config is saved without its defaults
    for size in (*SIZES, "ffn_hidden", "kv_heads") if name in SAME_LAYERS else stated:
        if size in family.rules and config.get(str(family.rules[size])) is None:
            raise config.error(str(family.rules[size]), "missing; add it, as a whole number")
    model = read_family(family, config)
    if "tie_word_embeddings" not in config and "tie_word_embeddings" in outer:
        model["tied_embeddings"] = outer.flag("tie_word_embeddings")
    Model.parse(model, "model")
    parts = {"vision_config": "the vision tower", "audio_config": "the audio tower"}
    left_out = [part for key, part in parts.items() if outer.get(key)]
    if config.whole("num_nextn_predict_layers", 0, low=0):
        left_out.append("the multi-token-prediction layers")
    return model, left_out + _apply_layer_types(model, config)


def read_family(family: Family, config: Keys) -> dict[str, Any]:
    """A key that is absent takes the family's default, and one that is null takes none."""
    for key, allowed in family.only.items():
        if str(config.get(key, allowed)).lower() != str(allowed).lower():
            problem = f"pipesim can describe only {allowed}; give the nearest model as a mapping"
            raise config.error(key, problem)
    model = dict(family.defaults)
    for field, rule in family.rules.items():
        if callable(rule):
            model[field] = rule(config)
        elif config.find(rule)[1] is not ABSENT:
            is_flag = field in Model.model_fields and Model.model_fields[field].annotation is bool
            read = (
                values.flag
                if is_flag
                else partial(values.whole, low=0 if field in _MAY_BE_ZERO else 1)
            )
            model[field] = config.read(rule, read, None)
    if not model.get("sliding_window"):
        model.pop("full_attention_every", None)
    if latent := {field: size for field in LATENT if (size := model.pop(field, None))}:
        model["latent_attention"] = latent
    return {field: model[field] for field in Model.model_fields if model.get(field)}


def _apply_layer_types(model: dict[str, Any], config: Keys) -> list[str]:
    """Newer configs list each layer's kind of attention, which overrides the family's pattern."""
    kinds = config.get("layer_types")
    if not isinstance(kinds, list) or not model.get("sliding_window"):
        partly = config.flag("use_sliding_window") and not model.get("sliding_window")
        return ["the sliding window of the later layers"] * partly
    full = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
    model.pop("full_attention_every", None)
    if not full:
        return []
    if full == list(range(full[0], len(kinds) + 1, full[0])):
        model["full_attention_every"] = full[0]
        return []
    del model["sliding_window"]
    return ["the sliding window, whose layers follow no period"]
