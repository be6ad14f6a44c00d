"""Reads the PyTorch profiler traces of a pipelined run into a scenario with direct costs."""

from __future__ import annotations

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipesim.errors import InputError, placed_in
from pipesim.files import exists, is_file, is_folder, read_start, read_text
from pipesim.formats.imported import Imported, Measured
from pipesim.formats.keys import Keys
from pipesim.formats.profiler.passes import DeviceTrace, Timed
from pipesim.formats.scenario_yaml import Changes
from pipesim.frameworks.torch import Torch
from pipesim.schedule.actions import Schedule
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.schedule.shape import Shape
from pipesim.schedule.torch_csv import parse_schedule
from pipesim.spec.document import ScheduleEntry
from pipesim.units import MIB

MAX_TRACE_BYTES = 512 * MIB
_SNIFFED_BYTES = 256 * 1024
_ALTERNATIVES = ("1f1b", "interleaved", "interleaved-zb", "zb-v")
_PASSES = ("forward", "backward_input", "backward_weight")


@dataclass(frozen=True)
class _Device:
    rank: int
    world_size: int
    passes: list[Timed]
    steps: int
    stages_at_least: int


def is_trace(path: Path) -> bool:
    if is_folder(path):
        return not exists(path / "config.json")
    start = read_start(path, _SNIFFED_BYTES) if is_file(path) else ""
    return '"traceEvents"' in start or '"distributedInfo"' in start


def import_traces(paths: Sequence[Path], changes: Changes | None = None) -> Imported:
    """`paths` are files or folders. One rank's file brings those named like it."""
    imported = Imported(paths[0], "PyTorch profiler traces", changes)
    devices = sorted(map(_read_device, _files(paths)), key=lambda device: device.rank)
    if len({device.rank for device in devices}) < len(devices):
        raise InputError("has several traces of one rank; name the files of one run")
    rows, samples = _pipeline(imported, devices)
    try:
        schedule = parse_schedule("\n".join(rows))
    except InputError as error:
        problem = f"the traces are not a whole step of every rank ({error.problem})"
        raise InputError(f"{problem}; give one file for each rank") from None
    if any(device.stages_at_least > schedule.stages for device in devices):
        raise InputError(f"lacks the trace of stage {schedule.stages}; give one file for each rank")
    times = _stage_times(imported, samples, schedule.stages)
    imported.put("parallel.pp", schedule.ranks)
    imported.put("training.framework", "torch")
    imported.put("training.microbatches", schedule.microbatches)
    for name, seconds in _costs(times, schedule.stages).items():
        imported.put(f"costs.{name}", seconds)
    traced = _entry_for(schedule, rows)
    wanted = imported.changes.pop("schedules", None) or _alternatives(traced, schedule)
    entries = [traced, *(wanted if isinstance(wanted, list) else [wanted])]
    imported.put("schedules", [_with_costs(imported, e, times, schedule.ranks) for e in entries])
    imported.assumed.append("free transfers, which a trace cannot time; costs.transfer sets them")
    if all(device.steps == 1 for device in devices):
        spans = (device.passes[-1].end_s - device.passes[0].start_s for device in devices)
        imported.measured = Measured(max(spans))
    return imported


def _files(paths: Sequence[Path]) -> list[Path]:
    if len(paths) == 1 and is_file(paths[0]):
        before, *after = re.split(r"(?i)(?<=rank)[-_]?\d+", paths[0].name, maxsplit=1)
        if after:
            sibling = re.compile(re.escape(before) + r"[-_]?\d+" + re.escape(after[0]))
            return sorted(f for f in paths[0].parent.iterdir() if sibling.fullmatch(f.name))
    found = [
        file
        for path in paths
        for file in (sorted(path.glob("*.json*")) if is_folder(path) else [path])
    ]
    if not found:
        raise InputError("is a folder with no config.json and no traces; name a file in it")
    return found


def _read_device(path: Path) -> _Device:
    with placed_in(path):
        document = _load(path)
        if not isinstance(document, dict) or not isinstance(document.get("traceEvents"), list):
            raise InputError("is not a profiler trace; only traces are imported several at a time")
        if "distributedInfo" not in document:
            raise InputError("has no distributedInfo, so no rank; profile a distributed run")
        info = Keys(document["distributedInfo"], "distributedInfo.")
        trace = DeviceTrace(document["traceEvents"])
        rank = info.whole("rank", 0, low=0)
        return _Device(
            rank, info.whole("world_size", 1), trace.passes(), trace.steps, trace.stages_at_least
        )


def _load(path: Path) -> Any:
    text = read_text(path, MAX_TRACE_BYTES)
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        problem = f"is not a whole trace ({str(error)[:100]}); export it again, of one step"
        raise InputError(problem) from None


Samples = dict[tuple[int, str], list[float]]  # seconds, by stage and kind of pass


