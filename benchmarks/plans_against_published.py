"""The planner's best against the layouts that NVIDIA tuned and published, both as predicted.

    python benchmarks/plans_against_published.py [--every N]

Each job keeps its model, cluster, batch, precision and overlaps, and leaves all else open. A loss
would be a fault of the search, and a large gain is more likely one of the cost model.
"""

import argparse
import csv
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


@cache
def table():
    with TABLES[0].open(encoding="utf-8") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


def cells(run, *sections):
    return {key: cell for key, cell in table()[run.id].items() if cell and key.startswith(sections)}


def published_jobs():
    """Each job with its layout left open, and its fastest published run."""
    jobs, layout = defaultdict(list), (*LAYOUT_KEYS, SPLIT, RECOMPUTE)
    for run in read_runs(TABLES[0]):
        if run.source in TUNED and run.measured.step_time_s:
            kept = tuple(item for item in cells(run, *SECTIONS).items() if item[0] not in layout)
            jobs[kept].append(run)
    for keys, runs in jobs.items():
        yield with_changes({}, dict(keys)), min(runs, key=lambda run: run.measured.step_time_s)


def doubts(scenario, best, published_s):
    """What is left of a large gain that rests on ZeRO-2 or 3, whose traffic mostly hides."""
    if best.choices["zero"] < 2:
        return
    exposed = {"training.framework.prefetch_overlap": 0}
    yield (
        "none of its traffic hidden",
        pipesim.simulate(pipesim.load(best.scenario, exposed)).results[0].step_time_s / published_s,
    )
    if plain := pipesim.plan(scenario, {"parallel.zero": {"max": 1}}, top=1):
        yield "best plan up to ZeRO-1", plain[0].result.step_time_s / published_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth job")
    gains = []
    for scenario, run in list(published_jobs())[:: parser.parse_args().every]:
        published = Plan({}, simulate_job(run.job))
        published_s = published.result.step_time_s
        error = published_s / run.measured.step_time_s - 1
        print(f"{run.id}, {error:+.1%} off, fits {published.result.fits}: {published.summary}")
        plans = pipesim.plan(scenario, top=1, fill_memory=True)
        gains.append(1 - plans[0].result.step_time_s / published_s if plans else -math.inf)
        print(f"  {gains[-1]:+7.2%}: {plans[0].summary if plans else 'no plan'}", flush=True)
        if gains[-1] > SUSPICIOUS_GAIN:
            for doubt, share in doubts(scenario, plans[0], published_s):
                print(f"    {1 - share:+7.2%} {doubt}")
    print(
        f"\n{len(gains)} jobs; slower in {sum(gain < -1e-9 for gain in gains)}; gains from "
        f"{min(gains):.1%} to {max(gains):.1%}, median {statistics.median(gains):.1%}"
    )


if __name__ == "__main__":
    main()
