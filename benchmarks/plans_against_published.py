"""The planner's best against the layouts that NVIDIA tuned and published, both as predicted.

    python benchmarks/plans_against_published.py [--every N]

Each job keeps its model, cluster, batch, precision and overlaps, and leaves all else open. A loss
would be a fault of the search, and a large gain is more likely one of the cost model. Where the
table's settings alone do not fit, both sides also get the memory savers of the recipe that ran.
"""

import argparse
import csv
import json
import math
import statistics
from collections import defaultdict
from functools import cache

import pipesim
from pipesim.accuracy.published import TABLES
from pipesim.accuracy.runs import read_runs
from pipesim.resolve import simulate_job
from pipesim.search.plans import Plan
from pipesim.search.space import LAYOUT_KEYS, RECOMPUTE, SPLIT
from pipesim.spec.settings import with_changes

TUNED = ("dgxc-h100", "dgxc-gb200", "nemo-2407", "megatron-bridge")
SECTIONS = ("model", "cluster", "parallel", "training")
SUSPICIOUS_GAIN = 0.15
# What the recipes set and the table does not record; docs/accuracy.md names the files.
RECIPES = {
    "all": {"training.gradient_dtype": "bf16"},
    "megatron-bridge": {"training.framework.fragmentation": 0},  # expandable segments
    "megatron-bridge-0036": {"training.offload": 92 / 126},
    "nemo-2407-0010": {"training.moment_dtype": "bf16"},
}


@cache
def table():
    with TABLES[0].open(encoding="utf-8") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


def cells(run, *sections):
    return {key: cell for key, cell in table()[run.id].items() if cell and key.startswith(sections)}


def settings_of(run):
    schedule = {key.split(".")[1]: cell for key, cell in cells(run, "schedule.").items()}
    settings = {
        key: json.loads(cell) if key == SPLIT else cell
        for key, cell in cells(run, *SECTIONS).items()
    }
    return with_changes({"schedules": [schedule]}, settings)


def published_jobs():
    """Each job with its layout left open, and its fastest published run."""
    jobs, layout = defaultdict(list), (*LAYOUT_KEYS, SPLIT, RECOMPUTE)
    for run in read_runs(TABLES[0]):
        if run.source in TUNED and run.measured.step_time_s:
            kept = tuple(item for item in cells(run, *SECTIONS).items() if item[0] not in layout)
            jobs[kept].append(run)
    for keys, runs in jobs.items():
        yield with_changes({}, dict(keys)), min(runs, key=lambda run: run.measured.step_time_s)


def comparisons(run):
    """The table's rows that this job belongs to, each with its published plan and its changes."""
    published = Plan({}, simulate_job(run.job))
    yield "as in the table" + ", not fitting" * (not published.result.fits), published, {}
    if not published.result.fits:
        savers = RECIPES["all"] | RECIPES.get(run.source, {}) | RECIPES.get(run.id, {})
        scenario = pipesim.load(settings_of(run), savers)
        yield "with its recipe's savers", Plan({}, simulate_job(scenario.jobs[0])), savers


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
        for row, published, changes in comparisons(run):
            published_s = published.result.step_time_s
            error = published_s / run.measured.step_time_s - 1
            print(f"{run.id}, {error:+.1%} off, fits {published.result.fits}: {published.summary}")
            plans = pipesim.plan(scenario, changes, top=1)
            gain = 1 - plans[0].result.step_time_s / published_s if plans else -math.inf
            gains[row].append(gain)
            print(f"  {gain:+7.2%} {row}: {plans[0].summary if plans else 'no plan'}", flush=True)
            if gain > SUSPICIOUS_GAIN:
                for doubt, share in doubts(scenario, changes, plans[0], published_s):
                    print(f"    {1 - share:+7.2%} {doubt}")
    print(f"\n{'Published layout':30}Jobs  Slower   Least  Median    Most  Over 15%")
    for row, values in gains.items():
        spread = f"{min(values):8.1%}{statistics.median(values):8.1%}{max(values):8.1%}"
        slower, large = sum(g < -1e-9 for g in values), sum(g > SUSPICIOUS_GAIN for g in values)
        print(f"{row:30}{len(values):4}{slower:8}{spread}{large:10}")


if __name__ == "__main__":
    main()
