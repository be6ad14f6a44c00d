"""The figures of a sweep against each key that it varies."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from pipesim.report import palette, style
from pipesim.search.journal import Row
from pipesim.search.sweep import Sweep
from pipesim.units import GIB

MOST_LINES = 12
MOST_TICKS = 9
MOST_MARKERS = 24  # on one line
DASHES = ("-", "--", ":", "-.")
_BATCH_KEYS = ("training.global_batch", "training.microbatches", "training.micro_batch")
Lines = dict[tuple[str, str], list[Row]]  # by schedule and by the values of the other keys


class Measure(NamedTuple):
    name: str
    title: str
    field: str
    unit: str
    scale: float = 1.0


class SweepPicture(NamedTuple):
    name: str
    title: str
    png: bytes


def sweep_pictures(sweep: Sweep) -> Iterator[SweepPicture]:
    rows = [row for row in sweep.rows if not row["error"]]
    varied = [key for key in sweep.keys if len({shown(row[key]) for row in sweep.rows}) > 1]
    for key in (varied or sweep.keys[:1]) if rows else ():
        lines, caption = _lines(rows, key, [other for other in varied if other != key])
        for measure in _measures(lines):
            along = "microbatches" if measure.name == "bubble" and key in _BATCH_KEYS else key
            name = "micro-batches" if along != key else style.shortened(key)
            title = f"{measure.title} against {name}"
            with style.drawing(title, *style.NARROW_IN) as figure:
                axes = figure.subplots()
                axes.set(xlabel=name, ylabel=measure.unit)
                axes.set_title(caption, color=palette.MUTED, fontsize=8.5)
                style.add_legend(figure, {}, *_draw(axes, rows, lines, along, measure))
                yield SweepPicture(f"{measure.name}-{key}", title, style.png(figure))


def throughput(row: Row) -> float:
    """Comparable between points whose batches differ."""
    return float(row["tokens_per_s"] or row["microbatches"] / row["step_time_s"])


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _lines(rows: Sequence[Row], key: str, others: Sequence[str]) -> tuple[Lines, str]:
    """A line for each schedule and choice of the other keys or, if those are many, the best."""
    lines: Lines = defaultdict(list)
    for row in rows:
        choice = (f"{other.rpartition('.')[2]} {shown(row[other])}" for other in others)
        lines[row["label"], ", ".join(choice)].append(row)
    labels, choices = (len(set(part)) for part in zip(*lines, strict=True))
    if len(lines) <= (
        MOST_LINES if choices <= len(DASHES) else len(palette.SERIES) * (labels == 1)
    ):
        return lines, ""
    best: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: (row["fits"] is False, -throughput(row))):
        best[row["label"]].setdefault(shown(row[key]), row)
    kept = list(best.items())[:MOST_LINES]
    caption = "Each point is the fastest over the other keys. " * bool(others)
    caption += f"The best {MOST_LINES} schedules." * (len(best) > MOST_LINES)
    return {(label, ""): list(points.values()) for label, points in kept}, caption


def _measures(lines: Lines) -> Iterator[Measure]:
    """Throughput and memory are drawn only where they tell more than the step time does."""

    def changes(values: Iterator[list[Any]]) -> bool:
        return any(None not in line and max(line) > 1.001 * min(line) for line in values)

    rows = list(lines.values())
    unit, unit_s = style.time_unit(max(row["step_time_s"] for line in rows for row in line))
    yield Measure("time", "Step time", "step_time_s", f"step time ({unit})", unit_s)
    yield Measure("bubble", "Bubble", "bubble_fraction", "idle share of the step (%)", 0.01)
    if rows[0][0]["tokens_per_s"]:
        tokens = ([row["tokens_per_s"] * row["step_time_s"] for row in line] for line in rows)
        if changes(tokens) or changes([row["devices"] for row in line] for line in rows):
            yield Measure("throughput", "Throughput", "tokens_per_s", "thousand tokens/s", 1e3)
    if changes([row["device_memory_bytes"] for row in line] for line in rows):
        yield Measure("memory", "Memory", "device_memory_bytes", "fullest device (GiB)", GIB)


def _draw(
    axes: Axes, rows: Sequence[Row], lines: Lines, along: str, measure: Measure
) -> list[Line2D]:
    """Returns what the legend shows."""
    place_of = _place_values(axes, [row[along] for row in rows])
    labels = list(dict.fromkeys(row["label"] for row in rows if (row["label"], "") in lines))
    labels = labels or list(dict.fromkeys(label for label, _ in lines))
    choices = list(dict.fromkeys(choice for _, choice in lines))
    handles, misfits = [], []
    for (label, choice), line in lines.items():
        points = [(place_of[shown(row[along])], row[measure.field] / measure.scale) for row in line]
        misfits += [point for point, row in zip(points, line, strict=True) if row["fits"] is False]
        by_choice = len(labels) == 1
        look = choices.index(choice) if by_choice else labels.index(label)
        dash = 0 if by_choice else choices.index(choice) + look // len(palette.SERIES)
        handles += axes.plot(
            *np.transpose(sorted(points)),
            color=palette.SERIES[look % len(palette.SERIES)],
            marker=style.MARKERS[look % len(style.MARKERS)],
            markersize=4,
            markevery=-(-len(points) // MOST_MARKERS),
            linestyle=DASHES[dash % len(DASHES)],
            label=" " + style.shortened(", ".join(filter(None, [label, choice])), 44),
        )
    if misfits:
        ring: dict[str, Any] = {"ms": 9, "mew": 0.8, "mfc": "none", "color": palette.INK}
        handles += axes.plot(*np.transpose(misfits), "o", label=" does not fit", **ring)
    if along == "cluster.devices" and measure.name == "throughput":
        handles += _draw_ideal_scaling(axes, rows, place_of, measure)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    return handles


def _draw_ideal_scaling(
    axes: Axes, rows: Sequence[Row], place_of: dict[str, float], measure: Measure
) -> list[Line2D]:
    first = min(rows, key=lambda row: (row["devices"], row["fits"] is False, -throughput(row)))
    per_device = throughput(first) / first["devices"] / measure.scale
    ideal = {place_of[shown(row["cluster.devices"])]: row["devices"] * per_device for row in rows}
    axes.set_xscale("linear")  # on which perfect scaling is straight
    places = sorted(ideal)
    axes.set_xticks([p for p in places if p >= places[-1] / 10][-MOST_TICKS:])
    line = [ideal[place] for place in places]
    return axes.plot(places, line, color=palette.GREY, lw=1, zorder=1, label=" perfect scaling")


def _place_values(axes: Axes, values: Sequence[Any]) -> dict[str, float]:
    """Set up the x axis. Numbers stand at their value, and anything else in the order given."""
    if all(type(value) in (int, float) for value in values):
        place_of = {shown(value): float(value) for value in sorted(values)}
        gaps = np.diff(list(place_of.values()))
        if min(values) > 0 and len(gaps) > 1 and gaps[-1] > 3 * gaps[0]:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
    else:
        place_of = {text: float(n) for n, text in enumerate(dict.fromkeys(map(shown, values)))}
    ticks = list(place_of)[:: -(-len(place_of) // MOST_TICKS)]
    texts = [style.shortened(tick, 24) for tick in ticks]
    axes.set_xticks([place_of[tick] for tick in ticks], texts)
    if max(map(len, texts)) * len(texts) > 54:
        axes.tick_params(axis="x", labelrotation=30)
        for text in axes.get_xticklabels():
            text.set_horizontalalignment("right")
    return place_of
