"""Errors per source, and their means over sources: rows of one source are not independent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

from pipesim.accuracy.prediction import Prediction

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Scores(NamedTuple):
    """Errors are mean absolute shares of the measured value. None: nothing was measured."""

    runs: int
    time_error: float | None
    time_bias: float | None  # the signed mean: above 0, predictions are too slow
    memory_error: float | None
    allocated_memory_error: float | None
    verdicts: int  # counted only in sources that report runs that did not fit
    right_verdicts: int
    choices: int  # jobs that were measured in several ways
    choice_loss: float | None  # how much slower pipesim's first choice was than the best


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def scores_by_source(predictions: Iterable[Prediction]) -> dict[str, Scores]:
    sources = grouped(predictions, lambda prediction: prediction.run.source)
    return {source: _scores(own) for source, own in sources.items()}


def overall(sources: Iterable[Scores]) -> Scores:
    """Counts add up, and errors are averaged over the sources that have them."""
    columns = dict(zip(Scores._fields, zip(*sources, strict=True), strict=True))
    counts = ("runs", "verdicts", "right_verdicts", "choices")
    return Scores(**{k: sum(v) if k in counts else mean(v) for k, v in columns.items()})  # type: ignore[arg-type]


def _scores(predictions: Sequence[Prediction]) -> Scores:
    allocated = [p for p in predictions if p.run.measured.memory_kind == "allocated"]
    judged = predictions if any(p.run.measured.out_of_memory for p in predictions) else []
    timed = [p for p in predictions if p.run.measured.step_time_s]
    losses = [loss for own in grouped(timed, _task).values() if (loss := _loss(own)) is not None]
    return Scores(
        runs=len(predictions),
        time_error=mean(p.time_error and abs(p.time_error) for p in predictions),
        time_bias=mean(p.time_error for p in predictions),
        memory_error=mean(p.memory_error and abs(p.memory_error) for p in predictions),
        allocated_memory_error=mean(p.memory_error and abs(p.memory_error) for p in allocated),
        verdicts=len(judged),
        right_verdicts=sum(p.verdict_is_right for p in judged),
        choices=len(losses),
        choice_loss=mean(losses),
    )


def _task(prediction: Prediction) -> Hashable:
    """What a user is given, as against what they choose: model, cluster, batch and precision."""
    job, work = prediction.run.job, prediction.run.work
    devices = job.shape.ranks * work.rank_devices
    batch = job.shape.microbatches * work.micro_batch * work.dp
    software = (job.framework.name, work.dtype)
    return work.model, work.accelerator.name, devices, work.seq_len, batch, software


def _loss(candidates: Sequence[Prediction]) -> float | None:
    """Repeats of one setting count as one, at their mean time."""
    settings = grouped(candidates, _setting).values()
    measured = {own[0]: fmean(p.run.measured.step_time_s or 0 for p in own) for own in settings}
    if len(measured) < 2:
        return None
    return measured[min(measured, key=lambda p: p.step_time_s)] / min(measured.values()) - 1


def _setting(prediction: Prediction) -> Hashable:
    job = prediction.run.job
    return job.work, job.schedule, job.shape, job.max_in_flight, job.blocking, job.sync_optimizer
