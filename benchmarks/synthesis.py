"""`auto` against the Zero Bubble paper, an exact solver, and the named schedules at scale."""

import argparse
import csv
import random
import sys
import time
from functools import partial
from pathlib import Path
from timeit import timeit
from unittest.mock import Mock

import numpy as np
from engines import zero_bubble_modules
from exact_solver import PASSES, optimum, random_case

import pipesim
from pipesim.cost.price import price
from pipesim.graph.lower import lower
from pipesim.sim.timeline import time_graph
from pipesim.synthesis.passes import Passes
from pipesim.synthesis.problem import one_at_a_time, pose
from pipesim.synthesis.timing import time_rows

RATES = Path(__file__).parents[1] / "tests" / "data" / "zero_bubble_rates.csv"
SMALL_SIZES = [(2, 6, 1), (3, 5, 1), (3, 6, 1), (4, 4, 1), (4, 6, 1), (2, 4, 2), (3, 3, 2)]


def against_the_paper() -> None:
    print("Bubble rate with max_in_flight of pp and 2 pp: paper / auto / at the lower bound")
    with RATES.open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        ranks = int(row["stages"])
        costs = dict(zip(PASSES, (row["t_f_ms"], row["t_b_ms"], row["t_w_ms"]), strict=True))
        scenario = {
            "parallel": {"pp": ranks},
            "training": {"microbatches": row["microbatches"], "sync_optimizer": False},
            "costs": costs
            | {"transfer": row["t_comm_ms"], "kept_for_weight": row["kept_for_weight"]},
            "schedules": [{"name": "auto", "max_in_flight": k * ranks} for k in (1, 2)],
        }
        line = f"{row['model']:>6} {ranks:>3} x {row['microbatches']:<4}"
        for k, result in enumerate(pipesim.simulate(scenario).results, start=1):
            least = max(0, 1 - result.timeline.busy_s.mean() / result.lower_bound_s)
            line += f"  {row[f'rate_zb_{k}p']} / {result.bubble_fraction:.4f} / {least:.4f}"
        print(line)


