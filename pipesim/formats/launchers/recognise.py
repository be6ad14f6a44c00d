"""Tells whose settings a command, a YAML file or a log has, and reads them as that launcher's."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import Path

from pipesim.errors import InputError
from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.launchers.launch import Launch, Launcher, flattened
from pipesim.formats.launchers.nanotron import NANOTRON
from pipesim.formats.launchers.nemo import BRIDGE, NEMO
from pipesim.formats.launchers.neox import NEOX
from pipesim.formats.launchers.tuning import SLIME, SWIFT, VERL, swift_devices
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.progress import read_progress
from pipesim.formats.scenario_yaml import Changes
from pipesim.formats.shell import unknown
from pipesim.formats.yaml_text import MAX_YAML_BYTES, parse_yaml

_MEGATRON_KEYS = ("num_layers", "num_attention_heads", "seq_length", "model_parallel_size")
ARGUMENTS = Launcher(
    "Megatron",
    lambda own: sum(name.endswith(_MEGATRON_KEYS) for name in own) > 2,
    sections=(
        "",
        "args.",
        "model_args.",
        "language_model.",
        "model_parallel.",
        "model.",
        "training.",
    ),
)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
_RECIPE_FLAGS = {  # of Megatron-Bridge's run_recipe.py
    "-tp": "--tensor_model_parallel_size",
    "-pp": "--pipeline_model_parallel_size",
    "-cp": "--context_parallel_size",
    "-vp": "--virtual_pipeline_model_parallel_size",
    "-ep": "--expert_model_parallel_size",
    "-etp": "--expert_tensor_parallel_size",
    "-sl": "--seq_length",
    "-gb": "--global_batch_size",
    "-mb": "--micro_batch_size",
}
_PRINTED_CONFIG = re.compile(
    r"(?m)(?:\* Experiment configuration \*+|- Task Configuration -+)[^\n]*\n"
    r"|^(?=.{0,12}_target_: megatron\.bridge\.training\.config\.ConfigContainer)"
)
_RANK_PREFIX = re.compile(r"(?m)^(?: *\d{1,5}: |\[default\d+\]:)")
_YAML_LINE = re.compile(r" *(?:$|- |[\w.]+:(?: |$))|  ")


def launcher_of(words: Sequence[str]) -> tuple[Launcher, Arguments] | None:
    """Of a command, with its settings. Megatron's own command has none."""
    flags = Arguments.of_words(words)
    for program, verb in pairwise(words):
        if (program, verb.partition("_")[0]) in (("megatron", v) for v in ("sft", "pt", "rlhf")):
            return SWIFT, flags
    if any(re.search(r"swift/cli/_megatron|swift\.cli\._megatron", word) for word in words):
        return SWIFT, flags
    if SLIME.recognises(flags.given):
        return SLIME, flags
    overrides = Arguments({}, {}, dashes=False)
    if any(word.endswith("run_recipe.py") for word in words):
        flags = Arguments.of_words(_RECIPE_FLAGS.get(word, word) for word in words)
        for name in (flag.removeprefix("--") for flag in _RECIPE_FLAGS.values()):
            if name in flags.given:
                overrides.borrow(f"{'train' if 'batch' in name else 'model'}.{name}", flags, name)
        for name in flags.given.keys() & {"model", "mode"}:
            overrides.borrow("recipe" if name == "model" else name, flags, name)
    for word in words:
        if match := _OVERRIDE.fullmatch(word):
            value = "None" if match[2] == "null" else match[2].strip("'\"")
            overrides.put(match[1].lower().removeprefix("training."), [value], match[1])
        elif "=" in word and (match := _OVERRIDE.fullmatch(unknown.plain(word))):
            overrides.put(match[1].lower(), [word], match[1])  # passed only under a condition
    overrides.put("command", [w for w in words if "megatron_trainer" in w][:1], "")
    for name in flags.given.keys() & {"recipe", "peft_scheme", "peft", "hf_path"}:
        overrides.borrow(name, flags, name)
    found = next((one for one in (VERL, BRIDGE, NEMO) if one.recognises(overrides.given)), None)
    return (found, overrides) if found else None


def read_launch(
    imported: Imported,
    found: tuple[Launcher, Arguments],
    devices: Callable[[], int],
    environment: Mapping[str, str],
) -> Arguments:
    launcher, own = found
    imported.kind = f"a launch script for {launcher.title}"
    own_devices = (lambda: swift_devices(environment)) if launcher is SWIFT else devices
    (launch := Launch(launcher, imported, own, own_devices)).read()
    return launch.given


def import_settings(path: Path, text: str, changes: Changes) -> Imported | None:
    """None unless the text is YAML or JSON with a launcher's keys."""
    try:
        value = parse_yaml(text).value if len(text) <= MAX_YAML_BYTES else None
    except InputError:
        if path.suffix in (".yaml", ".yml") and re.search("(?m)^train(er)?:", text):
            raise
        return None
    if not isinstance(value, dict) or value.keys() & {"model_type", "parallel_config", "cluster"}:
        return None
    own = Arguments({}, {}, dashes=False)
    for name, words in flattened(value).items():
        own.put(name, words, name)
    launchers = (VERL, SWIFT, NANOTRON, NEOX, BRIDGE, NEMO, SLIME, ARGUMENTS)
    if not (launcher := next((one for one in launchers if one.recognises(own.given)), None)):
        return None
    if launcher is SWIFT and not any("model_parallel_size" in name for name in own.given):
        return None  # its other trainer, which has no pipeline

    def devices() -> int:
        if launcher is SWIFT and "env.nproc_per_node" in own.given:
            return own.whole("env.nproc_per_node") * own.whole("env.nnodes", 1)
        if count := own.whole("world_size|args.world_size"):
            return count
        raise Undecided("the file does not give the count")

    imported = Imported(path, f"settings for {launcher.title}", changes)
    Launch(launcher, imported, own, devices).read()
    return imported


def import_printed_settings(path: Path, text: str, changes: Changes) -> Imported | None:
    """A log of NeMo or Megatron-Bridge, which print their settings as YAML. The last run counts."""
    if not (starts := list(_PRINTED_CONFIG.finditer(text))):
        return None
    run = text[starts[-1].end() :]
    lines = _RANK_PREFIX.sub("", run[: 4 * MAX_YAML_BYTES]).splitlines()
    listed = takewhile(_YAML_LINE.match, lines[lines[:1] != [] and lines[0].startswith("[NeMo") :])
    if not (imported := import_settings(path, textwrap.dedent("\n".join(listed)), changes)):
        raise InputError("has settings that other output breaks up; import the run's own YAML")
    imported.kind = imported.kind.replace("settings for", "a log of")
    assert isinstance(imported.arguments, Arguments)
    read_progress(imported, imported.arguments, run.lower())
    return imported
