"""Reads a Megatron training log: its arguments, and then its progress."""

from __future__ import annotations

import re
from pathlib import Path

from pipesim.errors import InputError
from pipesim.formats.imported import Imported
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.job import read_job
from pipesim.formats.megatron.progress import has_outcome, read_progress
from pipesim.formats.scenario_yaml import Changes
from pipesim.formats.shell.unknown import without_reserved
from pipesim.units import MIB

MAX_LOG_BYTES = 256 * MIB
_MAX_ARGUMENTS_BYTES = 2 * MIB
# Lines of several ranks run together, and launchers put prefixes on them, so none is anchored.
_START = re.compile(r"--- arguments ---", re.IGNORECASE)
_END = re.compile(r"--- end of arguments ---", re.IGNORECASE)
_ARGUMENT = re.compile(r"(?<!\S)([A-Za-z]\w{0,80}+) \.{2,}+ (.{0,2000})")
_VOCAB = re.compile(r"padded vocab \(size: \d+\) with \d+ dummy tokens \(new size: (\d{1,9})\)")
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]{0,20}m")


def is_log(text: str) -> bool:
    signs = ("elapsed time per iteration (", " out of memory. ")
    return bool(_START.search(text)) or any(sign in text for sign in signs)


def import_log(path: Path, text: str, changes: Changes | None = None) -> Imported:
    """Of several runs in one file, the last that got as far as a timed step or a crash."""
    imported = Imported(path, "a Megatron log", changes)
    runs = _START.split(COLOUR_CODE.sub("", text).replace("\N{NO-BREAK SPACE}", " "))[1:]
    if not runs:
        raise InputError(
            "has no list of arguments between Megatron's dashed `arguments` lines; "
            "give a log that includes the output of rank 0 from its start"
        )
    run = next((run for run in reversed(runs) if has_outcome(run.lower())), runs[-1])
    if len(runs) > 1:
        imported.assumed.append(f"of the {len(runs)} runs in the log, number {runs.index(run) + 1}")
    if not (end := _END.search(run, 0, _MAX_ARGUMENTS_BYTES)):
        raise InputError("stops before `end of arguments`; give the whole log")
    given = {
        name.lower(): [without_reserved(value).strip()]
        for name, value in _ARGUMENT.findall(run[: end.start()])
    }
    progress = run[end.end() :].lower()
    if vocab := _VOCAB.search(progress):
        given["padded_vocab_size"] = [vocab[1]]
    arguments = Arguments(given)
    read_job(imported, arguments, lambda: arguments.required("world_size"))
    imported.assumed.append("the accelerator's usual node and network, which a log does not state")
    read_progress(imported, arguments, progress)
    return imported