def against_the_authors(folder: Path, seeds: range) -> None:
    """`folder` is a checkout of sail-sg/zero-bubble-pipeline-parallelism. It needs torch."""
    sys.modules["pulp"] = Mock()  # only its exact solver uses this
    graph, zb = zero_bubble_modules(folder, "graph", "zb")
    gaps = []
    for draw in map(random.Random, seeds):
        ranks = draw.choice([2, 3, 4, 6, 8, 12, 16])
        microbatches = draw.choice([1, 2, 3, 4, 6]) * ranks + draw.choice([0, 0, 1, 3])
        times = [100.0, float(draw.randint(80, 150)), float(draw.randint(40, 110))]
        transfer, kept = draw.choice([0, 1, 3, 5, 10, 20]), draw.choice([0.25, 0.375, 0.5, 0.625])
        twice = 2 * ranks
        budget = draw.choice([ranks, ranks, twice, twice, 3 * ranks // 2, twice - 1, 3 * ranks])
        by_rank = ([value] * ranks for value in (1.0, kept - 1, -kept, budget, *times))
        config = graph.GraphConfig(*by_rank, float(transfer), n_stages=ranks, n_micro=microbatches)
        theirs = zb.initial_solution(zb.Graph.build_graph(ranks, microbatches, config), False)[0]
        costs = dict(zip(PASSES, times, strict=True))
        scenario = {
            "parallel": {"pp": ranks},
            "training": {"microbatches": microbatches, "sync_optimizer": False},
            "costs": costs | {"transfer": transfer, "kept_for_weight": kept},
            "schedules": [{"name": "auto", "max_in_flight": budget}],
        }
        gaps.append(round(pipesim.simulate(scenario)[0].step_time_s / theirs - 1, 9))
    faster, slower = sum(gap < 0 for gap in gaps), sum(gap > 0 for gap in gaps)
    print(f"\nOf {len(gaps)}, auto is faster in {faster} and slower in {slower}: {max(gaps):+.2%}")


def against_the_optimum(cases: int, seed: int) -> None:
    print("\nranks  micro-batches  chunks  solved  optimal  worst gap")
    for number, size in enumerate(SMALL_SIZES):
        gaps = []
        for case in (random_case(seed + number * cases + n, *size) for n in range(cases)):
            (result,) = pipesim.simulate(case).results
            if best := optimum(case, at_most=result.step_time_s, time_limit_s=20):
                gaps.append(result.step_time_s / best - 1)
        print(
            f"{size[0]:>5} {size[1]:>14} {size[2]:>7} {len(gaps):>4}/{cases:<3}"
            f"{gaps.count(0):>8} {max(gaps, default=float('nan')):>10.2%}"
        )


def large_cases(ranks: int, microbatches: int):
    draw = random.Random(0)
    for chunks, budget, baseline in (
        (1, ranks, "zb-h1"),
        (1, 2 * ranks, "zb-h2"),
        (2, ranks, "zb-v"),
    ):
        costs = {name: [draw.uniform(0.9, 1.1) for _ in range(ranks * chunks)] for name in PASSES}
        uneven = {"training": {"microbatches": microbatches}, "costs": costs | {"transfer": 0.1}}
        yield "uneven", uneven | {"parallel": {"pp": ranks}}, chunks, budget, baseline
    model = {
        "model": "llama3-405b",
        "cluster": {"accelerator": "h100", "devices": ranks * 16},
        "parallel": {"pp": ranks, "tp": 8},
        "training": {"seq_len": 2048, "global_batch": 2 * microbatches, "framework": "torch"},
    }
    yield "llama3-405b", model, 1, None, "zb-h1"
    yield "llama3-405b", model, 2, None, "zb-v"


def at_scale(ranks: int = 32, microbatches: int = 256) -> None:
    print(f"\n{ranks} ranks x {microbatches} micro-batches; CPU seconds to build and simulate")
    print("costs        chunks  budget  auto CPU  above bound  baseline  its CPU  above bound")
    for title, scenario, chunks, budget, baseline in large_cases(ranks, microbatches):
        timed = []
        for entry in ({"name": "auto", "chunks": chunks, "max_in_flight": budget}, baseline):
            started = time.process_time()
            (result,) = pipesim.simulate(scenario | {"schedules": [entry]}).results
            timed.append((time.process_time() - started, result))
        (auto_s, auto), (named_s, named) = timed
        gaps = [result.step_time_s / auto.lower_bound_s - 1 for result in (auto, named)]
        print(
            f"{title:<12} {chunks:>6} {budget or 'device':>7} {auto_s:>9.2f} {gaps[0]:>12.2%}"
            f"  {baseline:<8} {named_s:>8.2f} {gaps[1]:>12.2%}"
        )


def own_timing() -> None:
    print("\nMicroseconds to time one trial order: the annealer's way, and by the fast engine")
    for size in (SMALL_SIZES[0], (4, 8, 2), (8, 32, 1)):
        (job,) = pipesim.load(random_case(0, *size)).jobs
        costs = price(job)
        passes = Passes(pose(job, costs), np.zeros((job.shape.stages, size[1]), bool))
        rows, options = (
            passes.from_schedule(one_at_a_time(passes.problem)),
            costs.step_options(True),
        )

        def by_engine(passes=passes, rows=rows, options=options, costs=costs):
            return time_graph(lower(passes.to_schedule(rows), options), costs, "fast")

        own, engine = (
            1e4 * timeit(run, timer=time.process_time, number=100)
            for run in (partial(time_rows, passes, rows), by_engine)
        )
        print(f"{passes.count:>5} passes {own:>7.0f} {engine:>7.0f}  ({engine / own:.0f}x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["paper", "optimum", "scale", "timing"])
    parser.add_argument("--cases", type=int, default=5, help="small cases of each size")
    parser.add_argument("--seed", type=int, default=1000, help="of the first small case")
    parser.add_argument("--zero-bubble", type=Path, help="a checkout of the authors' scheduler")
    options = parser.parse_args()
    if options.zero_bubble:
        against_the_authors(options.zero_bubble, range(options.seed, options.seed + 1000))
    if options.only in (None, "paper"):
        against_the_paper()
    if options.only in (None, "optimum"):
        against_the_optimum(options.cases, options.seed)
    if options.only in (None, "scale"):
        at_scale()
    if options.only in (None, "timing"):
        own_timing()
