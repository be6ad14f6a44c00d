"""What a log shows of a run: its time per step, its peak memory, and a lack of memory.

Lines of several ranks run together, and launchers put prefixes on them, so no pattern is anchored.
"""

from __future__ import annotations

import re
import statistics
from contextlib import suppress

from pipesim.formats.imported import Imported, Measured, Undecided
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.job import final_batch
from pipesim.units import GIB, KIB, MIB

_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{1,20})?)"
_TIMES = (  # Megatron's, NeMo's and Megatron-Bridge's
    re.compile(rf"elapsed time per iteration \((ms|s)\): {{1,9}}{_NUMBER}(.{{0,400}})"),
    re.compile(rf"train_step_timing in (s)[=:] ?{_NUMBER}()"),
    re.compile(rf"step time() : {_NUMBER}(s)"),
)
_BATCH = re.compile(r"global batch size: +(\d{1,9})")
_SKIPPED = re.compile(r"number of skipped iterations: +[1-9]")
_MEMORY = re.compile(
    rf"\[rank (\d{{1,7}})\][^\[\n]{{0,60}}memory \((m|g)b\)[^\[\n]{{0,400}}?"
    rf"max[ -]allocated(?:-gigabytes)?: {_NUMBER}"
)
_CRASH = re.compile(r"(?:(?:cuda|hip|npu)(?: error:)?|cuda failure 2) '?out of memory(.{0,600})")
_SIZE = rf"{_NUMBER} ([kmg])ib"
_CRASH_SIZES = {
    "requested_gib": rf"tried to allocate {_SIZE}",
    "allocated_gib": rf"{_SIZE} (?:is allocated by|already allocated)",
    "capacity_gib": rf"(?:total capaci?ty of |; (?=\S+ \S+ total capacity)){_SIZE}",
}
_UNIT_BYTES = {"k": KIB, "m": MIB, "g": GIB}


def has_outcome(progress: str) -> bool:
    return any(pattern.search(progress) for pattern in (*_TIMES, _CRASH))


def read_progress(imported: Imported, arguments: Arguments, progress: str) -> None:
    """`progress` is in lower case."""
    batch, peaks = 0, dict[int, int]()
    with suppress(Undecided):
        batch = final_batch(arguments)
    for device, unit, size in _MEMORY.findall(progress):
        if (rank := _rank_of(imported, arguments, int(device))) is not None:
            size_bytes = float(size) * (MIB if unit == "m" else 1e9)
            peaks[rank] = max(peaks.get(rank, 0), round(size_bytes))
    seconds, crash = _step_time_s(imported, progress, batch), _crash(imported, arguments, progress)
    imported.measured = Measured(seconds, dict(sorted(peaks.items())), crash=crash)


def _step_time_s(imported: Imported, progress: str, batch: int) -> float | None:
    """The median, without the first line, which includes start-up, and without a batch ramp."""
    whole: list[float] = []
    skipped: list[float] = []
    lines: list[tuple[str, ...]] = next(filter(None, (p.findall(progress) for p in _TIMES)), [])
    for unit, number, rest in lines[1:]:
        stated = _BATCH.search(rest)
        if float(number) > 0 and (not stated or not batch or int(stated[1]) == batch):
            seconds = float(number) / (1000 if unit == "ms" else 1)
            (skipped if _SKIPPED.search(rest) else whole).append(seconds)
    if skipped and not whole:
        imported.assumed.append("the time of steps that overflowed, and so skipped the optimizer")
    return statistics.median(whole or skipped) if whole or skipped else None


def _crash(imported: Imported, arguments: Arguments, progress: str) -> dict[str, float] | None:
    """The first error, since the others follow from it."""
    if not (error := _CRASH.search(progress)):
        return None
    crash: dict[str, float] = {}
    start = max(error.start() - 200, progress.rfind("\n", 0, error.start()) + 1)
    if device := re.search(r"\[rank ?(\d{1,7})\]", progress[start : error.start()]):
        rank = _rank_of(imported, arguments, int(device[1]))
        crash |= {} if rank is None else {"rank": rank}
    for key, pattern in _CRASH_SIZES.items():
        if size := re.search(pattern, error[1]):
            crash[key] = round(float(size[1]) * _UNIT_BYTES[size[2]] / GIB, 3)
    return crash


def _rank_of(imported: Imported, arguments: Arguments, device: int) -> int | None:
    """In the pipeline. Megatron numbers a rank's devices together."""
    with suppress(Undecided):
        devices = arguments.whole("world_size") or imported.count("cluster.devices")
        ranks = arguments.whole("pipeline_model_parallel_size", 1)
        together = max(1, devices // ranks)
        if arguments.switch("use_tp_pp_dp_mapping"):
            together = arguments.whole("tensor_model_parallel_size", 1)
        return device // together % ranks
    return None
