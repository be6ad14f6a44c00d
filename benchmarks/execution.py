"""Time of a pipelined training step on numpy, beside a plain accumulation loop.

    python benchmarks/execution.py [--repeats N]

The loop runs the same layers forward and backward on each micro-batch, adds up the gradients and
applies SGD. It has no stages, task graph, transport or ledger. Times are CPU seconds on one
thread; a ratio is the median over repeats, in each of which all cases run once.
"""

import argparse
import os
import statistics
import time

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

from pipesim import nn
from pipesim.nn.builder import Builder
from pipesim.runtime.messages.lockstep import run_alone
from pipesim.schedule.catalog import FAMILIES

MODEL = {"layers": 8, "hidden": 256, "heads": 8, "kv_heads": 2, "ffn_hidden": 704, "vocab": 1024}
RANKS, MICROBATCHES, TOKENS, RATE = 4, 8, 128, 0.01
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zb-h1", "zb-v", "dualpipe-v")


def network():
    return nn.WithLossCell(nn.Transformer(MODEL | {"gated_mlp": True}), nn.CrossEntropyLoss())


def plain_loop():
    block = Builder().block(network())

    def step(tokens, labels):
        total, sums = 0.0, {}
        for x, y in zip(tokens[:, None], labels[:, None], strict=True):
            loss, saved = run_alone(block.forward(x, (y,)))
            total, pending = total + loss, []
            run_alone(block.backward(saved, np.ones_like(loss), pending))
            for leaf, arrays in pending:
                for name, gradient in leaf.layer.backward_weight(arrays).items():
                    if (weight := leaf.weights[name]) in sums:
                        sums[weight] += gradient
                    else:
                        sums[weight] = gradient
        for weight, gradient in sums.items():
            weight.store(weight.master - RATE * gradient)
        return total

    return step


def pipelined(schedule):
    net, stages = network(), RANKS * FAMILIES[schedule].chunks
    net.backbone_network.place([MODEL["layers"] // stages] * stages)
    cell = nn.PipelineCell(net, MICROBATCHES, schedule=schedule)
    return nn.TrainOneStepCell(cell, nn.SGD(net.trainable_params(), RATE))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    batch = np.random.default_rng(0).integers(0, MODEL["vocab"], (2, MICROBATCHES, TOKENS))
    steps = {"plain loop": plain_loop()} | {name: pipelined(name) for name in SCHEDULES}
    losses = {name: step(*batch) for name, step in steps.items()}  # sets the devices up, untimed
    seconds = {name: [] for name in steps}
    for _ in range(repeats):
        for name, step in steps.items():
            start = time.process_time()
            losses[name] = step(*batch)
            seconds[name].append(time.process_time() - start)
    print(f"hidden {MODEL['hidden']}, pp {RANKS}, {MICROBATCHES} micro-batches of {TOKENS} tokens")
    print(f"{'':14}{'step (s)':>10}{'ratio':>8}{'last loss':>12}")
    for name, times in seconds.items():
        ratio = statistics.median(np.divide(times, seconds["plain loop"]))
        print(f"{name:14}{statistics.median(times):10.3f}{ratio:8.2f}{losses[name]:12.5f}")


if __name__ == "__main__":
    main()
