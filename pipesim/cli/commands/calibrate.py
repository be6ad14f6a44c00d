from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipesim.cli.console import JsonOption, SetOption, console, print_json, warn
from pipesim.cli.tables import print_item, print_table
from pipesim.files import claim, write_text
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.formats.yaml_text import dump_yaml
from pipesim.report.table import column
from pipesim.units import format_count, format_seconds

if TYPE_CHECKING:
    from pipesim.accuracy.calibration import Calibrated

FORMAT_VERSION = 1
SUSPECT_BEFORE = 0.35  # few published runs are off by more
SUSPECT_AFTER = 0.1

RunsArgument = Annotated[
    list[Path],
    typer.Argument(metavar="RUNS.csv", readable=False, help="Runs tables or Megatron logs."),
]
OutputOption = Annotated[
    Path, typer.Option("-o", "--output", metavar="FILE", readable=False, help="The file to write.")
]


def command(
    runs: RunsArgument, output: OutputOption, changes: SetOption = None, as_json: JsonOption = False
) -> None:
    """Fit a calibration to your own measured runs."""
    from pipesim.accuracy.calibration import calibrate
    from pipesim.accuracy.runs import read_runs

    settings = parse_changes(changes or [])
    measured = [run for path in runs for run in read_runs(path, settings)]
    claim(output)
    calibrated = calibrate(measured)
    for warning in [warning for run in measured for warning in run.warnings] + _doubts(calibrated):
        warn(warning)
    write_text(output, dump_yaml(calibrated.settings()))
    if as_json:
        print_json(_document(calibrated, output))
    else:
        _print_tables(calibrated, output)


def _doubts(calibrated: Calibrated) -> list[str]:
    doubts = []
    for before, after in zip(calibrated.before, calibrated.after, strict=True):
        for figure, was, now in (
            ("step time", before.time_error, after.time_error),
            ("memory", before.memory_error, after.memory_error),
        ):
            if was and now and (abs(was) > SUSPECT_BEFORE or abs(now) > SUSPECT_AFTER):
                doubts.append(
                    f"{before.run.id}: the predicted {figure} was off by {was:+.0%} and is now off "
                    f"by {now:+.0%}; check the run's settings and units"
                )
    return doubts


def _document(calibrated: Calibrated, output: Path) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "file": str(output),
        "changes": [
            {"profile": c.profile, "constant": c.name, "before": c.centre, "after": value}
            for c, value in calibrated.changes.items()
        ],
        "before": [prediction.to_dict() for prediction in calibrated.before],
        "after": [prediction.to_dict() for prediction in calibrated.after],
    }


def _print_tables(calibrated: Calibrated, output: Path) -> None:
    from pipesim.report.accuracy.published import signed_percent

    screen, before, after = console(), calibrated.before, calibrated.after
    print_table(
        screen,
        column("Run", [p.run.id for p in before], str, numeric=False)
        + column("Step", [p.run.measured.step_time_s for p in before], format_seconds, spare=1)
        + column("Error before", [p.time_error for p in before], signed_percent)
        + column("after", [p.time_error for p in after], signed_percent)
        + column("Memory error before", [p.memory_error for p in before], signed_percent)
        + column("after", [p.memory_error for p in after], signed_percent),
    )
    screen.print()
    changes = sorted(
        calibrated.changes.items(), key=lambda item: -abs(item[1] / item[0].centre - 1)
    )
    if changes:
        print_table(
            screen,
            column("Profile", [c.profile for c, _ in changes], str, numeric=False)
            + column("Constant", [c.name for c, _ in changes], str, numeric=False)
            + column("Was", [c.centre for c, _ in changes], "{:g}".format)
            + column("Now", [value for _, value in changes], "{:g}".format)
            + column("Change", [value / c.centre - 1 for c, value in changes], signed_percent),
        )
        screen.print()
    done = (
        f"Changed {format_count(len(changes), 'constant')} from {format_count(len(before), 'run')}"
    )
    print_item(screen, f"{done}. To use them, add to a scenario:")
    screen.print(f"  calibration: {output}", style="cyan", soft_wrap=True)
