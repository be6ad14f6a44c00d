from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from pipesim.cli.console import (
    JsonOption,
    OutputOption,
    ScenarioArgument,
    SetOption,
    deliver,
    warn,
)
from pipesim.files import claim, write_companion
from pipesim.formats.exports import FORMATS, export
from pipesim.formats.scenario_yaml import load_scenario, parse_changes

FormatOption = Annotated[str, typer.Option("--to", metavar="FORMAT", help=", ".join(FORMATS) + ".")]
ScheduleOption = Annotated[
    str | None, typer.Option(metavar="LABEL", help="Default: the fastest that the format can hold.")
]


def command(
    scenario: ScenarioArgument,
    to: FormatOption,
    schedule: ScheduleOption = None,
    output: OutputOption = None,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write launch settings, a schedule file, a trace or a graph."""
    to_file = output and (os.path.isfile(output) or not os.path.exists(output))  # and not to a pipe
    csv_file = Path("schedule.csv")
    if output and to_file:
        csv_file = output.parent / f"{output.stem}.schedule.csv"
    loaded = load_scenario(scenario, parse_changes(changes or []))
    claim(output)
    exported = export(loaded, to, schedule, str(csv_file))
    for warning in exported.warnings:
        warn(warning)
    text = exported.text
    if exported.schedule_csv and output and to_file:
        text += write_companion(csv_file, exported.schedule_csv, named_in=output)
        print(f"wrote the schedule to {csv_file}", file=sys.stderr)
    elif exported.schedule_csv:
        warn(f"these settings load {csv_file}; -o FILE writes both files, as does --to torch-csv")
    deliver(text, output, exported.to_dict() if as_json else None)
