"""A grid of scenarios: every combination of some keys' values, simulated to one row a schedule."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from pipesim.errors import InputError, ScenarioError, shown, suggest
from pipesim.files import read_text
from pipesim.formats.scenario_yaml import Changes, Draft, Source
from pipesim.formats.yaml_text import parse_yaml
from pipesim.measured import load_believing, read_believing
from pipesim.resolve import simulate_job
from pipesim.schedule.catalog import AUTO_CHUNKS, FAMILIES
from pipesim.search.journal import Journal, Row, fingerprint
from pipesim.sim.result import Result
from pipesim.sim.timeline import Engine
from pipesim.spec.scenario import Scenario, build_scenario
from pipesim.spec.settings import Settings, schedule_entries, tidy_settings

if TYPE_CHECKING:
    import pandas as pd

SWEEP_VERSION = 1
MAX_POINTS = 20_000
FIELDS = (
    *("label", "step_time_s", "bubble_fraction", "tokens_per_s", "mfu", "fits", "marginal"),
    *("device_memory_bytes", "peak_in_flight", "microbatches", "devices"),
    *("jitter_median_s", "jitter_p99_s", "warning", "error"),
)


@dataclass(frozen=True, eq=False)
class Sweep:
    """A row has the varied `keys` and then `FIELDS`. `resumed` points came from the journal."""

    name: str
    keys: tuple[str, ...]
    rows: list[Row]
    resumed: int = 0

    def __repr__(self) -> str:
        return f"Sweep({self.name!r}, keys={list(self.keys)}, rows={len(self.rows)})"

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html(index=False, max_rows=60))

    def to_dict(self) -> dict[str, Any]:
        keys = list(self.keys)
        return {"version": SWEEP_VERSION, "name": self.name, "keys": keys, "rows": self.rows}

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.rows)


def sweep(
    source: Source,
    vary: Mapping[str, Iterable[Any]],
    changes: Changes | None = None,
    *,
    engine: Engine = "simpy",
    workers: int | None = None,
    dask: str | None = None,
    journal: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Sweep:
    """Simulate the scenario for every combination of the values that `vary` lists by dotted key.

    `workers` defaults to all local cores, and `dask` is a scheduler's address. Finished points are
    appended to the file `journal`, and those already in it are not simulated again. `progress` is
    told how many points are done, and of how many. Raises ScenarioError if no point is valid.
    """
    from pipesim.search.workers import as_finished

    if engine not in get_args(Engine):
        raise InputError(f"is unknown; {suggest(str(engine), get_args(Engine))}", key="engine")
    draft, grid = read_believing(source, changes), _grid(vary)
    points = [_settings_at(draft, point) for point in grid]
    _require_one_valid(draft, grid, points)
    names = [fingerprint(engine, point) for point in points]
    saved = Journal(Path(journal) if journal else None, FIELDS)
    resumed = sum(name in saved.rows for name in names)
    waiting = {name: at for name, at in zip(names, points, strict=True) if name not in saved.rows}
    report = progress or (lambda done, total: None)
    report(done := len(grid) - len(waiting), len(grid))
    for name, rows in as_finished(partial(rows_at, engine=engine), waiting, workers, dask):
        saved.add(name, rows)
        report(done := done + 1, len(grid))
    rows = [at | row for at, name in zip(grid, names, strict=True) for row in saved.rows[name]]
    return Sweep(name_of(draft), tuple(grid[0]), rows, resumed)


def name_of(draft: Draft) -> str:
    return str(draft.settings.get("name") or (draft.file.stem if draft.file else "scenario"))


def parse_vary(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """What `--vary KEY=A,B,C` options stand for. Values are YAML, so `[4,4],[5,3]` is two."""
    vary: dict[str, list[Any]] = {}
    for assignment in assignments:
        written, _, text = assignment.partition("=")
        if not (key := written.strip().lower()) or not text.strip():
            example = "such as parallel.pp=2,4,8"
            raise InputError(f"--vary {shown(assignment)} is not KEY=A,B,C, {example}")
        if key in vary:
            raise InputError("is given twice; list all its values in one", key=f"--vary {key}")
        try:
            vary[key] = parse_yaml(f"[{text}]").value
        except InputError as error:
            raise InputError(error.problem, key=f"--vary {key}") from None
    return vary


def _grid(vary: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    if not isinstance(vary, Mapping) or not vary:
        raise ScenarioError("nothing to vary; give a key's values, as --vary parallel.pp=2,4,8")
    values = {}
    for key, given in vary.items():
        is_listed = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        listed = list(itertools.islice(given, MAX_POINTS + 1)) if is_listed else []
        if not listed:
            raise ScenarioError("needs a list of values to vary over, such as [2, 4]", key=key)
        values[key] = [_finite(value) for value in tidy_settings({"": listed})[""]]
    if (count := math.prod(map(len, values.values()))) > MAX_POINTS:
        problem = f"{count:,} points are past the limit of {MAX_POINTS:,}; vary fewer values"
        raise ScenarioError(problem)
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


def _finite(value: Any) -> Any:
    """JSON has no infinity. As text it is refused all the same, and its row can be written."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _settings_at(draft: Draft, point: Changes) -> Settings | str:
    """Settings that need no file, so that any machine can run them, or why there are none."""
    try:
        settings = draft.changed(point).settings
        for entry in schedule_entries(settings.get("schedules")):
            if isinstance(entry, dict) and "rows" not in entry and "csv" in entry:
                file = Path(str(entry.pop("csv")))
                entry.update(rows=read_text(file), label=entry.get("label", file.stem))
    except InputError as error:
        return _reason(error, draft.file)
    return settings


