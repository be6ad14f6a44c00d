"""Refit the profiles to the published runs, and measure them on each source left out in turn.

The baseline is the usual estimate: plain FLOPs at half the peak rate, with the textbook bubble.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean

import pipesim
from pipesim.accuracy.prediction import Prediction
from pipesim.accuracy.published import published_runs
from pipesim.accuracy.ranges import coverage
from pipesim.accuracy.runs import Run
from pipesim.accuracy.scores import grouped, mean, overall, scores_by_source
from pipesim.accuracy.shipping import write_study
from pipesim.accuracy.study import Study, study
from pipesim.cost.evidence import job_kind
from pipesim.cost.price import price
from pipesim.report.accuracy.published import percent, runs_table, scores_table
from pipesim.report.table import as_text, column

BASELINE_EFFICIENCY = 0.5


def baseline_error(run: Run) -> float | None:
    shape, ideal_s = run.job.shape, price(run.job).ideal_s
    if not run.measured.step_time_s or not ideal_s:
        return None
    recomputation = 4 / 3 if run.work.recompute == "full" else 1
    bubble = 1 + (shape.ranks - 1) / (shape.chunks * shape.microbatches)
    return abs(
        ideal_s / BASELINE_EFFICIENCY * recomputation * bubble / run.measured.step_time_s - 1
    )


def groups_of(run: Run) -> list[str]:
    table = run.file.stem
    return ["all", table, *[f"{table}, {job_kind(run.work)}"] * (table == "runs-modern")]


def summary(fitted: list[Prediction], left_out: list[Prediction], found: Study, inside) -> dict:
    sources = grouped((p.run for p in fitted), lambda run: run.source)
    first, second = (overall(scores_by_source(own).values()) for own in (fitted, left_out))
    return {
        "Time fitted": first.time_error,
        "left out": second.time_error,
        "calibrated": mean(mean(map(abs, found.calibrated[source])) for source in sources),
        "baseline": mean(mean(map(baseline_error, own)) for own in sources.values()),
        "In range": fmean(inside[p.run] for p in left_out if p.run in inside),
        "Choice loss": second.choice_loss,
        "Memory fitted": first.memory_error,
        "left out ": second.memory_error,
        "allocated": first.allocated_memory_error,
        "Ran and fit": fmean(p.fits for p in fitted if not p.run.measured.out_of_memory),
    }


def print_study(found: Study) -> None:
    fitted = scores_by_source(found.fitted)
    table = scores_table(scores_by_source(found.left_out))
    errors = [scores.time_error for scores in fitted.values()]
    table += column("Time fitted", [*errors, mean(errors)], percent)
    print(f"Each source left out of the fit in turn\n{as_text(table)}\n")
    worst = sorted(found.left_out, key=lambda p: -abs(p.time_error or 0))[:8]
    print(f"{as_text(runs_table(worst))}\n")
    inside, rows = coverage(found.left_out), {}
    for name in sorted({name for p in found.fitted for name in groups_of(p.run)}):
        own = ([p for p in ps if name in groups_of(p.run)] for ps in (found.fitted, found.left_out))
        rows[name] = summary(*own, found, inside)
    table = column("Runs", list(rows), str, numeric=False)
    for title in rows["all"]:
        table += column(title, [row[title] for row in rows.values()], percent)
    print(as_text(table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="store the fit in pipesim/data")
    parser.add_argument("--quick", action="store_true", help="as in pipesim validate --quick")
    parser.add_argument("--json", type=Path, help="a file for every left-out prediction")
    options = parser.parse_args()
    found = study(published_runs(), lambda step: print(step, file=sys.stderr), options.quick)
    if options.json:
        options.json.write_text(json.dumps([p.to_dict() for p in found.left_out]))
    if options.write:
        write_study(found, Path(pipesim.__file__).parent / "data")
    print_study(found)


if __name__ == "__main__":
    main()
