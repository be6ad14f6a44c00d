from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipesim.cli.console import (
    CHECK_FAILED,
    JsonOption,
    ScenarioArgument,
    SetOption,
    console,
    print_json,
    warn,
)
from pipesim.formats.scenario_yaml import load_scenario, parse_changes
from pipesim.report.folder import claim_report, default_folder, json_text, write_folder
from pipesim.units import format_count, format_seconds

if TYPE_CHECKING:
    from pipesim.execute.run import RealRun

_LEAST_CORE_SHARE = 0.95
_MOST_UNCERTAINTY = 0.02


def command(
    scenario: ScenarioArgument,
    timed: Annotated[
        bool | None,
        typer.Option("--measure/--no-measure", help="Time it; by default if each rank has a core."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="LABEL", help="The schedule whose task times are used."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed steps per schedule.")] = 7,
    timeout: Annotated[
        int, typer.Option(min=1, max=10**6, help="Seconds without progress that count as a hang.")
    ] = 60,
    out: Annotated[Path | None, typer.Option(help="Default: reports/NAME-execute.")] = None,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run each schedule's twin with a process per device; check its gradients, and time it."""
    from pipesim.execute.run import execute_scenario, failure_dict
    from pipesim.runtime.processes.launch import ProcessFailure

    loaded = load_scenario(scenario, parse_changes(changes or []))
    timed = _should_time(timed, loaded.jobs[0].shape.ranks)
    folder = out or default_folder(f"{loaded.name}-execute")
    claim_report(folder if timed or out else None, "execute")
    try:
        run = execute_scenario(
            loaded, timed=timed, source=source, repeats=repeats, timeout_s=timeout
        )
    except ProcessFailure as failure:
        print(f"error: {failure}", file=sys.stderr)
        if as_json:
            print_json(failure_dict(loaded.name, str(failure)))
        raise typer.Exit(CHECK_FAILED) from None
    if run.timing and (share := run.timing.core_share) < _LEAST_CORE_SHARE:
        warn(f"a rank had only {share:.0%} of a core, so the times mislead; stop other programs")
    elif run.timing and (doubt := run.timing.uncertainty) > _MOST_UNCERTAINTY:
        warn(f"the steps vary, so a median is only good to about {doubt:.0%}; raise --repeats")
    if not as_json:
        _show(run)
    if run.timing or out:
        print(f"Wrote {_write(run, folder)}", file=sys.stderr)
    if as_json:
        print_json(run.to_dict())
    if not run.passed:
        raise typer.Exit(CHECK_FAILED)


def _should_time(wanted: bool | None, ranks: int) -> bool:
    from pipesim.search.workers import local_cores

    if wanted is not False and ranks > (cores := local_cores()):
        effect = "the times will mislead" if wanted else "nothing is timed"
        shared = f"{ranks} ranks share {format_count(cores, 'core')}"
        warn(f"{shared}, so {effect}; use --set parallel.pp={cores}")
        return bool(wanted)
    return wanted is not False


def _write(run: RealRun, folder: Path) -> Path:
    from pipesim.report.accuracy.clocked import measured_plot

    pictures = {"measured.png": measured_plot(run.timing)} if run.timing else {}
    write_folder(folder, {"execute.json": json_text(run.to_dict()), **pictures})
    return folder


def _show(run: RealRun) -> None:
    from pipesim.cli.tables import print_item, print_table
    from pipesim.report.table import Cell, column

    out, checks = console(), run.checks
    processes = format_count(run.processes, "process", "processes")
    print_item(out, f"Gradients of a scaled-down twin on {processes}", style="bold")
    verdicts = {True: Cell("equal", "good"), False: Cell("DIFFERENT", "bad")}
    print_table(
        out,
        column("Schedule", [check.label for check in checks], str, numeric=False)
        + column("Gradients", [c.passed for c in checks], verdicts.__getitem__, numeric=False)
        + column("Against one process", [c.one_process_error for c in checks], "{:.1e}".format)
        + column("Against the full batch", [c.full_batch_error for c in checks], "{:.1e}".format)
        + column("Ran only", [check.twin.cut for check in checks], str, numeric=False),
    )
    if not run.timing:
        return
    timings = run.timing.schedules
    repeats = format_count(len(timings[0].measured), "repeat")
    out.print()
    title = f"Step time, predicted from the task times of {run.timing.source} (median of {repeats})"
    print_item(out, title, style="bold")
    print_table(
        out,
        column("Schedule", [one.label for one in timings], str, numeric=False)
        + column("Measured", [one.measured_s for one in timings], format_seconds)
        + column("Predicted", [one.predicted_s for one in timings], format_seconds)
        + column("Error", [one.error for one in timings], "{:+.1%}".format)
        + column("Ran only", [one.twin.cut for one in timings], str, numeric=False),
    )
