"""Predicted against measured step times on two processes, one thread each. Needs two idle cores.

python benchmarks/measured_steps.py [--repeats 60] [--plot FILE.png]

The baseline has the same task times and no simulator: the closed-form bubble of each schedule.
"""

import argparse
from pathlib import Path
from statistics import median

import pipesim
from pipesim.execute.timing import measure
from pipesim.report.accuracy.clocked import measured_plot
from pipesim.resolve import simulate_scenario

RANKS, MICROBATCHES = 2, 4  # few micro-batches, so that the schedules' bubbles differ widely
SOURCE = "interleaved-zb"
BUBBLES = {"gpipe": 1, "1f1b": 1, "interleaved": 1 / 2, "zb-v": 0}  # in (pp − 1) micro-batches
SCENARIO = {
    "parallel": {"pp": RANKS},
    "training": {"microbatches": MICROBATCHES},
    "costs": {"forward": 1, "backward_input": 1, "backward_weight": 1},
    "schedules": [SOURCE, *BUBBLES],
}


def work_s(step):
    return sum(task.end_s - task.start_s for task in step.tasks) / RANKS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=60)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    timing = measure(simulate_scenario(pipesim.load(SCENARIO)), SOURCE, arguments.repeats)
    print(f"Task times from {SOURCE}. A rank had {timing.core_share:.0%} of a core.")
    source, *others = timing.schedules
    busy_s = median(map(work_s, source.measured))
    print("schedule     measured ms  spread  predicted ms   error  closed form's error")
    for one in others:
        formula_s = busy_s * (1 + BUBBLES[one.label] * (RANKS - 1) / MICROBATCHES)
        print(
            f"{one.label:12}{one.measured_s * 1e3:12.1f}{one.spread:8.1%}"
            f"{one.predicted_s * 1e3:14.1f}{one.error:+8.1%}{formula_s / one.measured_s - 1:+21.1%}"
        )
    if arguments.plot:
        arguments.plot.write_bytes(measured_plot(timing))


if __name__ == "__main__":
    main()
