from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipesim.cli.console import JsonOption, NoReportOption, SetOption, console, print_json, warn
from pipesim.cli.tables import print_item, print_table
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.units import format_count

if TYPE_CHECKING:
    from pipesim.accuracy.prediction import Prediction
    from pipesim.accuracy.runs import Run

FORMAT_VERSION = 1
LISTED_RUNS = 20  # a table of more runs shows only the worst
WORST_RUNS = 5
MAX_WORKERS = 4  # the largest published runs take some 500 MB each
RUNS_PER_WORKER = 25

RunsArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="RUNS.csv",
        readable=False,
        help="A runs table or a Megatron log; by default the published runs.",
    ),
]
OutOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="The folder for the plot and the table.")
]
CalibrationOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", readable=False, help="Predict with this calibration."),
]
WorkersOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=256, help="Processes; by default up to 4.")
]
QuickOption = Annotated[
    bool, typer.Option("--quick", help="Use the fast engine, and search little for auto.")
]


def command(
    runs: RunsArgument = None,
    out: OutOption = Path("reports", "validation"),
    no_report: NoReportOption = False,
    calibration: CalibrationOption = None,
    quick: QuickOption = False,
    workers: WorkersOption = None,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare predicted time and memory with measured runs."""
    from pipesim.accuracy.published import published_runs
    from pipesim.accuracy.runs import read_runs
    from pipesim.report.accuracy.published import accuracy_plot
    from pipesim.report.csv_text import csv_text
    from pipesim.report.folder import claim_report, json_text, write_folder

    settings = parse_changes(changes or [])
    if calibration:
        settings["calibration"] = str(calibration.absolute())
    measured = read_runs(runs, settings) if runs else published_runs(settings)
    claim_report(None if no_report else out, "validate")
    predictions = _predict(measured, quick, workers)
    document = _document(predictions)
    if not no_report:
        tables = {
            "validation.csv": csv_text(document["runs"]),
            "validation.json": json_text(document),
        }
        write_folder(out, {"predicted-measured.png": accuracy_plot(predictions), **tables})
    if as_json:
        print_json(document)
        return
    _print_tables(predictions, were_fitted=runs is None)
    if not no_report:
        console().print(f"\nPlot: {out / 'predicted-measured.png'}", soft_wrap=True)


def _predict(runs: list[Run], quick: bool, workers: int | None) -> list[Prediction]:
    from rich.progress import track

    from pipesim.accuracy.prediction import predict
    from pipesim.search.workers import as_finished, local_cores

    for warning in (warning for run in runs for warning in run.warnings):
        warn(warning)
    workers = workers or min(local_cores(), MAX_WORKERS, 1 + len(runs) // RUNS_PER_WORKER)
    numbered = {str(number): run for number, run in enumerate(runs)}
    finished = as_finished(partial(predict, quick=quick), numbered, workers, dask=None)
    first = next(finished)  # the workers are forked before the progress bar starts its thread
    screen = console(stderr=True)
    hidden = not screen.is_terminal
    rest = track(
        finished, "Simulating", len(runs) - 1, console=screen, transient=True, disable=hidden
    )
    predictions = dict([first, *rest])
    return [predictions[number] for number in numbered]


def _document(predictions: list[Prediction]) -> dict[str, Any]:
    from pipesim.accuracy.scores import overall, scores_by_source

    by_source = scores_by_source(predictions)
    return {
        "version": FORMAT_VERSION,
        "overall": overall(by_source.values())._asdict(),
        "sources": [{"source": name, **scores._asdict()} for name, scores in by_source.items()],
        "runs": [prediction.to_dict() for prediction in predictions],
    }


def _print_tables(predictions: list[Prediction], were_fitted: bool) -> None:
    from pipesim.accuracy.scores import scores_by_source
    from pipesim.cost.evidence import evidence
    from pipesim.report.accuracy.published import runs_table, scores_table

    screen, listed = console(), predictions
    print_table(screen, scores_table(scores_by_source(predictions)))
    screen.print()
    if len(predictions) > LISTED_RUNS:
        listed = sorted(predictions, key=lambda p: -abs(p.time_error or 0))[:WORST_RUNS]
        print_item(screen, "The largest errors of time:")
    print_table(screen, runs_table(listed))
    screen.print()
    print_item(
        screen, "Errors are mean absolute percentages; a bias above 0 predicts too slow a step."
    )
    if refused := sum(not p.fits and not p.verdict_is_right for p in predictions):
        ran = format_count(refused, "run that ran is", "runs that ran are")
        print_item(screen, f"{ran} predicted not to fit; a setting may be unstated.")
    if were_fitted:
        error = evidence()["left_out_time_error"]
        unseen = f"on a source left out of the fit, time is off by {error:.1%}"
        print_item(screen, f"The profiles were fitted to these runs; {unseen}.")
