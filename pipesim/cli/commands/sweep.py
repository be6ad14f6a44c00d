from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, cast

import typer

from pipesim.cli.console import (
    JsonOption,
    NoReportOption,
    ScenarioArgument,
    SetOption,
    console,
    print_json,
)
from pipesim.cli.progress import progress
from pipesim.cli.tables import print_item, print_table
from pipesim.formats.scenario_yaml import parse_changes, read_draft
from pipesim.report.folder import claim_report, default_folder, write_folder
from pipesim.sim.timeline import Engine

INTERRUPTED = 130
JOURNAL_NAME = "rows.jsonl"

VaryOption = Annotated[
    list[str] | None,
    typer.Option("--vary", metavar="KEY=A,B,C", help="A key's values; repeat it for a grid."),
]
OutOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="The report's folder; default reports/NAME-sweep."),
]
WorkersOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=1024, help="Processes; default one a core.")
]
DaskOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")
]
EngineOption = Annotated[
    str, typer.Option(metavar="NAME", help="simpy, or fast, in which no port is shared.")
]


def command(
    scenario: ScenarioArgument,
    vary: VaryOption = None,
    out: OutOption = None,
    no_report: NoReportOption = False,
    workers: WorkersOption = None,
    dask: DaskOption = None,
    engine: EngineOption = "simpy",
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate a grid of scenarios, to a table and plots.

    If it is interrupted, run it again to resume.
    """
    from pipesim.report.sweep.table import reasons, sweep_table, verdict
    from pipesim.search.sweep import name_of, parse_vary, sweep

    grid, fixed = parse_vary(vary or []), parse_changes(changes or [])
    name = name_of(read_draft(scenario, fixed))
    folder = None if no_report else out or default_folder(f"{name}-sweep")
    claim_report(folder, "sweep", grid)
    with _progress(is_saved=folder is not None) as progress:
        found = sweep(
            scenario,
            grid,
            fixed,
            engine=cast(Engine, engine),
            workers=workers,
            dask=dask,
            journal=folder and folder / JOURNAL_NAME,
            progress=progress,
        )
    if folder:
        from pipesim.report.sweep.files import sweep_files

        write_folder(folder, sweep_files(found))
    if as_json:
        print_json(found.to_dict())
        return
    screen = console()
    print_table(screen, sweep_table(found))
    for number, reason in enumerate(reasons(found), 1):
        print_item(screen, reason, marker=f"({number}) ")
    screen.print()
    print_item(screen, verdict(found), style="bold")
    if folder:
        screen.print(f"\nReport: {folder / 'report.html'}", soft_wrap=True)


@contextmanager
def _progress(is_saved: bool) -> Iterator[Callable[[int, int], None]]:
    is_first = True

    def show(done: int, total: int) -> None:
        nonlocal is_first
        if is_first and done:
            print(f"Resuming: {done:,} of {total:,} points are done.", file=sys.stderr)
        is_first = False
        draw(done, total)

    try:
        with progress("Sweeping", "points") as draw:
            yield show
    except KeyboardInterrupt:
        advice = " The finished points are saved: run the same command to resume." * is_saved
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
