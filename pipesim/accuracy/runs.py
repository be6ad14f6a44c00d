"""Measured runs: the rows of a runs table, or a Megatron log, each as a job and its figures."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pipesim.accuracy.spreadsheet import Row, Sheet, read_sheet
from pipesim.errors import InputError, placed_in, shown
from pipesim.files import is_file, read_start
from pipesim.formats.scenario_yaml import Changes, Draft
from pipesim.formats.yaml_text import parse_yaml
from pipesim.spec.document import Cluster, Document, Parallel, ScheduleEntry, Training
from pipesim.spec.job import Job, Workload
from pipesim.spec.measured import Measured
from pipesim.spec.model import Model
from pipesim.spec.section import Section
from pipesim.spec.settings import with_changes

TABLE_SUFFIXES = (".csv", ".tsv")
_SECTIONS: dict[str, type[Section]] = {
    "model": Model,
    "schedule": ScheduleEntry,
    "measured": Measured,
    "cluster": Cluster,
    "parallel": Parallel,
    "training": Training,
}
_OTHER_NAMES = {
    "cluster.accelerator": "gputype devicetype hardware",
    "cluster.devices": "gpu gpus npus world nodes",
    "parallel.pp": "pipeline pipe stages",
    "parallel.tp": "tensor",
    "parallel.cp": "context",
    "parallel.ep": "expert",
    "parallel.zero": "fsdp sharding distributedoptimizer",
    "parallel.sequence_parallel": "sp",
    "training.seq_len": "seq seqlength sequencelength contextlength maxlength",
    "training.global_batch": "gbs batch",
    "training.micro_batch": "mbs micro microbatch",
    "training.dtype": "precision fp8",
    "training.recompute": "recompute recomputation checkpointing",
    "training.lora.rank": "lora",
    "schedule.chunks": "vp vpp virtual",
    "measured.out_of_memory": "oom",
}
_TELLING_WORDS = {"pp", "tp", "cp", "ep", "zero", "micro", "batch", "virtual", "lora", "recompute"}
_TELLING_WORDS |= {"recomputation", "checkpointing", "precision", "chunks", "dtype", "seq"}
_FILLERS = {"size", "num", "n", "of", "count", "degree", "stage", "level", "use", "enable"}
_FILLERS |= {"parallel", "parallelism", "model"}
_REMARK_WORDS = {
    "",
    "id",
    "no",
    "nr",
    "name",
    "label",
    "source",
    "note",
    "notes",
    "comment",
    "date",
}
_REMARK_WORDS |= {"comments", "url", "assumed", "quality", "software", "machine", "other", "run"}
_UNITS = {"s": "s sec secs seconds", "gib": "gib", "mib": "mib", "kib": "kib"}
_OTHER_UNIT = re.compile(r"[mµun]s|milli\w+|min\w*|h|hours?|[kmgt]i?b|bytes|k|k ?tokens|thousands?")


@dataclass(frozen=True, eq=False)
class Run:
    id: str
    source: str
    job: Job
    work: Workload
    measured: Measured
    file: Path
    line: int | None = None
    warnings: tuple[str, ...] = ()


def read_runs(path: Path, changes: Changes | None = None) -> list[Run]:
    """`changes` are set in every run. A file that is no table by name or header is a log."""
    if path.suffix.lower() not in TABLE_SUFFIXES and not _has_header(path):
        return [_logged_run(path, changes or {})]
    sheet = read_sheet(path, "measured.", _is_remark)
    with placed_in(path):
        warnings = _check_columns(sheet)
    rows = [row for row in sheet.rows if not all(map(_is_remark, row.cells))]
    if not (runs := [_run(row, path, changes or {}) for row in rows]):
        raise InputError("has no runs; add a row under the header", file=path)
    warnings += [f"line {line} is a total or a comment, and no run" for line in sheet.skipped]
    return [replace(runs[0], warnings=tuple(f"{path}: {text}" for text in warnings)), *runs[1:]]


def _has_header(path: Path) -> bool:
    # If it is no file, the table's reader says what is wrong with it.
    return not is_file(path) or bool(re.search(r"(?i)measured\.\w", read_start(path, 8192)))


def _is_remark(column: str) -> bool:
    """Columns such as id, source and note, which say nothing about the job."""
    is_dotted = re.fullmatch(r"[a-z]\w+(\.[a-z0-9].*)", column) or column.startswith("measured.")
    is_section = column in ("schedule", *Document.model_fields) and column not in (
        "name",
        "version",
    )
    return not (is_dotted or is_section)


def _check_columns(sheet: Sheet) -> list[str]:
    """Refuse a setting under another name, and another unit. Returns the warnings."""
    lines = {column: row.line for row in reversed(sheet.rows) for column in row.cells}
    remarks = [column for column in lines if _is_remark(column)]
    for column in remarks:
        if (key := _meant_key(column)) and key not in lines:
            problem = (
                f"unknown key; rename the column to {key}, or to note_{column} to leave it out"
            )
            raise InputError(problem, key=column, line=lines[column])
    for column, unit in (sheet.units.cells if sheet.units else {}).items():
        usual = _UNITS.get(column.rpartition("_")[2], "") if not _is_remark(column) else ""
        if _OTHER_UNIT.fullmatch(word := unit.strip("()[] ").lower()) and word not in usual.split():
            problem = f"is not read in {shown(unit)}; convert its cells, and remove that unit"
            raise InputError(problem, key=column, line=sheet.units and sheet.units.line)
    unread = [column for column in remarks if _REMARK_WORDS.isdisjoint(re.split(r"[\W_]", column))]
    return [f"these columns are not read: {', '.join(unread)}"] * bool(unread)


def _meant_key(column: str) -> str | None:
    words = re.findall(r"[a-z0-9]+", re.sub(r"_?[(\[].*", "", column))
    if not words or not _REMARK_WORDS.isdisjoint(words):
        return None
    spelled = _keys_by_spelling()
    likeness = difflib.get_close_matches(bare := _bare(words), spelled, n=1, cutoff=0.9)
    telling = (spelled[word] for word in words if word in _TELLING_WORDS)
    return spelled[likeness[0]] if likeness and bare else next(telling, None)


def _bare(words: Iterable[str]) -> str:
    return "".join(word for word in words if word not in _FILLERS)


@cache
def _keys_by_spelling() -> dict[str, str]:
    keys = [f"{name}.{key}" for name, section in _SECTIONS.items() for key in section.model_fields]
    return {
        **{_bare(re.split(r"[._]", key)[start:]): key for key in keys for start in (0, 1)},
        **{word: key for key, words in _OTHER_NAMES.items() for word in words.split()},
    }


def _run(row: Row, path: Path, changes: Changes) -> Run:
    settings: dict[str, Any] = {"schedules": [{}]}
    figures = {}
    try:
        for column in sorted(row.cells, key=len):  # `model` goes before `model.layers`
            section, _, key = column.partition(".")
            if section == "measured":
                figures[key] = row.cells[column]
            elif not _is_remark(column):
                own = f"schedules.0.{key or 'name'}" if section == "schedule" else column
                settings[own] = _value(row.cells[column], column)
        if not {"schedules.0.csv", "schedules.0.rows"} & settings.keys():
            settings.setdefault("schedules.0.name", "1f1b")
        measured = _measured(figures)
        jobs = Draft(with_changes({}, settings), path).changed(changes).build().jobs
        job, work = _only_job(jobs)
    except InputError as error:
        raise in_table(error, path, row.line) from None
    name, source = row.cells.get("id", f"line {row.line}"), row.cells.get("source", path.stem)
    return Run(
        " ".join(name.split()), " ".join(source.split()), job, work, measured, path, row.line
    )


def in_table(error: InputError, path: Path, line: int | None) -> InputError:
    """A scenario's error, with the row's line and the column's name."""
    key = error.key and error.key.replace("schedules.0", "schedule")
    return InputError(error.problem, key=key, file=path, line=line)


