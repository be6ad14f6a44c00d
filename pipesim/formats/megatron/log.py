"""Reads a Megatron training log: its arguments, its time per step and its peak memory."""

from __future__ import annotations

import re
import statistics
from contextlib import suppress
from pathlib import Path

from pipesim.errors import InputError
from pipesim.formats.imported import Imported, Measured, Undecided
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.job import final_batch, read_job
from pipesim.formats.scenario_yaml import Changes
from pipesim.formats.shell.unknown import without_reserved
from pipesim.units import MIB

MAX_LOG_BYTES = 256 * MIB
_MAX_ARGUMENTS_BYTES = 2 * MIB
_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{1,20})?)"
# Lines of several ranks run together, and launchers put prefixes on them, so none is anchored.
_START = re.compile(r"--- arguments ---", re.IGNORECASE)
_END = re.compile(r"--- end of arguments ---", re.IGNORECASE)
_ARGUMENT = re.compile(r"(?<!\S)([A-Za-z]\w{0,80}+) \.{2,}+ (.{0,2000})")
_VOCAB = re.compile(r"padded vocab \(size: \d+\) with \d+ dummy tokens \(new size: (\d{1,9})\)")
_TIME = re.compile(rf"elapsed time per iteration \((ms|s)\): {{1,9}}{_NUMBER}(.{{0,400}})")
_BATCH = re.compile(r"global batch size: +(\d{1,9})")
_SKIPPED = re.compile(r"number of skipped iterations: +[1-9]")
_MEMORY = re.compile(
    rf"\[rank (\d{{1,7}})\][^\[\n]{{0,60}}memory \(mb\)[^\[\n]{{0,80}}max allocated: {_NUMBER}"
)
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]{0,20}m")


def is_log(text: str) -> bool:
    return bool(_START.search(text)) or "elapsed time per iteration (" in text


def import_log(path: Path, text: str, changes: Changes | None = None) -> Imported:
    """Of several runs in one file, the last that got as far as a timed step."""
    imported = Imported(path, "a Megatron log", changes)
    runs = _START.split(COLOUR_CODE.sub("", text))[1:]
    if not runs:
        raise InputError(
            "has no list of arguments between Megatron's dashed `arguments` lines; "
            "give a log that includes the output of rank 0 from its start"
        )
    run = next((run for run in reversed(runs) if _TIME.search(run.lower())), runs[-1])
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
    seconds = _step_time_s(imported, progress, final_batch(arguments))
    imported.measured = Measured(seconds, _peak_memory(arguments, progress))
    return imported


def _step_time_s(imported: Imported, progress: str, batch: int) -> float | None:
    """The median, without the first line, which includes start-up, and without a batch ramp."""
    whole: list[float] = []
    skipped: list[float] = []
    for unit, number, rest in _TIME.findall(progress)[1:]:
        stated = _BATCH.search(rest)
        if float(number) > 0 and (not stated or not batch or int(stated[1]) == batch):
            seconds = float(number) / (1000 if unit == "ms" else 1)
            (skipped if _SKIPPED.search(rest) else whole).append(seconds)
    if skipped and not whole:
        imported.assumed.append("the time of steps that overflowed, and so skipped the optimizer")
    return statistics.median(whole or skipped) if whole or skipped else None


def _peak_memory(arguments: Arguments, progress: str) -> dict[int, int]:
    """The largest report of each pipeline rank, whose devices Megatron numbers together."""
    peaks: dict[int, int] = {}
    with suppress(Undecided):
        devices = arguments.required("world_size")
        ranks = arguments.whole("pipeline_model_parallel_size", 1)
        together = max(1, devices // ranks)
        if arguments.switch("use_tp_pp_dp_mapping"):
            together = arguments.whole("tensor_model_parallel_size", 1)
        for device, mebibytes in _MEMORY.findall(progress):
            rank = int(device) // together % ranks
            peaks[rank] = max(peaks.get(rank, 0), round(float(mebibytes) * MIB))
    return dict(sorted(peaks.items()))
