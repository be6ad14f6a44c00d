"""Reads a launch script, or a plain list of Megatron's flags. Nothing in it is executed."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain
from pathlib import Path

from pipesim.errors import InputError
from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.json_text import parse_json
from pipesim.formats.launchers.launch import flattened
from pipesim.formats.launchers.recognise import launcher_of, read_launch
from pipesim.formats.launchers.tuning import SWIFT
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.job import read_job
from pipesim.formats.scenario_yaml import Changes
from pipesim.formats.shell import unknown
from pipesim.formats.shell.launcher import Launcher
from pipesim.formats.shell.script import Script
from pipesim.formats.shell.syntax import MAX_SCRIPT_BYTES
from pipesim.formats.yaml_text import parse_yaml
from pipesim.spec.profiles import Accelerator

_SIGNATURE = {"num_layers", "hidden_size", "seq_length", "micro_batch_size"} | {
    f"{kind}_model_parallel_size" for kind in ("pipeline", "tensor")
}
_PRINTERS = ("sed", "grep", "awk", "cat", "tee")
_LARGEST_NODE = 16  # a larger fast domain spans several hosts, so a host's size says nothing


def import_script(
    path: Path, text: str, changes: Changes, variables: Mapping[str, str]
) -> Imported:
    """`variables` fix shell variables by name and the script's arguments by number."""
    if listed := _plain_flags(text):
        imported = Imported(path, "a list of Megatron flags", changes)
        _read_launch(imported, listed, {}, lambda name: None)
        return imported
    imported = Imported(path, "a Megatron launch script", changes)
    script = Script(path, variables, _is_launch).follow(text)
    words = _launch_words(script)
    command = (script.commands or [script.command(words)])[0]
    arguments = _read_launch(
        imported, words, command.environment, lambda name: script.text_of(name, command)
    )
    _note_gaps(imported, script, arguments.loose_words() + Arguments.of_words(words).loose_words())
    with suppress(InputError):  # again, to learn which of the script's defaults mattered
        wary = Script(path, variables, _is_launch, wary=True).follow(text)
        _note_defaults(imported, arguments, Arguments.of_words(_launch_words(wary)))
    return imported


def _plain_flags(text: str) -> list[str] | None:
    """The words of a file that has only flags, where a layout needs no quotes."""
    bare = re.sub(r"(?m)(?:^|(?<=\s))#.*", "", unknown.without_reserved(text))
    bare = re.sub(r"(?m)\\[ \t]*$", " ", bare).replace("\N{NO-BREAK SPACE}", " ")
    if not re.match(r"\s*+(--|[–—])", bare) or "$" in bare or len(bare) > MAX_SCRIPT_BYTES:
        return None
    try:
        return shlex.split(bare)
    except ValueError as error:
        raise InputError(f"{str(error).lower()}; check the quotes") from None


def _is_launch(words: Sequence[str]) -> bool:
    is_printer = os.path.basename(words[0]) in _PRINTERS
    has_flags = len(_SIGNATURE & Arguments.of_words(words).given.keys()) > 1
    is_conversion = list(words[:2]) == ["megatron", "export"]  # of ms-swift
    return not (is_printer or is_conversion) and (has_flags or launcher_of(words) is not None)


def _launch_words(script: Script) -> list[str]:
    """What the launches disagree on, if there are several, is unknown."""
    launches = [command.words for command in script.commands]
    if not launches:  # flags under a title, or variables for another script to launch with
        listed = [word for command in script.strays for word in command.words]
        launches = [tuple(script.held_options() + listed)]
        if not launches[0] or not _is_launch(launches[0]):
            raise InputError(
                "has no command with Megatron's flags, such as --num-layers and --hidden-size; "
                "import the script that has them, or the run's log"
            )
    doubt = unknown.unset(unknown.SEVERAL_LAUNCHES)
    return list(reduce(lambda one, other: tuple(unknown.either(one, other, doubt)), launches))


