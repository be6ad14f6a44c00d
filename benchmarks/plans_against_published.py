"""The planner's best against the layouts that NVIDIA tuned and published, both as predicted.

    python benchmarks/plans_against_published.py [--every N]

Each job keeps its model, cluster, batch, precision and overlaps, and leaves all else open. A loss
would be a fault of the search, and a large gain is more likely one of the cost model. A published
layout did run, so where it is predicted not to fit, the job is also planned with the memory that
this layout is predicted to need. That tells the memory model's error from the planner's.
"""

import argparse
import csv
import math
import statistics
from collections import defaultdict

import pipesim
from pipesim.accuracy.runs import PUBLISHED_RUNS, read_runs
from pipesim.resolve import simulate_job
from pipesim.search.plans import Plan
from pipesim.search.space import LAYOUT_KEYS, RECOMPUTE, SPLIT
from pipesim.spec.settings import with_changes
from pipesim.units import GIB

TUNED = ("dgxc-h100", "dgxc-gb200", "nemo-2407", "megatron-bridge")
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


def comparisons(scenario, published):
    """The table's rows that this job belongs to, each with the changes to plan it with."""
    if published.result.fits:
        return {"predicted to fit": {}}
    needed = {"cluster.accelerator.memory_gib": published.memory_bytes * 1.0001 / GIB}
    return {"predicted not to fit": {}, "the same, at equal memory": needed}


def doubts(scenario, changes, best, published_s):
    """What is left of a large gain that rests on ZeRO-2 or 3, whose traffic mostly hides."""
    if best.choices["zero"] < 2:
        return
    exposed = {"training.framework.prefetch_overlap": 0}
    yield (
        "none of its traffic hidden",
        pipesim.simulate(pipesim.load(best.scenario, exposed)).results[0].step_time_s / published_s,
    )
    if plain := pipesim.plan(scenario, changes | {"parallel.zero": {"max": 1}}, top=1):
        yield "best plan up to ZeRO-1", plain[0].result.step_time_s / published_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth job")
    gains = defaultdict(list)
    for scenario, run in list(published_jobs())[:: parser.parse_args().every]:
        published = Plan({}, simulate_job(run.job))
        published_s = published.result.step_time_s
        print(
            f"{run.id}, {published_s / run.measured.step_time_s - 1:+.1%} off: {published.summary}"
        )
        for row, changes in comparisons(scenario, published).items():
            plans = pipesim.plan(scenario, changes, top=1)
            gain = 1 - plans[0].result.step_time_s / published_s if plans else -math.inf
            gains[row].append(gain)
            print(f"  {gain:+7.2%} {row}: {plans[0].summary if plans else 'no plan'}", flush=True)
            if gain > SUSPICIOUS_GAIN:
                for doubt, share in doubts(scenario, changes, plans[0], published_s):
                    print(f"    {1 - share:+7.2%} {doubt}")
    print(f"\n{'Published layout':27}Jobs  Slower   Least  Median    Most  Over 15%")
    for row, values in gains.items():
        spread = f"{min(values):8.1%}{statistics.median(values):8.1%}{max(values):8.1%}"
        slower, large = sum(g < -1e-9 for g in values), sum(g > SUSPICIOUS_GAIN for g in values)
        print(f"{row:27}{len(values):4}{slower:8}{spread}{large:10}")


if __name__ == "__main__":
    main()
