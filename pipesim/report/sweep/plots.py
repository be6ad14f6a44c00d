"""The figures of a sweep against each key that it varies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from matplotlib.transforms import Affine2D

from pipesim.report import palette
from pipesim.report.pictures import style
from pipesim.report.sweep.table import shown, throughput
from pipesim.search.journal import Row
from pipesim.search.sweep import Sweep
from pipesim.units import GIB

MOST_LINES = 12
MOST_TICKS = 9
MOST_MARKERS = 24  # on one line
DASHES = ("-", "--", ":", "-.")
_BATCH_KEYS = ("training.global_batch", "training.microbatches", "training.micro_batch")
_RING: dict[str, Any] = {"ls": "", "marker": "o", "ms": 10, "mew": 0.9, "mfc": "none"}
_RING_SHARE = 0.04  # of the height of a plot, which a ring reaches from its centre
Lines = dict[tuple[str, str], list[Row]]  # by schedule and by the values of the other keys


class Measure(NamedTuple):
    name: str
    title: str
    field: str
    unit: str
    scale: float = 1.0


class _Mark(NamedTuple):
    x: float
    y: float
    fits: bool
    look: dict[str, Any]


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


def _lines(rows: Sequence[Row], key: str, others: Sequence[str]) -> tuple[Lines, str]:
    """A line for each schedule and choice of the other keys or, if those are many, the best."""
    lines: Lines = defaultdict(list)
    for row in rows:
        choice = (f"{other.rpartition('.')[2]} {shown(row[other])}" for other in others)
        lines[row["label"], ", ".join(choice)].append(row)
    labels, choices = (len(set(part)) for part in zip(*lines, strict=True))
    if len(lines) <= MOST_LINES and (labels == 1 or choices <= len(DASHES)):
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
    """Returns what the legend shows. A schedule has one colour in all of a sweep's pictures."""
    place_of = _place_values(axes, [row[along] for row in rows])
    colour_by = list(dict.fromkeys(row["label"] for row in rows))
    dash_by = list(dict.fromkeys(choice for _, choice in lines))
    if swap := len(colour_by) == 1 < len(dash_by):  # one schedule leaves the colours free
        colour_by, dash_by = dash_by, colour_by
    drawn = []
    for names, line in lines.items():
        colour_name, dash_name = names[::-1] if swap else names
        look = _look(colour_by.index(colour_name), dash_by.index(dash_name))
        line = sorted(line, key=lambda row: place_of[shown(row[along])])
        places = [(place_of[shown(row[along])], row[measure.field] / measure.scale) for row in line]
        axes.plot(*zip(*places, strict=True), **look)[0].set_marker("")
        every = -(-len(line) // MOST_MARKERS)
        marked = list(zip(places, line, strict=True))[::every]
        drawn += [_Mark(*place, row["fits"] is not False, look) for place, row in marked]
    _draw_marks(axes, drawn)
    used = {names[swap] for names in lines}
    handles = [_key(name, **_look(n, 0)) for n, name in enumerate(colour_by) if name in used]
    if len(dash_by) > 1:
        dashes = zip(dash_by, DASHES, strict=False)
        handles += [_key(name, color=palette.MUTED, lw=1.2, ls=dash) for name, dash in dashes]
    if not all(mark.fits for mark in drawn):
        handles.append(_key("does not fit", color=palette.MUTED, **_RING))
    if along == "cluster.devices" and measure.name == "throughput":
        handles += _draw_ideal_scaling(axes, rows, place_of, measure)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    return handles


def _draw_marks(axes: Axes, marks: Sequence[_Mark]) -> None:
    """Marks that a ring would enclose together stand side by side, so that it has only its own."""
    near = _RING_SHARE * max(mark.y for mark in marks)
    crowds: list[list[_Mark]] = []
    for mark in sorted(marks, key=lambda mark: mark[:2]):
        if not crowds or mark.x != crowds[-1][-1].x or mark.y - crowds[-1][-1].y > near:
            crowds.append([])
        crowds[-1].append(mark)
    for crowd in crowds:
        gap_in = _RING["ms"] / 72 * (len({mark.fits for mark in crowd}) > 1)
        for place, mark in enumerate(crowd):
            aside = Affine2D().translate(style.DPI * gap_in * (place - (len(crowd) - 1) / 2), 0)
            at: dict[str, Any] = {"transform": axes.transData + aside, "clip_on": False}
            axes.add_artist(Line2D([mark.x], [mark.y], **mark.look, **at))
            if not mark.fits:
                axes.add_artist(Line2D([mark.x], [mark.y], c=mark.look["color"], **_RING, **at))


def _look(colour: int, dash: int) -> dict[str, Any]:
    rounds, place = divmod(colour, len(palette.SERIES))
    return {
        "color": palette.SERIES[place],
        "marker": style.MARKERS[place],
        "markersize": 4,
        "linestyle": DASHES[(dash + rounds) % len(DASHES)],
    }


def _key(name: str, **look: Any) -> Line2D:
    """The space keeps matplotlib from hiding a name that starts with an underscore."""
    return Line2D([], [], label=f" {style.shortened(name, 44)}", **look)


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
