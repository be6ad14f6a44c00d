from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from pipesim.cli.console import ScenarioArgument, SetOption, warn
from pipesim.errors import InputError
from pipesim.files import write_text
from pipesim.formats.exports import FORMATS, export
from pipesim.formats.scenario_yaml import load_scenario, parse_changes


def command(
    scenario: ScenarioArgument,
    to: Annotated[str, typer.Option("--to", metavar="FORMAT", help=", ".join(FORMATS) + ".")],
    schedule: Annotated[
        str | None,
        typer.Option(metavar="LABEL", help="Default: the fastest that the format can hold."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Default: standard output."),
    ] = None,
    changes: SetOption = None,
) -> None:
    """Write a schedule as a framework's launch settings, a schedule file, a trace or a graph."""
    to_file = out is not None and (out.is_file() or not out.exists())  # and not to a pipe
    csv_file = out.parent / f"{out.stem}.schedule.csv" if out and to_file else Path("schedule.csv")
    loaded = load_scenario(scenario, parse_changes(changes or []))
    if out and loaded.file and out.exists() and out.samefile(loaded.file):
        raise InputError("is the scenario being exported; choose another name for -o", file=out)
    exported = export(loaded, to, schedule, str(csv_file))
    for warning in exported.warnings:
        warn(warning)
    if exported.schedule_csv and to_file:
        write_text(csv_file, exported.schedule_csv)
        print(f"wrote the schedule to {csv_file}", file=sys.stderr)
    elif exported.schedule_csv:
        warn(f"these settings load {csv_file}; -o FILE writes both files, as does --to torch-csv")
    if out:
        write_text(out, exported.text)
    else:
        sys.stdout.write(exported.text)
