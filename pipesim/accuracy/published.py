"""The published runs that ship with pipesim; data/runs-sources.md credits them."""

from __future__ import annotations

from pathlib import Path

from pipesim.accuracy.runs import Run, read_runs
from pipesim.formats.scenario_yaml import Changes

_DATA = Path(__file__).parent.parent / "data"
TABLES = tuple(_DATA / name for name in ("runs.csv", "runs-modern.csv", "runs-lora.csv"))
ONLY_CHECKED = frozenset(  # scored but never fitted; runs-sources.md says why
    f"{source}-{number:04}"
    for source, numbers in (
        ("deepseek-v3", (1, 2)),
        ("mindformers", (3, 4, 9, 28)),
        ("automodel", range(1, 7)),
    )
    for number in numbers
)


def published_runs(changes: Changes | None = None) -> list[Run]:
    return [run for table in TABLES for run in read_runs(table, changes)]