def _require_one_valid(draft: Draft, grid: list[Row], points: list[Settings | str]) -> None:
    """A grid without one valid point has a mistake, such as a misspelt key, and not findings."""
    if not any(isinstance(part, Scenario) for point in points for part in _parts_at(point)):
        draft.changed(grid[0]).build()


def rows_at(point: Settings | str, engine: Engine) -> list[Row]:
    rows: list[Row] = []
    for part in _parts_at(point):
        rows += _simulated(part, engine) if isinstance(part, Scenario) else [part]
    return rows


def _parts_at(point: Settings | str) -> list[Scenario | Row]:
    """A schedule that cannot run at this point is a row of its own, and spares the others."""
    if isinstance(point, str):
        return [_invalid(point)]
    try:
        return [load_believing(point) if "measured" in point else build_scenario(point)]
    except InputError as error:
        whole = _invalid(_reason(error))
    parts: list[Scenario | Row] = []
    entries = _labelled(schedule_entries(point.get("schedules")))
    for number, entry in enumerate(entries):
        try:
            parts.append(build_scenario(point | {"schedules": [entry]}))
        except InputError as error:
            reason = _reason(error).replace("schedules.0", f"schedules.{number}")
            parts.append(_invalid(reason, str(entry["label"])))
    all_alike = all(isinstance(part, dict) and part["error"] == whole["error"] for part in parts)
    return [whole] if all_alike or len(entries) == 1 else parts


def _labelled(entries: list[Any]) -> list[Settings]:
    """With the labels that they have side by side."""
    mappings = [entry if isinstance(entry, dict) else {"name": entry} for entry in entries]
    labels: list[str] = []
    for entry in mappings:
        label = str(entry.get("name", "custom"))
        namesakes = (other for other in mappings if other.get("name") == label)
        usual = FAMILIES[label].chunks if label in FAMILIES else AUTO_CHUNKS[0]
        if len({str(other.get("chunks", usual)) for other in namesakes}) > 1:
            label += f"-v{entry.get('chunks', usual)}"
        numbered = (label, *(f"{label}-{n}" for n in range(2, len(mappings) + 2)))
        labels.append(entry.get("label") or next(n for n in numbered if n not in labels))
    return [entry | {"label": label} for entry, label in zip(mappings, labels, strict=True)]


def _simulated(scenario: Scenario, engine: Engine) -> list[Row]:
    rows = []
    for job in scenario.jobs:
        try:
            rows.append(_row(simulate_job(job, engine), scenario))
        except InputError as error:
            rows.append(_invalid(_reason(error), job.label))
    return rows


def _row(result: Result, scenario: Scenario) -> Row:
    job, work, ranks = result.job, result.workload, result.memory
    left_out = (f"not modelled: {text.removesuffix('.')}" for text in scenario.not_modelled)
    return {
        "label": result.label,
        "step_time_s": result.step_time_s,
        "bubble_fraction": result.bubble_fraction,
        "tokens_per_s": result.tokens_per_s,
        "mfu": result.mfu,
        "fits": result.fits,
        "marginal": result.marginal,
        "device_memory_bytes": work and round(max(rank.device_bytes for rank in ranks)),
        "peak_in_flight": max(rank.peak_in_flight for rank in ranks),
        "microbatches": job.shape.microbatches,
        "devices": work and job.shape.ranks * work.rank_devices,
        "jitter_median_s": result.jitter and result.jitter.median_s,
        "jitter_p99_s": result.jitter and result.jitter.p99_s,
        "warning": "; ".join([*result.warnings, *left_out]) or None,
        "error": None,
    }


def _invalid(reason: str, label: str | None = None) -> Row:
    return dict.fromkeys(FIELDS) | {"label": label, "error": reason}


def _reason(error: InputError, scenario_file: Path | None = None) -> str:
    file = None if error.file == scenario_file else error.file
    return str(InputError(error.problem, key=error.key, file=file))
