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
from pipesim.files import claim, note_input, write_companion
from pipesim.formats.exports import FORMATS, export
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.measured import load_believing

FormatOption = Annotated[str, typer.Option("--to", metavar="FORMAT", help=", ".join(FORMATS) + ".")]
ScheduleOption = Annotated[
    str | None, typer.Option(metavar="LABEL", help="Default: the fastest that the format can hold.")
]
ScriptOption = Annotated[
    Path | None,
    typer.Option(
        "--changes",
        metavar="FILE",
        readable=False,
        help="Print only what to edit in this Megatron script.",
    ),
]


def command(
    scenario: ScenarioArgument,
    to: FormatOption,
    schedule: ScheduleOption = None,
    script: ScriptOption = None,
    output: OutputOption = None,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write launch settings, a schedule file, a trace or a graph."""
    is_pipe = output and os.path.exists(output) and not os.path.isfile(output)
    file = None if is_pipe else output
    csv_file = file.parent / f"{file.stem}.schedule.csv" if file else Path("schedule.csv")
    loaded = load_believing(scenario, parse_changes(changes or []))
    if script:
        note_input(script)
    claim(output)
    exported = export(loaded, to, schedule, str(csv_file), script)
    for warning in exported.warnings:
        warn(warning)
    for sentence in exported.not_modelled:
        warn(f"not modelled, so not written: {sentence}")
    if variables := " ".join(f"{name}={value}" for name, value in exported.environment.items()):
        print(f"launch with {variables} in the environment", file=sys.stderr)
    if exported.checked_against:
        print(f"checked against {exported.checked_against}", file=sys.stderr)
    text = exported.text
    if exported.schedule_csv and file:
        text += write_companion(csv_file, exported.schedule_csv, named_in=file)
        print(f"wrote the schedule to {csv_file}", file=sys.stderr)
    elif exported.schedule_csv:
        warn(f"these settings load {csv_file}; -o FILE writes both files, as does --to torch-csv")
    deliver(text, output, exported.to_dict() if as_json else None)
