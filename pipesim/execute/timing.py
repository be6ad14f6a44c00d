"""Measured against simulated: the task times of one schedule predict the steps of the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np

from pipesim.errors import InputError, shown, suggest
from pipesim.execute.clock import TimedStep, time_steps
from pipesim.execute.prediction import layer_times, predict
from pipesim.runtime.processes.launch import TIMEOUT_S
from pipesim.sim.result import Result
from pipesim.spec.job import even_split
from pipesim.verification.coverage import splits_backward
from pipesim.verification.twin import Twin, twin_of

HIDDEN, SEQ_LEN = 256, 128  # a pass takes milliseconds, and Python's own share of it is small
MAX_MICROBATCHES = 32


@dataclass(frozen=True)
class ScheduleTiming:
    """Prediction i is made from the task times of the source's repeat i."""

    label: str
    twin: Twin
    measured: tuple[TimedStep, ...]
    predicted: tuple[TimedStep, ...]

    @property
    def measured_s(self) -> float:
        return median(step.seconds for step in self.measured)

    @property
    def predicted_s(self) -> float:
        return median(step.seconds for step in self.predicted)

    @property
    def error(self) -> float:
        return self.predicted_s / self.measured_s - 1

    @property
    def spread(self) -> float:
        """The interquartile range of the measured steps over their median."""
        low, high = np.percentile([step.seconds for step in self.measured], [25, 75])
        return float(high - low) / self.measured_s

    def to_dict(self) -> dict[str, Any]:
        return {
            "measured_step_time_s": self.measured_s,
            "predicted_step_time_s": self.predicted_s,
            "error": self.error,
            "repeats_s": [step.seconds for step in self.measured],
            "cut": self.twin.cut,
        }


@dataclass(frozen=True)
class Timing:
    source: str  # the schedule whose task times were used
    schedules: tuple[ScheduleTiming, ...]

    @property
    def core_share(self) -> float:
        """How much of its working time a rank really ran. Under 1, it shared its core."""
        return min(1.0, median(step.core_share for one in self.schedules for step in one.measured))

    @property
    def uncertainty(self) -> float:
        """Of the least steady schedule: roughly the standard error of its median, as a share."""
        return max(one.spread / math.sqrt(len(one.measured)) for one in self.schedules)


def measure(
    results: Sequence[Result],
    source: str | None,
    repeats: int,
    timeout_s: float = TIMEOUT_S,
) -> Timing:
    chosen, twins = choose_source(results, source), timed_twins(results)
    measured = time_steps(twins, repeats, timeout_s)
    times = [layer_times(twins[chosen], step) for step in measured[chosen]]
    schedules = (
        ScheduleTiming(result.label, twin, tuple(steps), tuple(predict(twin, t) for t in times))
        for result, twin, steps in zip(results, twins, measured, strict=True)
    )
    return Timing(results[chosen].label, tuple(schedules))


def choose_source(results: Sequence[Result], label: str | None) -> int:
    """By default the first schedule that runs every kind of task that the others need."""
    splits = [splits_backward(result.schedule) for result in results]
    usable = {r.label: n for n, r in enumerate(results) if splits[n] == any(splits)}
    if label is None:
        return next(iter(usable.values()))
    if label in usable:
        return usable[label]
    is_known = any(result.label == label for result in results)
    problem = "does not time weight gradients apart" if is_known else "is not in the scenario"
    raise InputError(f"{shown(label)} {problem}; {suggest(label, usable)}", key="--from")


def timed_twins(results: Sequence[Result]) -> list[Twin]:
    """One model for all the schedules, split evenly, with nothing but the pipeline around it."""
    twins = [
        twin_of(
            r, hidden=HIDDEN, seq_len=SEQ_LEN, dtype=np.float32, max_microbatches=MAX_MICROBATCHES
        )
        for r in results
    ]
    stages = [twin.schedule.stages for twin in twins]
    layers = min(math.lcm(*stages), 3 * max(stages))
    model = twins[0].work.model
    pattern = model.layer_pattern and (model.layer_pattern * layers)[:layers]
    changes = {"layers": layers, "layer_pattern": pattern, "tied_embeddings": False}
    model = model.model_copy(update=changes)
    timed = []
    for twin, count in zip(twins, stages, strict=True):
        split = even_split(layers, count)
        work = replace(twin.work, model=model, layers_per_stage=split, recompute="none")
        work = replace(work, dp=1, tp=1, cp=1, ep=1, etp=None)
        work = replace(work, zero=0, zero_group=None, interleave_num=1, micro_batch=1)
        tokens = twin.tokens[: twin.schedule.microbatches]
        labels = np.roll(tokens, -1, axis=1)
        timed.append(replace(twin, work=work, order=twin.schedule, tokens=tokens, labels=labels))
    return timed
