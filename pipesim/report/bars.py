"""Stacked bars as data, which the pictures and the page each draw in their own way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from pipesim.graph.tasks import IS_WORK, Kind
from pipesim.report import palette
from pipesim.report.blocks import LOOKS
from pipesim.report.words import part_title
from pipesim.sim.breakdown import time_part_title
from pipesim.sim.result import Result
from pipesim.units import format_bytes, format_count, format_seconds

LEAST_SHARE = 1e-4  # of its bar: a smaller segment is too thin to see
FAR_PAST_LIMIT = 1.7  # times the limit: on a common scale, a longer bar would flatten the others


class Segment(NamedTuple):
    title: str
    colour: str
    size: float
    text: str
    place: int = 0  # among all the parts that such a bar can have


class Bar(NamedTuple):
    label: str
    segments: list[Segment]
    note: str
    limit: float | None = None

    @property
    def total(self) -> float:
        return sum(segment.size for segment in self.segments)


def time_bar(label: str, result: Result, parts: Mapping[str, float]) -> Bar:
    """The step by cause."""
    step_s = result.step_time_s
    segments = (
        Segment(
            time_part_title(part, result.workload),
            palette.TIME_PARTS[part],
            seconds,
            f"{seconds / step_s:.1%}",
        )
        for part, seconds in parts.items()
    )
    note = f"{format_seconds(step_s)}, bubble {result.bubble_fraction:.1%}"
    return Bar(label, _visible(segments), note + ", does not fit" * (result.fits is False))


def work_bars(result: Result) -> list[Bar]:
    """Each rank's busy time, by kind of pass."""
    graph, step_s = result.timeline.graph, result.step_time_s
    totals = np.zeros((result.schedule.ranks, len(Kind)))
    np.add.at(totals, (graph.rank, graph.kind), result.timeline.seconds)
    bars = []
    for rank, seconds in enumerate(totals.tolist()):
        segments = (
            Segment(look.title, look.colour, seconds[kind], format_seconds(seconds[kind]))
            for kind, look in LOOKS.items()
            if IS_WORK[kind]
        )
        note = f"{result.timeline.busy_s[rank] / step_s:.0%} busy"
        note = ", ".join(filter(None, [note, contents(result, rank)]))
        bars.append(Bar(f"rank {rank}", _visible(segments), note, step_s))
    return bars


def contents(result: Result, rank: int) -> str:
    """What of the model a rank holds."""
    if not (work := result.workload):
        return ""
    stages, last = result.job.held_by(rank), len(result.job.placement) - 1
    layers = format_count(sum(work.layers_per_stage[stage] for stage in stages), "layer")
    head = " + head" * (last in stages and not result.job.shape.vocab_parallel)
    return layers + " + embedding" * (0 in stages) + head


def memory_bars(result: Result) -> list[Bar]:
    """What each rank holds at its peak: in bytes or, with direct costs, in micro-batches."""
    show = format_bytes if result.workload else "{:.4g}".format
    order = {part: place for place, part in enumerate(palette.MEMORY_PARTS)}
    bars = []
    for rank, memory in enumerate(result.memory):
        unit = result.memory_unit(rank)
        parts = memory.device_parts
        segments = (
            Segment(
                part_title(part),
                palette.MEMORY_PARTS.get(part, palette.GREY),
                parts[part] / unit,
                show(parts[part] / unit),
            )
            for part in sorted(parts, key=lambda part: order.get(part, order["buffers"]))
        )
        note = show(memory.device_bytes / unit) + ", too much" * (memory.fits is False)
        bars.append(Bar(f"rank {rank}", _visible(segments), note, memory.cost.capacity_bytes))
    return bars


def legend(bars: Iterable[Bar]) -> dict[str, str]:
    """The colour of each title that occurs, in the order in which the bars stack them."""
    placed = sorted({(s.place, s.title, s.colour) for bar in bars for s in bar.segments})
    return {title: colour for _, title, colour in placed}


def _visible(segments: Iterable[Segment]) -> list[Segment]:
    everything = list(segments)
    least = LEAST_SHARE * sum(segment.size for segment in everything)
    return [s._replace(place=place) for place, s in enumerate(everything) if s.size > least]
