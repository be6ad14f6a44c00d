"""The scenario that the page opens with: the only moment at which files are read."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipesim.formats.scenario_yaml import Changes, dump_scenario
from pipesim.measured import read_believing
from pipesim.schedule.torch_csv import format_schedule, read_schedule
from pipesim.spec.settings import Settings
from pipesim.ui.requests import settings_of


@dataclass(frozen=True)
class Start:
    """The page's command is `pipesim run NAME`, with what differs from `saved`."""

    name: str
    saved: Settings
    settings: Settings


def start_from(scenario: Path, changes: Changes) -> Start:
    return Start(str(scenario), _read(scenario, {}), _read(scenario, changes))


def _read(scenario: Path, changes: Changes) -> Settings:
    draft = read_believing(scenario, changes)
    settings, listed = dict(draft.settings), draft.settings.get("schedules")
    if isinstance(listed, list | dict):
        with draft.placing_errors():
            entries = listed if isinstance(listed, list) else [listed]
            settings["schedules"] = list(map(_with_rows, entries))
    return settings_of(dump_scenario(settings))  # as they will come back from the page


def _with_rows(entry: Any) -> Any:
    if not isinstance(entry, dict) or not isinstance(entry.get("csv"), str):
        return entry
    others = dict(entry)
    file = Path(others.pop("csv"))
    return {"label": file.stem, "rows": format_schedule(read_schedule(file)).splitlines()} | others
