"""Wall time and peak memory of `pipesim run llama8`, beside the cost of importing its libraries.

    python benchmarks/main_job.py [--repeats N]

Each command is a new process. Times are medians of interleaved repeats. Memory is that of the
largest process; a run that writes a report has two.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

RUN = ["-m", "pipesim", "run", "llama8"]
CORE = "import numpy, pydantic.main, rich.table, ruamel.yaml, simpy, typer"
COMMANDS = {
    "pipesim run llama8": RUN,
    "  baseline: import its libraries": ["-c", f"{CORE}, jinja2, matplotlib.figure, pandas"],
    "with --no-verify --no-report": [*RUN, "--no-verify", "--no-report"],
    "  baseline: import those it needs": ["-c", CORE],
}
RSS_BYTES = 1 if sys.platform == "darwin" else 1024


def measure(arguments, folder):
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return time.perf_counter() - started, usage.ru_maxrss * RSS_BYTES / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        rounds = [[measure(c, folder) for c in COMMANDS.values()] for _ in range(repeats)]
    for name, samples in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        seconds, megabytes = zip(*samples, strict=True)
        print(f"{name:<36}{statistics.median(seconds):6.2f} s{max(megabytes):6.0f} MB")


if __name__ == "__main__":
    main()
