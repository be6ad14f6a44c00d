"""What an estimate needs to know of a schedule: what it holds in flight, and how long it idles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipesim.balance.search import with_stand_in
from pipesim.schedule.actions import KIND, PAIRED, STAGE, Pass, Schedule
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.schedule.shape import Shape
from pipesim.sim.durations import Floats
from pipesim.spec.job import Job

_IN_FLIGHT = np.array([[1, -1, -1, 0], [1, -1, 0, -1]])  # by Pass: until I, and until W
_SPLIT_IDLE = 1 / 3  # of the bubble is left when weight gradients fill it


class Habits(NamedTuple):
    """In flight and idle count micro-batches of a rank's whole share."""

    splits: bool  # most backwards run as an input gradient and a weight gradient
    pairs: bool
    selective: bool
    idle: float
    mean_in_flight: float
    until_input: Floats  # by rank
    until_weight: Floats
    last_stage_in_flight: int


def habits_of(job: Job) -> Habits:
    shape, habits = job.shape, _in_flight(with_stand_in(job).schedule, job.shape)
    idle = _idle(shape, habits.splits) * job.sync_optimizer
    return habits._replace(idle=idle, selective=getattr(job.work, "recompute", "") == "selective")


def best_of(jobs: Sequence[Job]) -> Habits:
    """The best of each habit among schedules of one size, without building any at that size."""
    shape, each = jobs[0].shape, [_in_miniature(with_stand_in(job).schedule) for job in jobs]
    idle = min(_idle(job.shape, own.splits) for job, own in zip(jobs, each, strict=True))
    return each[0]._replace(
        splits=all(own.splits for own in each),
        pairs=any(own.pairs for own in each),
        selective=any(getattr(job.work, "recompute", "") == "selective" for job in jobs),
        idle=idle * jobs[0].sync_optimizer,
        mean_in_flight=float(np.minimum(np.arange(shape.ranks) + 1, shape.microbatches).mean()),
    )


def _idle(shape: Shape, splits: bool) -> float:
    filling = (shape.ranks - 1) * (_SPLIT_IDLE if splits else 1)
    return (filling + (shape.chunks - 1) * max(0, shape.ranks - shape.microbatches)) / shape.chunks


@lru_cache(maxsize=64)
def _in_miniature(schedule: str | Schedule) -> Habits:
    chunks = FAMILIES[schedule].chunks if isinstance(schedule, str) else 1
    return _in_flight(schedule, Shape(2, chunks, 6))


@lru_cache(maxsize=4096)
def _in_flight(schedule: str | Schedule, shape: Shape) -> Habits:
    """A named schedule repeats itself, so a short one shows the habits of a long one."""
    enough = 3 * max(shape.ranks, shape.group or 0)
    if isinstance(schedule, str) and shape.microbatches > enough:
        short = _in_flight(schedule, replace(shape, microbatches=enough))
        if short.last_stage_in_flight < enough:
            return short
        every = np.full(shape.ranks, float(shape.microbatches))
        return Habits(*short[:4], shape.microbatches, every, every, shape.microbatches)
    built = generate(schedule, shape) if isinstance(schedule, str) else schedule
    peaks = np.array([_IN_FLIGHT[:, row[:, KIND]].cumsum(axis=1).max(axis=1) for row in built.rows])
    until_input, until_weight = peaks.T / np.bincount(built.placement)
    row = built.rows[built.placement[-1]]
    kinds = np.bincount(row[:, KIND], minlength=len(Pass))
    at_head = _IN_FLIGHT[0, row[row[:, STAGE] == built.stages - 1, KIND]].cumsum()
    return Habits(
        splits=bool(kinds[Pass.INPUT_GRAD] > kinds[Pass.BACKWARD]),
        pairs=any(row[:, PAIRED].any() for row in built.rows),
        selective=False,
        idle=0.0,
        mean_in_flight=float(until_input.mean()),
        until_input=until_input,
        until_weight=until_weight,
        last_stage_in_flight=int(at_head.max()),
    )
