"""What an estimate needs to know of a schedule: what it holds in flight, and how long it idles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipesim.balance.search import with_stand_in
from pipesim.schedule.actions import HELD_CHANGE, KEPT_CHANGE, KIND, PAIRED, STAGE, Pass, Schedule
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.schedule.shape import Shape
from pipesim.sim.durations import Floats
from pipesim.spec.job import Job

_MOMENTS = np.array([[1, 1, 0.01], [0.01, 1.5, 1]])  # the peak of either count, and of both
_SPLIT_IDLE = 1 / 3  # of the bubble is left when weight gradients fill it
_MINIATURE = Shape(2, 1, 6)


class Habits(NamedTuple):
    """Read from a schedule's rows. `peaks` count micro-batches of a rank's whole share."""

    splits: bool  # most backwards run as an input gradient and a weight gradient
    pairs: bool
    peaks: Floats  # by rank, moment, and whether it awaits the input or the weight gradient
    last_stage_in_flight: int


class Outlines(NamedTuple):
    """Hopeful guesses for schedules of one size, an entry each, without building any that large."""

    splits: Floats
    pairs: Floats
    chunks: Floats
    idle: Floats  # as a number of micro-batches
    in_flight: Floats  # the mean over the ranks
    selective: Floats
    recomputes_all: Floats


def habits_of(job: Job) -> Habits:
    return _in_flight(with_stand_in(job).schedule, job.shape)


def outlines_of(jobs: Sequence[Job]) -> Outlines:
    return Outlines(*np.array(list(map(_outline, jobs)), dtype=np.float64).T)


def _outline(job: Job) -> tuple[float, ...]:
    schedule, shape = with_stand_in(job).schedule, job.shape
    ranks, chunks, microbatches = shape.ranks, shape.chunks, shape.microbatches
    if isinstance(schedule, str):
        shape = replace(_MINIATURE, chunks=FAMILIES[schedule].chunks)
    small = _in_flight(schedule, shape)
    holds_all = small.last_stage_in_flight == shape.microbatches
    in_flight = min(microbatches, microbatches if holds_all else ranks - (ranks - 1) / 2 / chunks)
    recompute = getattr(job.work, "recompute", None)
    idle = idle_microbatches(job, small)
    modes = (recompute == "selective", recompute == "full")
    return small.splits, small.pairs, chunks, idle, in_flight, *modes


def idle_microbatches(job: Job, habits: Habits) -> float:
    shape = job.shape
    filling = (shape.ranks - 1) * (_SPLIT_IDLE if habits.splits else 1)
    starving = (shape.chunks - 1) * max(0, shape.ranks - shape.microbatches)
    return (filling + starving) / shape.chunks * job.sync_optimizer


@lru_cache(maxsize=4096)
def _in_flight(schedule: str | Schedule, shape: Shape) -> Habits:
    """A named schedule repeats itself, so a short one shows the habits of a long one."""
    enough = 3 * max(shape.ranks, shape.group or 0)
    if isinstance(schedule, str) and shape.microbatches > enough:
        short = _in_flight(schedule, replace(shape, microbatches=enough))
        if short.last_stage_in_flight < enough:
            return short
        peaks = short.peaks * (shape.microbatches / enough)  # it holds them all at once
        return short._replace(peaks=peaks, last_stage_in_flight=shape.microbatches)
    built = generate(schedule, shape) if isinstance(schedule, str) else schedule
    changes = np.stack([HELD_CHANGE, KEPT_CHANGE], axis=1)
    counts = (changes[row[:, KIND]].cumsum(axis=0) for row in built.rows)
    peaks = np.array([each[(each @ _MOMENTS).argmax(axis=0)] for each in counts])
    row = built.rows[built.placement[-1]]
    kinds = np.bincount(row[:, KIND], minlength=len(Pass))
    at_head = HELD_CHANGE[row[row[:, STAGE] == built.stages - 1, KIND]].cumsum()
    return Habits(
        splits=bool(kinds[Pass.INPUT_GRAD] > kinds[Pass.BACKWARD]),
        pairs=any(row[:, PAIRED].any() for row in built.rows),
        peaks=peaks / np.bincount(built.placement)[:, None, None],
        last_stage_in_flight=int(at_head.max()),
    )
