"""Opens a Hugging Face checkpoint in safetensors, from a folder or the hub."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipesim import nn
from pipesim.errors import InputError, placed_in, shown
from pipesim.files import read_text
from pipesim.formats.hf.config import model_settings
from pipesim.formats.json_text import parse_json
from pipesim.formats.keys import Keys
from pipesim.runtime.precision import Array, is_float
from pipesim.spec.model import Model
from pipesim.tensor_files import StoredTensor, open_tensors
from pipesim.units import format_bytes
from pipesim.verification.pretrained.families import FAMILIES, Family

# Masks and tables that older checkpoints store, and the second copy of a tied embedding.
_NOT_PARAMETERS = (".attn.bias", ".attn.masked_bias", ".inv_freq", "lm_head.weight")
_HUB_FILES = ["config.json", "tokenizer.json", "model*.safetensors"]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    folder: Path
    model: Model
    family: Family
    arithmetic: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `nn.Transformer`. Each weight is read when it is first needed."""
        return {**self.arithmetic, "weights": self.weight}

    def weight(self, name: str) -> Array:
        place = self.family.place(name)
        return np.array(place.take(self.tensors[place.name].read()), np.float32, order="C")


def load_pretrained(source: str | os.PathLike[str], **options: Any) -> nn.Transformer:
    """The transformer with the weights of a folder or a hub id. `options` are its own."""
    checkpoint = open_checkpoint(source)
    return nn.Transformer(checkpoint.model, **checkpoint.options | options)


def open_checkpoint(source: str | os.PathLike[str], copies: int = 1) -> Checkpoint:
    """Refuses a model, before its download, if that many float32 `copies` exceed the memory."""
    source = os.path.expanduser(source)
    if is_local := os.path.exists(source):
        source = os.path.abspath(source if os.path.isdir(source) else Path(source).parent)
    elif source.count("/") != 1 or source.startswith((".", "/")):
        problem = "no such folder; name one with config.json and .safetensors files, or a hub id"
        raise InputError(f"{problem} such as distilbert/distilgpt2", file=source)
    settings, _ = model_settings(source, Path())
    config_file = (Path(source) if is_local else _download(source, ["config.json"])) / "config.json"
    with placed_in(config_file):
        config = Keys(parse_json(read_text(config_file)))
        if (kind := config.word("model_type")) not in FAMILIES:
            problem = f"pipesim loads the weights of {', '.join(FAMILIES)}, not of {shown(kind)}"
            raise config.error("model_type", f"{problem}; use another checkpoint")
        family, model = FAMILIES[kind], Model.parse(settings)
        _require_memory(model, copies)
        arithmetic = family.read_options(config, model)
    folder = config_file.parent if is_local else _download(source, _HUB_FILES)
    checkpoint = Checkpoint(folder, model, family, arithmetic, _tensors_in(folder, family))
    _check_tensors(checkpoint)
    return checkpoint


def _require_memory(model: Model, copies: int) -> None:
    with suppress(AttributeError):  # Windows does not tell
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if (needed := 4 * copies * model.parameters) > present:
            raise InputError(
                f"{model.parameters:,} parameters need about {format_bytes(needed)} here, and this "
                f"machine has {format_bytes(present)}; use a smaller model of the same family"
            )


def _download(hub_id: str, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, allow_patterns=files))
    except Exception as error:  # its errors come from several HTTP libraries, by version
        problem = f"the hub did not give the weights of {hub_id} ({type(error).__name__})"
        raise InputError(f"{problem}; try again, or download them and give the folder") from None


def _tensors_in(folder: Path, family: Family) -> dict[str, StoredTensor]:
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
    if not files:
        problem = "holds no .safetensors file, and pickled weights are never opened"
        raise InputError(f"{problem}; save the model again with save_pretrained", file=folder)
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        with open_tensors(file) as found:
            for name, tensor in found.items():
                first = tensors.setdefault(name.removeprefix(family.prefix), tensor)
                if first is not tensor:
                    problem = f"is also in {first.file.name}; keep the files of one checkpoint"
                    raise InputError(problem, key=name, file=file)
    return tensors


def _check_tensors(checkpoint: Checkpoint) -> None:
    """The files must hold just what the config describes, or the result would be another model."""
    unused = dict(checkpoint.tensors)
    for parameter in nn.Transformer(checkpoint.model).get_parameters():
        place = checkpoint.family.place(parameter.name)
        if (tensor := checkpoint.tensors.get(place.name)) is None:
            problem = f"lacks {place.name}; check that all the shards are there"
            raise InputError(f"{problem}, and that config.json is theirs", file=checkpoint.folder)
        if tensor.shape != (shape := place.stored_shape(parameter.shape)):
            problem = f"has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            raise InputError(f"{problem}; use its own config", key=tensor.name, file=tensor.file)
        if not is_float(tensor.dtype):
            problem = f"has the type {tensor.dtype}; use a checkpoint that is not quantised"
            raise InputError(problem, key=tensor.name, file=tensor.file)
        unused.pop(place.name, None)
    for tensor in unused.values():
        if not tensor.name.endswith(_NOT_PARAMETERS):
            problem = "is no part of the model that config.json describes; use its own config"
            raise InputError(problem, key=tensor.name, file=tensor.file)
