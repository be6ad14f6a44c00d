"""Refit the profiles to the published runs, and measure them on each source left out in turn.

The baseline is the usual estimate: plain FLOPs at half the peak rate, with the textbook bubble.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

import pipesim
from pipesim.accuracy.ranges import coverage, errors_by_source, factor_range
from pipesim.accuracy.runs import PUBLISHED_RUNS, Run, read_runs
from pipesim.accuracy.scores import grouped, mean, overall, scores_by_source
from pipesim.accuracy.shipping import write_study
from pipesim.accuracy.study import Study, study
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


def print_study(runs: list[Run], found: Study) -> None:
    errors = errors_by_source(found.left_out, lambda p: p.time_error)
    sources = grouped(runs, lambda run: run.source)
    table = scores_table(scores_by_source(found.left_out))
    for title, values in (
        ("Baseline", [mean(map(baseline_error, own)) for own in sources.values()]),
        ("Calibrated", [fmean(map(abs, own)) for own in found.calibrated.values()]),
        ("In range", list(coverage(errors).values())),
    ):
        table += column(title, [*values, mean(values)], percent)
    print(f"Each source left out of the fit in turn\n{as_text(table)}\n")
    worst = sorted(found.left_out, key=lambda p: -abs(p.time_error or 0))[:8]
    print(f"{as_text(runs_table(worst))}\n")
    inside = sum(share * len(errors[source]) for source, share in coverage(errors).items())
    print(f"In range, counting runs alike: {inside / sum(map(len, errors.values())):.1%}")
    print("Range of step time: x{:.3f} to x{:.3f}".format(*factor_range(errors)))
    allocated = overall(scores_by_source(found.left_out).values()).allocated_memory_error
    print(f"Memory error where the counter is `allocated`: {allocated:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="store the fit in pipesim/data")
    parser.add_argument("--quick", action="store_true", help="as in pipesim validate --quick")
    options = parser.parse_args()
    runs = read_runs(PUBLISHED_RUNS)
    found = study(runs, lambda step: print(step, file=sys.stderr), options.quick)
    print_study(runs, found)
    if options.write:
        write_study(found, Path(pipesim.__file__).parent / "data")


if __name__ == "__main__":
    main()
