"""The task graph of a job, cached, since a search prices many layouts on few graphs."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import replace

from pipesim.graph.lower import lower
from pipesim.graph.tasks import StepOptions, TaskGraph
from pipesim.schedule.actions import Schedule
from pipesim.schedule.catalog import generate
from pipesim.schedule.vocabulary import with_head_passes
from pipesim.spec.job import Job

MAX_CACHED_TASKS = 2_000_000  # at roughly 130 bytes each
_cache: OrderedDict[object, TaskGraph] = OrderedDict()
_lock = threading.Lock()  # a Dask worker simulates on several threads


def graph_of(job: Job, options: StepOptions) -> TaskGraph:
    """For a named schedule or the user's own; `auto` has to be synthesised first."""
    key = (job.schedule, job.shape, job.blocking, options)
    with _lock:
        graph = _cache.pop(key, None) or lower(schedule_of(job, options.head_lags), options)
        _cache[key] = graph
        while sum(map(len, _cache.values())) > MAX_CACHED_TASKS:
            _cache.popitem(last=False)
    return graph


def schedule_of(job: Job, head_lags: tuple[int, ...] = ()) -> Schedule:
    if isinstance(job.schedule, Schedule):
        return job.schedule if job.blocking else replace(job.schedule, exchanges=None)
    schedule = generate(job.schedule, job.shape, job.blocking)
    return with_head_passes(schedule, head_lags) if head_lags else schedule


def clear_cache() -> None:
    with _lock:
        _cache.clear()
