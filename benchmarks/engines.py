"""Time from a scenario with direct costs to its result, with cold caches, beside two peers.

    python benchmarks/engines.py [--zero-bubble DIR] [--ppvis DIR]

The folders are checkouts of sail-sg/zero-bubble-pipeline-parallelism and of
Victarry/PP-Schedule-Visualization. Times are CPU seconds, the best of interleaved repeats.
A second table shows how time and memory grow at ten times the tasks.
"""

import argparse
import contextlib
import gc
import importlib
import io
import sys
import time
import tracemalloc
import types
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pipesim
from pipesim.sim.graphs import clear_cache

CASES = {"1f1b": (64, 1024, 1), "interleaved": (16, 256, 4)}
ENGINES = ("simpy", "fast")


def run_pipesim(engine, name, ranks, microbatches, chunks, transfer):
    clear_cache()
    passes = dict.fromkeys(("forward", "backward_input", "backward_weight"), chunks)
    scenario = {
        "parallel": {"pp": ranks},
        "training": {"microbatches": microbatches},
        "costs": passes | {"transfer": transfer},
        "schedules": {"name": name, "chunks": chunks},
    }
    return pipesim.simulate(scenario, engine).to_dict()


def zero_bubble_modules(folder, *names):
    """Its schedulers alone: the packages around them, which import torch, are left empty."""
    package = "megatron.core.pipeline_parallel.zerobubble.scheduler"
    parts = package.split(".")
    for depth in range(1, len(parts) + 1):
        module = sys.modules[".".join(parts[:depth])] = types.ModuleType("empty")
        module.__path__ = [str(folder.joinpath(*parts[:depth]))]
    sys.modules["megatron.training"] = Mock()
    return [importlib.import_module(f"{package}.{name}") for name in names]


def zero_bubble_peer(folder):
    graph, passes, plain, chunked = zero_bubble_modules(
        folder, "graph", "passes", "basic1f1b", "vpp"
    )

    def run(name, ranks, microbatches, chunks, transfer):
        config = graph.GraphConfig.basic_config(1.0, 2.0, 0.0, ranks, microbatches, chunks)
        config.cost_comm = transfer
        with contextlib.redirect_stdout(io.StringIO()):
            passes.add_time(config, (chunked if chunks > 1 else plain).create_schedule(config))

    return run


def ppvis_peer(folder):
    sys.path.insert(0, str(folder))
    model, strategies = map(importlib.import_module, ("src.execution_model", "src.strategies"))

    def run(name, ranks, microbatches, chunks, transfer):
        placement = "interleave" if chunks > 1 else "standard"
        config = model.ScheduleConfig(ranks, ranks * chunks, microbatches, transfer, placement)
        generate = f"generate_1f1b{'_interleave' * (chunks > 1)}_schedule"
        getattr(strategies, generate)(config).execute()

    return run


def best_seconds(runs, repeats):
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(repeats):
        for name, run in runs.items():
            gc.collect()
            started = time.process_time()
            run()
            best[name] = min(best[name], time.process_time() - started)
    return best


def peak_megabytes(run):
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def compare(peers, repeats):
    tools = {engine: partial(run_pipesim, engine) for engine in ENGINES} | peers
    print(f"{'case':<28}{'transfer':>9}" + "".join(f"{tool:>20}" for tool in tools))
    for name, sizes in CASES.items():
        for transfer in (0.0, 0.1):
            runs = {tool: partial(run, name, *sizes, transfer) for tool, run in tools.items()}
            best = best_seconds(runs, repeats)
            fastest_peer = min((best[peer] for peer in peers), default=None)
            cells = [
                f"{seconds:.3f} s"
                + (f" ({fastest_peer / seconds:.1f}x)" if fastest_peer and tool in ENGINES else "")
                for tool, seconds in best.items()
            ]
            print(f"{f'{name} {sizes}':<28}{transfer:>9}" + "".join(f"{c:>20}" for c in cells))


def scale():
    print(f"\n{'at ten times the micro-batches':<32}{'time':>26}{'memory':>28}")
    for name, (ranks, microbatches, chunks) in CASES.items():
        for engine in ENGINES:
            runs = {
                times: partial(run_pipesim, engine, name, ranks, times * microbatches, chunks, 0.0)
                for times in (1, 10)
            }
            small_s, large_s = best_seconds(runs, 2).values()
            small_mb, large_mb = map(peak_megabytes, runs.values())
            seconds = f"{small_s:.2f} to {large_s:.2f} s ({large_s / small_s:.1f}x)"
            memory = f"{small_mb:.0f} to {large_mb:.0f} MB ({large_mb / small_mb:.1f}x)"
            print(f"{f'{name} on {engine}':<32}{seconds:>26}{memory:>28}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--zero-bubble", type=Path, metavar="DIR")
    parser.add_argument("--ppvis", type=Path, metavar="DIR")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-scaling", action="store_true")
    options = parser.parse_args()
    peers = {}
    if options.zero_bubble:
        peers["zero-bubble"] = zero_bubble_peer(options.zero_bubble)
    if options.ppvis:
        peers["PPVis"] = ppvis_peer(options.ppvis)
    for engine in ENGINES:  # imports are not timed, for any tool
        run_pipesim(engine, "1f1b", 2, 2, 1, 0.0)
    compare(peers, options.repeats)
    if not options.no_scaling:
        scale()


if __name__ == "__main__":
    main()
