"""Where a step's time goes, and which tasks set its length.

The parts describe the mean rank. Its busy time divides by what each pass is made of. Its idle
time divides by experiment: take one cause away, time the graph again, and see what was saved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pipesim.graph.tasks import IS_DATA_TRAFFIC, IS_PASS, IS_SEND, Kind, kind_set
from pipesim.schedule.actions import Ints
from pipesim.sim.durations import Floats, hidden_seconds, variants_of, vocab_times
from pipesim.sim.fast import run_fast
from pipesim.sim.timeline import Timeline
from pipesim.spec.job import Workload

PART_TITLES = {
    "compute": "useful compute",
    "recomputation": "recomputation",
    "host": "waiting for the host",
    "fill_and_drain": "fill and drain",
    "imbalance": "stage imbalance",
    "uneven_microbatches": "uneven micro-batches",
    "pipeline_traffic": "pipeline traffic",
    "tensor_traffic": "tensor-parallel traffic",
    "context_traffic": "context-parallel traffic",
    "expert_traffic": "expert traffic",
    "data_traffic": "data-parallel traffic",
    "optimizer": "optimizer",
}
_PASS_PARTS = (  # the fields of PassTime, in order
    *("compute", "recomputation"),
    *("tensor_traffic", "context_traffic", "expert_traffic", "data_traffic", "host"),
)
_SERVES_UPDATE = IS_DATA_TRAFFIC | kind_set(Kind.FILL_BUCKET, Kind.SUM_COPIES)
_CROSSES_RANKS = IS_SEND | kind_set(Kind.EXCHANGE_TIED, Kind.BROADCAST_OUTPUT, Kind.SUM_VOCAB)


def time_part_title(part: str, work: Workload | None) -> str:
    shares_part = part == "recomputation" and work and (work.offload or work.offload_modules)
    return "offloading and recomputation" if shares_part else PART_TITLES[part]


def time_parts(timeline: Timeline) -> dict[str, float]:
    """Seconds by the keys of PART_TITLES. None is negative, and they sum to the step time."""
    busy, idle = _busy_parts(timeline), _idle_parts(timeline)
    return {part: busy.get(part, 0.0) + idle.get(part, 0.0) for part in PART_TITLES}


def _busy_parts(timeline: Timeline) -> dict[str, float]:
    graph, costs = timeline.graph, timeline.costs
    table = costs.table(lambda cost: cost.times)
    passes = np.flatnonzero(IS_PASS[graph.kind])
    totals = table[variants_of(graph, costs, passes), graph.stage[passes], graph.kind[passes]]
    totals = totals.sum(axis=0) + vocab_times(graph, costs).sum(axis=0)
    parts = dict(zip(_PASS_PARTS, totals, strict=True))
    hidden_s = hidden_seconds(graph, costs).sum()
    of_traffic_s = np.clip(hidden_s, 0.0, parts["expert_traffic"])
    parts["expert_traffic"] -= of_traffic_s
    parts["compute"] -= hidden_s - of_traffic_s  # `costs.paired` does not say what a pair saves
    parts["optimizer"] = timeline.seconds[graph.kind == Kind.UPDATE].sum()
    return {part: float(seconds) / graph.schedule.ranks for part, seconds in parts.items()}


def _idle_parts(timeline: Timeline) -> dict[str, float]:
    busy_s = min(float(timeline.busy_s.mean()), timeline.step_time_s)
    # An order made for unequal stages can be slower on equal ones. Under any order, though, the
    # mean rank idles for as long as the busiest works more than it.
    excess_s = float(timeline.busy_s.max() - timeline.busy_s.mean())
    parts, step_s, before = defaultdict[str, float](float), timeline.step_time_s, None
    for part, seconds in _experiments(timeline):
        without_s = step_s
        if before is None or not np.array_equal(seconds, before):
            timed = replace(timeline, seconds=seconds, end=run_fast(timeline.graph, seconds))
            without_s = timed.step_time_s
        most_s = step_s - excess_s * (part == "imbalance")
        shorter_s = max(min(without_s, most_s), busy_s)
        parts[part] += step_s - shorter_s
        step_s, before = shorter_s, seconds
    return {**parts, "fill_and_drain": step_s - busy_s}


def _experiments(timeline: Timeline) -> Iterator[tuple[str, Floats]]:
    """Each takes one more cause away, and gives the times of the tasks without it."""
    graph, seconds = timeline.graph, timeline.seconds
    yield "pipeline_traffic", seconds  # the fast engine shares no port
    yield "data_traffic", (seconds := np.where(_SERVES_UPDATE[graph.kind], 0.0, seconds))
    yield "pipeline_traffic", (seconds := np.where(_CROSSES_RANKS[graph.kind], 0.0, seconds))
    sort = 2 * graph.kind + graph.paired
    if len(timeline.costs.variants) > len(graph.schedule.routes):
        copy = graph.stage * graph.schedule.ranks + graph.rank
        yield "uneven_microbatches", _means(seconds, copy * 2 * len(Kind) + sort)
    yield "imbalance", _means(seconds, sort)


def _means(seconds: Floats, group: Ints) -> Floats:
    group = np.unique(group, return_inverse=True)[1] if group.max() > len(group) else group
    return (np.bincount(group, seconds) / np.maximum(np.bincount(group), 1))[group]


def critical_path(timeline: Timeline) -> list[int]:
    """The chain of tasks, in order, each of which starts the moment that the one before ends.

    It ends with the rank whose step is longest, and leaves out the tasks that only wait.
    """
    kind, slowest = timeline.graph.kind, np.diff(timeline.windows).argmax()
    closes_step = np.isin(kind, (Kind.UPDATE, Kind.GATHER))
    closes_step &= timeline.end == timeline.windows[slowest, 1]
    tasks = timeline.chain_to(int(closes_step.argmax()))[::-1]
    return tasks[kind[tasks] != Kind.WAIT].tolist()  # type: ignore[no-any-return]
