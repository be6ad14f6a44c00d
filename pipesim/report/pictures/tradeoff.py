"""Step time against peak memory, for the schedules of a run and for the layouts of a plan."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from pipesim.report import palette
from pipesim.report.findings import SAME_TIME
from pipesim.report.pictures import style
from pipesim.sim.result import Result
from pipesim.units import GIB, format_bytes

LOG_RANGE = 6  # an axis whose values differ by more than this factor is logarithmic
LABEL_POINTS = 8.5


class Point(NamedTuple):
    """`memory` is in bytes or, with direct costs, in micro-batches. The label may be empty."""

    label: str
    memory: float
    step_time_s: float
    fits: bool | None

    @classmethod
    def of(cls, result: Result, label: str) -> Point:
        return cls(label, result.memory_use, result.step_time_s, result.fits)


def schedules_tradeoff(results: Sequence[Result]) -> bytes:
    limits = {result.memory[result.fullest_rank].cost.capacity_bytes for result in results}
    points = [Point.of(result, result.label) for result in results]
    return tradeoff_plot(points, min(filter(None, limits), default=None))


def tradeoff_plot(points: Sequence[Point], limit_bytes: float | None) -> bytes:
    memory_unit = GIB if limit_bytes else 1
    unit, unit_s = style.time_unit(max(point.step_time_s for point in points))
    places = np.array([(p.memory / memory_unit, p.step_time_s / unit_s) for p in points])
    fits = np.array([point.fits is not False for point in points])
    front = _frontier(places, fits)
    behind = np.setdiff1d(np.flatnonzero(fits), front)
    with style.drawing("Step time against peak memory", *style.NARROW_IN, fitted=False) as figure:
        axes = figure.subplots()
        axes.step(*places[front].T, where="post", color=palette.tint(palette.BLUE, 0.75), lw=1.2)
        lines: list[Line2D] = []
        for chosen, marker, colour, name in (
            (front, "o", palette.BLUE, "best for its memory"),
            (behind, "s", palette.GREY, "beaten"),
            (np.flatnonzero(~fits), "X", palette.RED, "does not fit"),
        ):
            if len(chosen):
                lines += axes.plot(*places[chosen].T, marker, color=colour, ms=6, label=name)
        if limit_bytes:
            name = f"limit, {format_bytes(limit_bytes)}"
            lines.append(axes.axvline(limit_bytes / GIB, c=palette.INK, lw=1, ls="--", label=name))
        axes.set_xlabel(f"fullest rank ({'GiB' if limit_bytes else 'micro-batches held'})")
        axes.set_ylabel(f"step time ({unit})")
        _scale(axes, places)
        style.arrange(figure, 0.85, 0.2, 0.42, style.add_legend(figure, {}, *lines) + 0.5)
        axes.autoscale_view()  # labels are placed in pixels, so the limits come first
        labels = [style.shortened(point.label, 26) for point in points]
        _place_labels(axes, places, labels, limit_bytes and limit_bytes / GIB)
        return style.png(figure)


def _frontier(places: np.ndarray, fits: np.ndarray) -> list[int]:
    """The points that fit and that no other beats in both ways, by rising memory."""
    front: list[int] = []
    for number in np.lexsort(places.T[::-1]).tolist():
        is_first = not front or places[number, 1] < places[front[-1], 1] * (1 - SAME_TIME)
        if fits[number] and (is_first or np.allclose(places[number], places[front[-1]], atol=0)):
            front.append(number)
    return front


def _scale(axes: Axes, places: np.ndarray) -> None:
    for axis, set_scale, values in zip(
        (axes.xaxis, axes.yaxis), (axes.set_xscale, axes.set_yscale), places.T, strict=True
    ):
        if values.max() > LOG_RANGE * values.min():
            set_scale("log")
            style.label_log_axis(axis)
    axes.margins(0.14)


def _place_labels(
    axes: Axes, places: np.ndarray, labels: Sequence[str], limit: float | None
) -> None:
    """Put each label at the nearest spot that is clear of points, labels and the limit."""
    per_point = style.DPI / 72
    pixels = axes.transData.transform(places)
    taken = [Bbox.from_bounds(x - 8, y - 8, 16, 16) for x, y in pixels]
    if limit:
        x = axes.transData.transform((limit, places[0, 1]))[0]
        taken.append(Bbox.from_extents(x - 2, axes.bbox.y0, x + 2, axes.bbox.y1))
    height = 1.15 * LABEL_POINTS * per_point
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    for label, place, (x, y) in zip(labels, places, pixels, strict=True):
        if not label:
            continue
        text = axes.annotate(label, place, size=LABEL_POINTS, va="center", bbox=backing)
        width = text.get_window_extent().width
        spots = (
            Bbox.from_bounds(x + side, y + (level - 0.5) * height, width, height)
            for level, side in product((0, 1, -1, 2, -2, 3, -3, 4, -4), (14, -14 - width))
        )
        spot = min(spots, key=lambda box: box.count_overlaps(taken) + 9 * _is_outside(box, axes))
        taken.append(spot.padded(-1))
        text.set_anncoords("offset pixels")
        text.set_position((spot.x0 - x, spot.y0 + height / 2 - y))
        if abs(spot.y0 + height / 2 - y) > 1:
            corner = (spot.x0 - 2 if spot.x0 > x else spot.x1 + 2, spot.y0 + height / 2)
            ends = np.array([place, axes.transData.inverted().transform(corner)])
            axes.plot(*ends.T, color=palette.GREY, lw=0.6, zorder=1, scalex=False, scaley=False)


def _is_outside(box: Bbox, axes: Axes) -> bool:
    return not (axes.bbox.contains(box.x0, box.y0) and axes.bbox.contains(box.x1, box.y1))
