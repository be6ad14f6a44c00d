"""Reads a model from a Hugging Face `config.json`: a file, its folder, or a hub id."""

from __future__ import annotations

import json
import re
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from pipesim.errors import InputError, placed_in, shown
from pipesim.files import exists, is_folder, locate, read_text, require_unsealed
from pipesim.formats.hf.families import FAMILIES, SAME_LAYERS
from pipesim.formats.hf.family import SIZES
from pipesim.formats.hf.layers import windows
from pipesim.formats.json_text import parse_json
from pipesim.formats.keys import Keys
from pipesim.spec.model import Model

_TEXT_MODELS = ("text_config", "llm_config", "language_config", "thinker_config")
_TOWERS = {
    "vision_config|thinker_config.vision_config": "the vision tower",
    "audio_config|thinker_config.audio_config": "the audio tower",
}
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
    outer = config = Keys(parse_json(text))
    while key := next((key for key in _TEXT_MODELS if config.get(key)), None):
        config = config.section(key)
    is_nested = config is not outer
    name = config.word("model_type") or (is_nested and f"{outer.word('model_type')}_text")
    if not name:
        raise config.error("model_type", "missing; a Hugging Face config names one, such as llama")
    name = next((n for n in (name, f"{name}_text") if n in FAMILIES), name)
    if (family := FAMILIES.get(SAME_LAYERS.get(name, name))) is None:
        raise config.error(
            "model_type",
            f"{shown(name)} is not a family that pipesim knows, so its layers cannot be counted. "
            "Give the model as a mapping of its sizes, which docs/models.md lists",
        )
    stated = () if is_nested else SIZES  # only a nested config is saved without its defaults
    for size in (*SIZES, "ffn_hidden", "kv_heads") if name in SAME_LAYERS else stated:
        is_needed = size in family.rules and (size, name) != ("layers", "nemotron_h")
        if is_needed and config.get(str(family.rules[size])) is None:
            raise config.error(str(family.rules[size]), "missing; add it, as a whole number")
    if "tie_word_embeddings" in outer:
        config.entries.setdefault("tie_word_embeddings", outer.get("tie_word_embeddings"))
    for key, value in _defaults().get(name, {}).items():
        spellings = next((r for r in family.rules.values() if key in str(r).split("|")), key)
        if str(spellings) not in config:
            config.entries[key] = value
    model = family.then(windows).read(config)
    Model.parse(model, "model")
    left_out = [part for key, part in _TOWERS.items() if outer.get(key)]
    is_partly = config.flag("use_sliding_window") and not model.get("sliding_window")
    return model, left_out + ["the sliding window of the later layers"] * is_partly


@cache
def _defaults() -> dict[str, dict[str, Any]]:
    file = resources.files("pipesim").joinpath("data", "hf-defaults.json")
    return dict(json.loads(file.read_text(encoding="utf-8")))