def _pipeline(imported: Imported, devices: list[_Device]) -> tuple[list[str], Samples]:
    """The order of each rank's first step, and the times of all steps and all replicas."""
    rows: dict[int, str] = {}  # by the rank's first stage
    samples: Samples = defaultdict(list)
    is_marked = any(timed.stage is not None for timed in devices[0].passes)
    ranks = [0] * len(devices) if is_marked else _ranks_of_unmarked(imported, devices)
    for device, rank in zip(devices, ranks, strict=True):
        stages = [rank if timed.stage is None else timed.stage for timed in device.passes]
        for stage, timed in zip(stages, device.passes, strict=True):
            samples[stage, timed.kind].append(timed.seconds)
        if is_marked:
            cells = list(dict.fromkeys(timed.cell for timed in device.passes))
            rank = min((t.stage for t in device.passes if t.stage is not None), default=0)
        else:
            cells = [f"{rank}{t.cell}" for t in device.passes[: len(device.passes) // device.steps]]
        rows.setdefault(rank, ",".join(cells))
    return [row for _, row in sorted(rows.items())], samples


def _ranks_of_unmarked(imported: Imported, devices: list[_Device]) -> list[int]:
    world_size = devices[0].world_size
    ranks = imported.count("parallel.pp", world_size)
    found = [device.rank * ranks // world_size for device in devices]
    if lacking := sorted(set(range(min(ranks, len(found) + 8))) - set(found)):
        raise InputError(
            f"lacks the traces of pipeline ranks {lacking}; name their files too, or, if "
            f"the {world_size} processes are not all stages, add --set parallel.pp=N"
        )
    if "parallel.pp" not in imported.changes:
        imported.assumed.append("each process is one stage; otherwise add --set parallel.pp=N")
    return found


def _stage_times(imported: Imported, samples: Samples, stages: int) -> NDArray[np.float64]:
    """One line for each stage, with the median seconds of each of `_PASSES`."""

    def median(stage: int, kind: str) -> float:
        return statistics.median(samples.get((stage, kind)) or [0.0])

    times = []
    for stage in range(stages):
        forward, inputs, weights = (median(stage, kind) for kind in "FIW")
        if stage == 0 or not weights:  # the first stage's input gradient is only a wait
            inputs = weights = (weights or median(stage, "B")) / 2
        if not forward or not weights:
            raise InputError(f"has no time for a pass of stage {stage}; trace a whole step")
        times.append((forward, inputs, weights))
    if not median(stages - 1, "W"):
        imported.assumed.append("a whole backward is half input gradient and half weight gradient")
    return np.array(times)


def _costs(times: NDArray[np.float64], stages: int) -> dict[str, Any]:
    """For any number of stages, as if the layers within each traced stage were alike."""
    reached = np.cumsum(np.vstack([np.zeros(len(_PASSES)), times]), axis=0)
    depths = np.linspace(0, len(times), stages + 1)
    forward, inputs, weights = (
        np.diff(np.interp(depths, range(len(reached)), r)) for r in reached.T
    )
    weights[0], inputs[0] = weights[0] + inputs[0], 0  # as torch runs the first stage's backward
    columns = zip(_PASSES, (forward, inputs, weights), strict=True)
    return {name: [float(f"{time:.5g}") for time in column] for name, column in columns}


def _entry_for(schedule: Schedule, rows: list[str]) -> dict[str, Any]:
    """The traced schedule by its name, if its order is that of a named one."""
    chunks = max(Counter(schedule.placement).values())
    shape = Shape(schedule.ranks, chunks, schedule.microbatches, framework="torch")
    for name in Torch().built_in:
        if FAMILIES[name].any_chunks or FAMILIES[name].chunks == chunks:
            with suppress(InputError):
                if all(map(np.array_equal, generate(name, shape).rows, schedule.rows)):
                    return {"name": name, "label": f"traced-{name}", "chunks": chunks}
    return {"label": "traced", "rows": rows}


def _alternatives(traced: dict[str, Any], schedule: Schedule) -> list[str]:
    def runs(name: str) -> bool:
        shape = Shape(schedule.ranks, FAMILIES[name].chunks, schedule.microbatches, None, "torch")
        return Torch().refusal(name, shape) is None

    return [name for name in _ALTERNATIVES if name != traced.get("name") and runs(name)]


def _with_costs(imported: Imported, given: Any, times: NDArray[np.float64], ranks: int) -> Any:
    """A schedule with another number of stages gets costs of its own."""
    entry = ScheduleEntry.parse(given, "schedules")
    family = FAMILIES.get(entry.name or "")
    stages = ranks * (entry.chunks or (family.chunks if family else 1))
    if not entry.name or entry.costs or stages == len(times) or "costs.layers" in imported.changes:
        return given
    note = "schedules with other stages share out the traced times evenly along the model"
    imported.assumed += [note] * (note not in imported.assumed)
    own = _costs(times, stages)
    return (given if isinstance(given, dict) else {"name": given}) | {"costs": own}
