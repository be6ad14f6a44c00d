"""CPU time and peak memory of `pipesim plan`, beside Calculon's search of the same job.

    python benchmarks/planner.py [--calculon DIR] [--sample-s 120]

DIR is a checkout of calculon-ai/calculon. Its search takes many minutes, so random parts of it are
run for `--sample-s` seconds and the total is extrapolated by the parts' sizes. It searches with
--mbs-break and without offloading, the quickest settings that still cover the job.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

JOBS = {
    "Llama-3-70B on 512": ("llama3-70b", 512, 8192, 1024),
    "Llama-3-405B on 16,384": ("llama3-405b", 16384, 8192, 2048),
    "DeepSeek-V3 on 2,048": ("deepseek-v3", 2048, 4096, 15360),
}
KEYS = ("model", "cluster.devices", "training.seq_len", "training.global_batch")
# Calculon has no gated MLP: one that is half as wide again has the same products.
LLAMA_70B = {
    "hidden": 8192,
    "feedforward": 43008,
    "seq_size": 8192,
    "attn_heads": 64,
    "attn_size": 128,
    "num_blocks": 80,
}


def run_pipesim(job, framework):
    """The whole command, start-up included: its output, CPU seconds and peak megabytes."""
    changes = [f"--set={key}={value}" for key, value in zip(KEYS, job, strict=True)]
    command = ["plan", "plan-llama70", "--json", f"--set=training.framework={framework}", *changes]
    child = subprocess.Popen([sys.executable, "-m", "pipesim", *command], stdout=subprocess.PIPE)
    document = json.load(child.stdout)
    usage = os.wait4(child.pid, 0)[2]
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return document, usage.ru_utime + usage.ru_stime, megabytes


def run_calculon(folder, sample_s):
    """Configurations evaluated per second, and the estimated seconds of the whole search."""
    sys.path.insert(0, str(folder))
    from calculon.llm import Llm
    from calculon.llm.optimal_execution import OptimalExecution
    from calculon.system import System

    hardware = json.loads((folder / "systems" / "h100_80g_nvl8.json").read_text())
    hardware["mem2"]["GiB"] = 0
    system, model, devices, batch = System(hardware), Llm.Application(LLAMA_70B), 512, 1024
    parts = [
        (tp, pp, dp, chunks, batch, *options)
        for tp in Llm.get_all_tensor_parallelisms(devices, model.hidden, model.attn_heads)
        for pp in Llm.get_all_pipeline_parallelisms(devices, tp, model.num_blocks)
        for dp in [Llm.get_data_parallelism(devices, tp, pp)]
        for chunks in Llm.get_valid_pipeline_interleavings(model.num_blocks, pp)
        for options in product(
            ("full", "attn_only", "none"),
            (False, True)[: 1 + (dp > 1)],
            ("ar", "p2p_rs_ag", "rs_ag"),
        )
    ]

    def evaluations(part, only_count):
        common = (only_count, 1, False, devices, batch, "float16", model, system)
        return OptimalExecution.search(*common, *part, [True], not only_count, True, True)[1]

    sizes = {part: evaluations(part, only_count=True) for part in parts}
    random.Random(0).shuffle(parts)
    start, evaluated, covered = time.process_time(), 0, 0
    for part in parts:
        evaluated, covered = evaluated + evaluations(part, only_count=False), covered + sizes[part]
        if (spent_s := time.process_time() - start) > sample_s:
            break
    return (
        evaluated / spent_s,
        spent_s * sum(sizes.values()) / covered,
        covered / sum(sizes.values()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calculon", type=Path)
    parser.add_argument("--sample-s", type=float, default=120)
    parser.add_argument("--framework", default="megatron")
    options = parser.parse_args()
    print(f"{'Job':24}{'Candidates':>12}{'Simulated':>11}{'CPU s':>8}{'MB':>6}{'Best step s':>13}")
    seconds = []
    for title, job in JOBS.items():
        found, cpu_s, megabytes = run_pipesim(job, options.framework)
        seconds.append(cpu_s)
        counts = f"{found['considered']:12,}{found['simulated']:11}"
        step_s = found["plans"][0]["result"]["step_time_s"]
        print(f"{title:24}{counts}{cpu_s:8.1f}{megabytes:6.0f}{step_s:13.2f}", flush=True)
    if options.calculon:
        rate, total_s, share = run_calculon(options.calculon, options.sample_s)
        print(
            f"\nCalculon on the first job: {rate:.0f} evaluations/s on {share:.1%} of its space,"
            f" so about {total_s / 60:.0f} CPU minutes: {total_s / seconds[0]:.0f}× pipesim's time"
        )


if __name__ == "__main__":
    main()
