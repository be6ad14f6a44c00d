"""The spread of the step time when each pass takes a random time around its usual one."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipesim.graph.tasks import IS_PASS
from pipesim.sim.fast import run_fast, run_many
from pipesim.sim.timeline import Timeline

_BATCH_VALUES = 8_000_000  # tasks × samples timed at once: 64 MB an array


class StepTimeSpread(NamedTuple):
    median_s: float
    p99_s: float
    samples: int


def jittered(timeline: Timeline, spread: float, samples: int, seed: int) -> StepTimeSpread:
    """Scale each pass by its own log-normal factor of mean 1 and standard deviation `spread`."""
    graph = timeline.graph
    sigma = np.sqrt(np.log1p(spread**2))
    passes = np.flatnonzero(IS_PASS[graph.kind])
    generator = np.random.default_rng(seed)
    # The fast pass shares no ports, so what sharing costs the usual step is added to each sample.
    unshared = replace(timeline, end=run_fast(graph, timeline.seconds))
    sharing_s = timeline.step_time_s - unshared.step_time_s
    steps_s: list[float] = []
    while len(steps_s) < samples:
        count = min(samples - len(steps_s), max(1, _BATCH_VALUES // len(graph)))
        seconds = np.repeat(timeline.seconds[:, None], count, axis=1)
        seconds[passes] *= generator.lognormal(-(sigma**2) / 2, sigma, (count, len(passes))).T
        ends = run_many(graph, seconds).T
        steps_s += [replace(timeline, end=end).step_time_s + sharing_s for end in ends]
    median_s, p99_s = np.percentile(steps_s, [50, 99]).tolist()
    return StepTimeSpread(median_s, p99_s, samples)
