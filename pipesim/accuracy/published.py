"""The published runs that ship with pipesim; data/runs-sources.md credits them."""

from __future__ import annotations

import csv
from pathlib import Path

from pipesim.accuracy.runs import Run, read_runs
from pipesim.formats.scenario_yaml import Changes

_DATA = Path(__file__).parent.parent / "data"
TABLES = tuple(_DATA / name for name in ("runs.csv", "runs-modern.csv", "runs-lora.csv"))


def published_runs(changes: Changes | None = None) -> list[Run]:
    return [run for table in TABLES for run in read_runs(table, changes)]


def remarks() -> dict[str, dict[str, str]]:
    """Every cell of each run, by its id."""
    lines = (table.read_text(encoding="utf-8").splitlines() for table in TABLES)
    return {row["id"]: row for table in lines for row in csv.DictReader(table)}
