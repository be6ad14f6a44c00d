"""What an estimate needs to know of a schedule: what it holds in flight, and how long it idles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipesim.balance.search import with_stand_in
from pipesim.graph.lower import lower
from pipesim.graph.tasks import IS_PASS, Kind, StepOptions
from pipesim.schedule.actions import (
    HELD_CHANGE,
    KEPT_CHANGE,
    KIND,
    PAIRED,
    STAGE,
    Ints,
    Pass,
    Schedule,
)
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.schedule.shape import Shape
from pipesim.search.options import Mode, Option
from pipesim.sim.durations import Floats
from pipesim.sim.fast import run_fast
from pipesim.spec.job import Job

_SPARED_IN_PAIR = 0.9  # of a forward's activations, by the backward that runs beside it
_MOMENTS = np.array([[1, 1, 0.01], [0.01, 1.5, 1]])  # the peak of either count, and of both
_MINIATURE_RANKS, _MINIATURE_ROUNDS = 8, 3


class Habits(NamedTuple):
    """Read from a schedule's rows. `peaks` count micro-batches of a rank's whole share."""

    splits: bool  # most backwards run as an input gradient and a weight gradient
    pairs: float  # the share of its passes that run in a pair
    peaks: Floats  # by rank, moment, and whether it awaits the input or the weight gradient
    last_stage_in_flight: float


class Manner(NamedTuple):
    """What a small schedule shows of all its family, relative to 1F1B with as many chunks."""

    splits: bool
    pairs: bool
    idle: float
    in_flight: float  # infinite if it holds every micro-batch at once


class Most(NamedTuple):
    """The largest among a layout's options, which a bound must allow for."""

    splits: float
    pairs: float
    pieces: float


class Outlines(NamedTuple):
    """Hopeful guesses for the options of a layout, an entry each, without building any."""

    splits: Floats
    pairs: Floats
    chunks: Floats
    pieces: Floats
    copies: Floats  # of each stage's weights
    idle: Floats  # as a number of micro-batches
    in_flight: Floats  # the mean over the ranks
    counted: Floats  # whether it recomputes only as many layers as it must
    mode: Ints  # the place in `modes` of what its layers do if they recompute
    modes: tuple[Mode, ...]
    most: Most


def habits_of(job: Job) -> Habits:
    return _habits(with_stand_in(job).schedule, job.shape)


def outlines_of(options: Sequence[Option]) -> Outlines:
    leanest = [Mode("full") if each.mode.is_counted else each.mode for each in options]
    modes = tuple(dict.fromkeys(leanest))
    rows = [(*_outline(option.job), option.mode.is_counted) for option in options]
    splits, pairs, chunks, pieces, copies, idle, in_flight, counted = np.array(rows).T.copy()
    mode = np.array(list(map(modes.index, leanest)))
    most = Most(splits.max().item(), pairs.max().item(), pieces.max().item())
    return Outlines(
        splits, pairs, chunks, pieces, copies, idle, in_flight, counted, mode, modes, most
    )


def _outline(job: Job) -> tuple[float, ...]:
    shape, manner = job.shape, _manner_of(job)
    in_flight = min(shape.microbatches, manner.in_flight * _usual_in_flight(shape))
    sizes = shape.chunks, shape.splits, len(job.routes)
    return manner.splits, manner.pairs, *sizes, idle_microbatches(job), in_flight


def _usual_in_flight(shape: Shape) -> float:
    return shape.ranks - (shape.ranks - 1) / 2 / shape.chunks


def idle_microbatches(job: Job) -> float:
    shape = job.shape
    filling = (shape.ranks - 1) * _manner_of(job).idle
    starving = (shape.chunks - 1) * max(0, shape.ranks / shape.splits - shape.microbatches)
    return (filling + starving) / shape.chunks * job.sync_optimizer


def _manner_of(job: Job) -> Manner:
    schedule, shape = with_stand_in(job).schedule, job.shape
    if not isinstance(schedule, str):
        return _manner(schedule, shape)
    chunks = min(shape.chunks, 2) if FAMILIES[schedule].any_chunks else shape.chunks
    ranks = max(_MINIATURE_RANKS, shape.splits)
    ranks -= ranks % shape.splits
    flags = {key: getattr(shape, key) for key in ("splits", "paired", "vocab_parallel")}
    return _manner(schedule, Shape(ranks, chunks, _MINIATURE_ROUNDS * ranks, **flags))


@lru_cache(maxsize=256)
def _manner(schedule: str | Schedule, shape: Shape) -> Manner:
    """Timed with a forward, an input gradient and a weight gradient of one second each."""
    habits = _habits(schedule, shape)
    built = generate(schedule, shape) if isinstance(schedule, str) else schedule
    graph = lower(replace(built, exchanges=None), StepOptions(buckets=(0,) * built.stages))
    seconds = (IS_PASS[graph.kind] + 1.0 * (graph.kind == Kind.BACKWARD)) / shape.splits
    idle_s = run_fast(graph, seconds).max() - seconds.sum() / shape.ranks
    holds_all = habits.last_stage_in_flight == shape.microbatches
    in_flight = habits.peaks[..., 0].max(axis=1).mean() / _usual_in_flight(shape)
    idle = idle_s / 3 / max(shape.ranks - 1, 1)
    return Manner(habits.splits, habits.pairs > 0, idle, np.inf if holds_all else min(in_flight, 1))


@lru_cache(maxsize=4096)
def _habits(schedule: str | Schedule, shape: Shape) -> Habits:
    """A named schedule repeats itself, so a short one shows the habits of a long one."""
    enough = _MINIATURE_ROUNDS * max(shape.ranks, shape.group or 0)
    if isinstance(schedule, str) and shape.microbatches > enough:
        short, longer = _habits(schedule, replace(shape, microbatches=enough)), shape.microbatches
        if short.last_stage_in_flight < enough:
            return short._replace(pairs=short.pairs and 1 - (1 - short.pairs) * enough / longer)
        peaks = short.peaks * (longer / enough)  # it holds them all at once
        return short._replace(peaks=peaks, last_stage_in_flight=longer)
    built = generate(schedule, shape) if isinstance(schedule, str) else schedule
    changes = np.stack([HELD_CHANGE, KEPT_CHANGE], axis=1) / built.splits
    spared = np.array([_SPARED_IN_PAIR * shape.paired, 0])
    counts = (changes[r[:, KIND]].cumsum(axis=0) - r[:, PAIRED, None] * spared for r in built.rows)
    peaks = np.array([each[(each @ _MOMENTS).argmax(axis=0)] for each in counts])
    row = built.rows[built.placement[-1]]
    kinds = np.bincount(built.columns[KIND], minlength=len(Pass))
    at_head = changes[row[row[:, STAGE] == built.stages - 1, KIND], 0].cumsum()
    return Habits(
        splits=bool(kinds[Pass.INPUT_GRAD] > kinds[Pass.BACKWARD]),
        pairs=float(built.columns[PAIRED].sum() / kinds[Pass.FORWARD]),
        peaks=peaks / np.bincount(built.placement)[:, None, None],
        last_stage_in_flight=round(float(at_head.max()), 6),
    )
