"""Measured runs: the rows of a runs table, or a Megatron log, each as a job and its figures."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipesim.accuracy.spreadsheet import Row, read_rows
from pipesim.errors import InputError
from pipesim.formats.scenario_yaml import Changes, Draft
from pipesim.formats.yaml_text import parse_yaml
from pipesim.spec.document import Cluster, Document, Parallel, Training
from pipesim.spec.job import Job, Workload
from pipesim.spec.measured import Measured
from pipesim.spec.section import Section
from pipesim.spec.settings import with_changes
from pipesim.units import GIB

PUBLISHED_RUNS = Path(__file__).parent.parent / "data" / "runs.csv"
TABLE_SUFFIXES = (".csv", ".tsv")
_SECTIONS: tuple[type[Section], ...] = (Cluster, Parallel, Training)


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
    rows = read_rows(path, "measured.", _is_remark)
    runs = [_run(row, path, changes or {}) for row in rows if not all(map(_is_remark, row.cells))]
    if not runs:
        raise InputError("has no runs; add a row under the header", file=path)
    return runs


def _has_header(path: Path) -> bool:
    if not os.path.isfile(path):
        return True  # the table's reader says what is wrong with it
    with path.open("rb") as file:
        return b"measured." in file.read(8192).replace(b"\0", b"").lower()


def _is_remark(column: str) -> bool:
    """Columns such as id, source and note, which say nothing about the job."""
    if "." in column or column == "schedule" or column in Document.model_fields:
        return column == "name"
    return not any(column in section.model_fields for section in _SECTIONS)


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
    from pipesim.formats.megatron.log import read_log

    log = read_log(path, changes)
    job, work = _only_job(log.scenario().jobs)
    time_s, peak_bytes = log.measured.step_time_s, log.measured.peak_memory_bytes
    if not time_s and not peak_bytes:
        problem = "has no timed iteration after the first; log at least two intervals"
        raise InputError(problem, file=path)
    figures = {"step_time_s": time_s, "peak_memory_gib": peak_bytes and peak_bytes / GIB}
    measured = Measured.parse(figures | {"memory_kind": "allocated"}, "measured")
    warnings = tuple(f"{path}: {sentence}" for sentence in (*log.unmodelled, *log.assumed))
    return Run(path.name, "logs", job, work, measured, path, warnings=warnings)