def _value(cell: str, column: str) -> Any:
    try:
        return parse_yaml(cell).value if cell.startswith(("[", "{")) else cell
    except InputError as error:
        raise InputError(error.problem, key=column) from None


def _measured(figures: Mapping[str, Any]) -> Measured:
    measured = Measured.parse(figures, "measured")
    if measured.out_of_memory and measured.step_time_s:
        problem = "is true for a run with a step time; write false, or clear the time"
        raise InputError(problem, key="measured.out_of_memory")
    if not (measured.step_time_s or measured.peak_memory_gib or "out_of_memory" in figures):
        raise InputError("missing; add it, for example 4.2", key="measured.step_time_s")
    return measured


def _only_job(jobs: tuple[Job, ...]) -> tuple[Job, Workload]:
    if len(jobs) > 1:
        raise InputError("a run has one schedule; give it as schedule.name", key="schedules")
    if not isinstance(work := jobs[0].work, Workload):
        raise InputError("a run needs a model and a cluster; remove it", key="costs")
    return jobs[0], work


def _logged_run(path: Path, changes: Changes) -> Run:
    from pipesim.formats.imports import import_log_file

    log = import_log_file(path, changes)
    scenario = log.scenario()
    job, work = _only_job(scenario.jobs)
    if not scenario.measured:
        problem = "has no timed iteration after the first; log at least two intervals"
        raise InputError(problem, file=path)
    warnings = tuple(f"{path}: {sentence}" for sentence in (*log.unmodelled, *log.assumed))
    return Run(path.name, "logs", job, work, scenario.measured, path, warnings=warnings)