def _read_launch(
    imported: Imported,
    words: list[str],
    environment: Mapping[str, str],
    text_of: Callable[[str], str | None],
) -> Arguments:
    launcher = Launcher(words, environment)
    if found := launcher_of(words):
        for name in (word for word in words if word.lower().endswith((".yaml", ".yml"))):
            listed = flattened(parse_yaml(text_of(name) or "").value) if found[0] is SWIFT else {}
            for key in listed.keys() - found[1].given.keys():
                found[1].put(key, listed[key], key)
        return read_launch(imported, found, launcher.devices, environment)
    arguments = Arguments.of_words(words)
    if not _SIGNATURE & arguments.given.keys():
        raise InputError("has none of Megatron's flags, such as --num-layers; check the file")
    _read_deepspeed_config(imported, arguments, text_of)
    read_job(imported, arguments, launcher.devices)
    with suppress(Undecided):
        per_node, devices = launcher.devices_per_node(), imported.count("cluster.devices")
        chip = Accelerator.parse(imported.value("cluster.accelerator"), "cluster.accelerator")
        if launcher.devices() > per_node < devices and chip.devices_per_node <= _LARGEST_NODE:
            imported.put("cluster.devices_per_node", per_node)
    return arguments


def _read_deepspeed_config(
    imported: Imported, arguments: Arguments, text_of: Callable[[str], str | None]
) -> None:
    """DeepSpeed goes by its JSON, whatever the flags say."""
    name = "".join(arguments.given.get("deepspeed_config", [])[:1])
    if not name or not (text := text_of(name)):
        return
    try:
        config = flattened(parse_json(unknown.filled(text, "null")))
    except InputError as error:
        raise InputError(f"{unknown.plain(name)} is {error}", key="--deepspeed_config") from None
    if (stage := config.get("zero_optimization.stage", ["0"])) != ["None"]:
        arguments.put("zero_stage", stage, f"zero_optimization.stage in {unknown.plain(name)}")
    if config.get("zero_optimization.offload_optimizer.device", [""])[0].lower() in ("cpu", "nvme"):
        arguments.put("cpu_optimizer", [], "offload_optimizer")
    if config.get("zero_optimization.offload_param.device", [""])[0].lower() in ("cpu", "nvme"):
        imported.unmodelled.append("DeepSpeed's offload_param: weights in host memory")


def _note_gaps(imported: Imported, script: Script, loose_words: list[str]) -> None:
    if not script.commands and script.held_options():
        imported.assumed.append("every variable that holds flags is passed, as nothing is launched")
    programs = " ".join(word for command in script.commands for word in command.words)
    if other := re.search(r"pretrain_(bert|t5|vlm|vision|retro)\w*\.py", programs):
        imported.unmodelled.append(f"{other[0]}: its model is simulated as a plain decoder")
    if loose := unknown.causes(*loose_words):
        imported.assumed.append(f"no further flags come from {unknown.describe(loose)}")
    if script.unread:
        names = ", ".join(dict.fromkeys(script.unread))
        imported.assumed.append(f"the sourced files that are not here change nothing: {names}")
    for path in dict.fromkeys(script.places.guessed):
        relative = os.path.relpath(path, imported.file.parent)
        imported.assumed.append(f"the file that the script names is {relative}")
    for stray in script.strays[:3] if script.commands else ():
        imported.assumed.append(
            f"line {stray.line}, {unknown.plain(stray.words[0])}, is not part of the launch, "
            "since the line before it ends without a backslash"
        )


def _note_defaults(imported: Imported, arguments: Arguments, wary: Arguments) -> None:
    launcher = {"nnodes", "nproc_per_node"} if "cluster.devices" not in imported.changes else set()
    doubts = [
        word
        for name in sorted(arguments.consulted | launcher)
        for word in (wary.doubts.get(name, ""), *wary.given.get(name, [])[:1])
    ]
    open_anyway = unknown.causes(*arguments.doubts.values(), *chain(*arguments.given.values()))
    names = [name for name in unknown.causes(*doubts) if name not in open_anyway]
    if names := [name for name in names if re.fullmatch(r"\w+|@", name)]:
        imported.assumed.append(
            f"the caller does not set {unknown.describe(names)}; --var NAME=VALUE sets one"
        )
