from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from pipesim.cli.console import ScenarioArgument, SetOption, warn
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
    csv_file = out.parent / f"{out.stem}.schedule.csv" if out else Path("schedule.csv")
    loaded = load_scenario(scenario, parse_changes(changes or []))
    exported = export(loaded, to, schedule, str(csv_file))
    for warning in exported.warnings:
        warn(warning)
    if exported.schedule_csv and out:
        write_text(csv_file, exported.schedule_csv)
        print(f"wrote the schedule to {csv_file}", file=sys.stderr)
    elif exported.schedule_csv:
        warn(f"these settings load {csv_file}; -o FILE writes both files, as does --to torch-csv")
    if out:
        write_text(out, exported.text)
    else:
        sys.stdout.write(exported.text)
