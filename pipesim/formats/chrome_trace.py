"""A result's timeline in the Trace Event Format, which Perfetto and chrome://tracing open.

Each rank is a process, with a thread for each of its lanes and a counter for its memory.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipesim.errors import InputError
from pipesim.graph.tasks import DIRECTION, FEEDS_NEIGHBOUR, HAS_MICROBATCH, Kind, TaskGraph
from pipesim.schedule.actions import IN_FLIGHT_CHANGE, Ints
from pipesim.sim.durations import Floats
from pipesim.sim.result import Result

TRACE_VERSION = 1
MAX_TRACED_TASKS = 500_000  # about 250 MB, near the most that Perfetto reads in a browser
_Event = dict[str, Any]
_SENDS = {Kind.SEND_ACTIVATION: ("activations", 1), Kind.SEND_GRADIENT: ("gradients", -1)}


def export_chrome_trace(result: Result) -> str:
    timeline, graph = result.timeline, result.timeline.graph
    if len(graph) > MAX_TRACED_TASKS:
        raise InputError(
            f"{result.label} has {len(graph):,} tasks, and a trace holds at most "
            f"{MAX_TRACED_TASKS:,}; export it with fewer micro-batches"
        )
    # Whole nanoseconds, since a viewer drops slices that overlap by a rounding error.
    start_ns, end_ns = (np.rint(s * 1e9) for s in (timeline.start, timeline.end))
    shown = np.flatnonzero((graph.kind != Kind.WAIT) & (graph.kind != Kind.FILL_BUCKET))
    shown = shown[(end_ns > start_ns)[shown]]
    events = [
        *_names(graph, shown),
        *_slices(graph, shown, start_ns, end_ns),
        *_arrows(graph, start_ns, end_ns),
        *_counters(result, start_ns, end_ns),
    ]
    about = {"version": TRACE_VERSION, "label": result.label, "step_time_s": result.step_time_s}
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    return f'{{"otherData": {json.dumps(about)}, "traceEvents": [\n{lines}\n]}}\n'


def _on_lane(graph: TaskGraph, lane: int) -> _Event:
    return {"pid": graph.lanes[lane].rank + 1, "tid": len(graph.lanes) + lane + 1}  # 0 means idle


def _names(graph: TaskGraph, shown: Ints) -> Iterator[_Event]:
    for rank in range(graph.schedule.ranks):
        process = {"ph": "M", "pid": rank + 1}
        yield process | {"name": "process_name", "args": {"name": f"rank {rank}"}}
        yield process | {"name": "process_sort_index", "args": {"sort_index": rank}}
    lanes, first = np.unique(graph.lane[shown], return_index=True)
    for lane, task in zip(lanes.tolist(), graph.tasks(shown[first]), strict=True):
        name: str = graph.lanes[lane].role
        if task.kind in _SENDS:
            what, step = _SENDS[task.kind]
            name = f"{what} to rank {graph.schedule.placement[task.stage + step]}"
        thread = {"ph": "M", **_on_lane(graph, lane)}
        yield thread | {"name": "thread_name", "args": {"name": name}}
        yield thread | {"name": "thread_sort_index", "args": {"sort_index": lane}}


def _slices(graph: TaskGraph, shown: Ints, start_ns: Floats, end_ns: Floats) -> Iterator[_Event]:
    columns = (graph.lane[shown].tolist(), start_ns[shown].tolist(), end_ns[shown].tolist())
    for task, lane, start, end in zip(graph.tasks(shown), *columns, strict=True):
        index = "microbatch" if HAS_MICROBATCH[task.kind] else "index"
        yield {
            "ph": "X",
            "name": str(task),
            "cat": task.kind.name.lower(),
            **_on_lane(graph, lane),
            "ts": start / 1000,
            "dur": (end - start) / 1000,
            "args": {"stage": task.stage, index: task.index},
        }


def _arrows(graph: TaskGraph, start_ns: Floats, end_ns: Floats) -> Iterator[_Event]:
    """From the pass that makes each message to the pass that uses it."""
    passes = np.flatnonzero(FEEDS_NEIGHBOUR[graph.kind])
    task_of = np.empty((2, graph.schedule.stages, graph.schedule.microbatches), np.int64)
    task_of[DIRECTION[graph.kind[passes]], graph.stage[passes], graph.index[passes]] = passes
    for name, chain in (("activation", task_of[0]), ("gradient", task_of[1, ::-1])):
        makers, users = chain[:-1].ravel(), chain[1:].ravel()
        lasts = end_ns > start_ns
        drawn = (graph.rank[makers] != graph.rank[users]) & lasts[makers] & lasts[users]
        for maker, user in zip(makers[drawn].tolist(), users[drawn].tolist(), strict=True):
            # An arrow belongs to the slice that encloses its end, so both lie just inside.
            arrow = {"name": name, "cat": "transfer", "id": user}
            leaves, lands = (end_ns[maker] - 1) / 1000, (start_ns[user] + 1) / 1000
            source, target = (_on_lane(graph, int(graph.lane[task])) for task in (maker, user))
            yield {"ph": "s", **arrow, **source, "ts": leaves}
            yield {"ph": "f", "bp": "e", **arrow, **target, "ts": lands}


def _counters(result: Result, start_ns: Floats, end_ns: Floats) -> Iterator[_Event]:
    graph = result.timeline.graph
    for rank, memory in enumerate(result.memory):
        passes = graph.passes_of(rank)
        starts, ends = start_ns[passes], end_ns[passes]
        change = 1.0 * IN_FLIGHT_CHANGE[graph.kind[passes]]
        after = change.cumsum()
        yield from _counter(
            rank, "in flight", "count", starts, ends, after - change * (change < 0), after
        )
        if memory.cost.capacity_bytes is None:
            continue
        update = np.flatnonzero((graph.kind == Kind.UPDATE) & (graph.rank == rank))
        starts = np.concatenate([[0], starts, start_ns[update]])
        ends = np.concatenate([[0], ends, end_ns[update]])
        during = np.concatenate([[0], memory.during, [memory.cost.update_scratch_bytes]])
        levels = (during, np.concatenate([[0], memory.after, [0]]))
        during, after = (np.rint(level + memory.static_bytes) for level in levels)
        yield from _counter(rank, "memory", "bytes", starts, ends, during, after)


def _counter(
    rank: int, name: str, unit: str, starts: Floats, ends: Floats, during: Floats, after: Floats
) -> Iterator[_Event]:
    """A value while each task runs, and another from its end unless the next task follows."""
    value_at = {}
    for start, end, high, rest in np.column_stack([starts, ends, during, after]).tolist():
        value_at[start], value_at[end] = high, rest
    counter = {"ph": "C", "name": name, "pid": rank + 1}
    for ns, value in value_at.items():
        yield counter | {"ts": ns / 1000, "args": {unit: int(value)}}
