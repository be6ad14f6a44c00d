"""The planner's best against the layouts that NVIDIA tuned and published, both as predicted.

    python benchmarks/plans_against_published.py [--every N] [--wider]

Each job keeps its model, cluster, batch, precision and overlaps, and leaves all else open. A loss
would be a fault of the search, and a large gain is more likely one of the cost model. `--wider`
also searches for 20 plans in place of 1, to show what the quick search leaves behind.
"""

import argparse
import csv
import statistics
from collections import defaultdict

import pipesim
from pipesim.accuracy.runs import PUBLISHED_RUNS, read_runs
from pipesim.resolve import simulate_job
from pipesim.search.plans import Plan
from pipesim.search.space import LAYOUT_KEYS, RECOMPUTE, SPLIT
from pipesim.spec.settings import with_changes

TUNED = ("dgxc-h100", "dgxc-gb200", "nemo-2407", "megatron-bridge")
UNFIT = "predicted unfit"  # the published layout ran, so this is a fault of the memory model
SUSPICIOUS_GAIN = 0.15


def published_jobs():
    """For each open job its source, its fastest published run, and that run's predicted time."""
    with PUBLISHED_RUNS.open(encoding="utf-8") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    jobs = defaultdict(list)
    for run in read_runs(PUBLISHED_RUNS):
        if run.source in TUNED and run.measured.step_time_s:
            kept = (
                (key, value)
                for key, value in rows[run.id].items()
                if value and key.startswith(("model", "cluster", "parallel", "training"))
                if key not in (*LAYOUT_KEYS, SPLIT, RECOMPUTE)
            )
            jobs[tuple(kept)].append(run)
    for keys, runs in jobs.items():
        yield with_changes({}, dict(keys)), min(runs, key=lambda run: run.measured.step_time_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth job")
    parser.add_argument("--wider", action="store_true")
    options = parser.parse_args()
    gains = defaultdict(list)
    for scenario, run in list(published_jobs())[:: -options.every]:
        published = Plan({}, simulate_job(run.job))
        if not (plans := pipesim.plan(scenario, top=1)):
            print(f"{run.id:22} no plan fits")
            continue
        gain = 1 - plans[0].result.step_time_s / published.result.step_time_s
        gains[run.source if published.result.fits else UNFIT].append(gain)
        note = "" if published.result.fits else " (predicted not to fit)"
        if options.wider:
            wider_s = pipesim.plan(scenario, top=20)[0].result.step_time_s
            note += f" (wider search: {1 - wider_s / plans[0].result.step_time_s:+.2%})"
        print(
            f"{run.id:22}{gain:+7.1%}  {published.summary}{note}\n{'':31}{plans[0].summary}",
            flush=True,
        )
    print(f"\n{'Source':18}{'Jobs':>5}{'Least':>8}{'Median':>8}{'Most':>8}{'Over 15%':>10}")
    for source, values in (*gains.items(), ("all", [g for v in gains.values() for g in v])):
        spread = f"{min(values):8.1%}{statistics.median(values):8.1%}{max(values):8.1%}"
        print(f"{source:18}{len(values):5}{spread}{sum(g > SUSPICIOUS_GAIN for g in values):10}")


if __name__ == "__main__":
    main()
