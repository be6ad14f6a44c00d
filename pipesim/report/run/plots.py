"""The pictures that compare a run's schedules: their bubbles and their memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pipesim.report import palette
from pipesim.report.bars import FAR_PAST_LIMIT, Bar, legend, memory_bars, time_bar
from pipesim.report.findings import Findings
from pipesim.report.pictures import style
from pipesim.sim.result import Result
from pipesim.units import GIB, format_bytes

MOST_NUMBERED_RANKS = 16


def bubble_plot(findings: Findings) -> bytes:
    results = findings.results
    bars = [time_bar(r.label, r, p) for r, p in zip(results, findings.time_parts, strict=True)]
    with style.drawing(
        "The bubble, by cause and by rank", 11.0, 1.55 + 0.42 * len(bars), fitted=False
    ) as figure:
        causes, ranks = figure.subplots(1, 2, width_ratios=[2, 1])
        _draw_causes(causes, bars)
        _draw_idle_ranks(ranks, results)
        legend_in = style.add_legend(figure, legend(bars))
        labels_in = 0.2 + max(style.text_width_in(style.shortened(bar.label)) for bar in bars)
        style.arrange(figure, labels_in, 0.1, 0.65, legend_in + 0.5, gap_in=(0.25, 0))
        return style.png(figure)


def _draw_causes(axes: Axes, bars: Sequence[Bar]) -> None:
    longest_s = max(bar.total for bar in bars)
    unit, unit_s = style.time_unit(longest_s)
    rows, starts, ends, colours = _stacked(bars, unit_s)
    style.add_rectangles(axes, starts, ends, rows - 0.3, rows + 0.3, colours)
    for row, bar in enumerate(bars):
        note = bar.note.replace(", does", "\ndoes")
        axes.text((bar.total + 0.015 * longest_s) / unit_s, row, note, va="center", fontsize=8.5)
    axes.set(xlim=(0, 1.32 * longest_s / unit_s), ylim=(len(bars) - 0.5, -0.5))
    axes.set(title="Where the step goes", xlabel=f"step time ({unit})")
    labels: dict[float, str] = {row: style.shortened(bar.label) for row, bar in enumerate(bars)}
    style.add_ticks(axes, "y", labels, palette.INK)
    axes.grid(False)


def _draw_idle_ranks(axes: Axes, results: Sequence[Result]) -> None:
    idle = np.array([1 - r.timeline.busy_s / r.step_time_s for r in results]).clip(0, 1)
    shades = LinearSegmentedColormap.from_list("idle", ["#f6f8fb", "#8fa3bb", palette.INK])
    colours = shades(idle.ravel())
    rows, ranks = (index.ravel() for index in np.indices(idle.shape))
    half = 0.47 if idle.shape[1] <= 2 * MOST_NUMBERED_RANKS else 0.5
    style.add_rectangles(axes, ranks - half, ranks + half, rows - 0.4, rows + 0.4, colours)
    if idle.shape[1] <= MOST_NUMBERED_RANKS:
        size = 8 if idle.shape[1] <= 10 else 6.5
        for row, rank, colour in zip(rows.tolist(), ranks.tolist(), colours, strict=True):
            text, ink = f"{100 * idle[row, rank]:.0f}", palette.ink_on(to_hex(colour))
            axes.text(rank, row, text, ha="center", va="center", size=size, c=ink)
        axes.set_title("Idle time of each rank (%)")
    else:
        axes.set_title(f"Idle time of each rank, {idle.min():.0%} to {idle.max():.0%} (darkest)")
    axes.set(ylim=(len(idle) - 0.5, -0.5), yticks=[])
    _rank_axis(axes, idle.shape[1])
    axes.spines[:].set_visible(False)


def memory_plot(results: Sequence[Result]) -> bytes:
    """A panel a schedule, with a bar a rank. Panels share a scale, but for those far too large."""
    panels = [memory_bars(result) for result in results]
    limit = max(bar.limit or 0 for bars in panels for bar in bars)
    peaks = [max(bar.total for bar in bars) for bars in panels]
    shared_top = max([limit, *(p for p in peaks if not limit or p <= FAR_PAST_LIMIT * limit)])
    columns = len(panels) if len(panels) <= 4 else min((4, 3), key=lambda n: -len(panels) % n)
    rows = -(-len(panels) // columns)
    title = "Memory of each rank at its peak" if limit else "Activations of each rank at its peak"
    with style.drawing(
        title, max(6.0, min(11.0, 3.7 * columns)), 0.7 + 3.0 * rows, fitted=False
    ) as figure:
        for place, (result, bars, peak) in enumerate(zip(results, panels, peaks, strict=True)):
            axes = figure.add_subplot(rows, columns, place + 1)
            _draw_memory(axes, result, bars, max(shared_top, peak))
            if peak > shared_top and min(peaks) < peak:
                axes.set_xlabel("rank (this panel has its own scale)")
            if place % columns == 0:
                axes.set_ylabel("GiB" if limit else "micro-batches held")
        limits = sorted({bar.limit for bars in panels for bar in bars if bar.limit})
        name = f"device limit, {' or '.join(map(format_bytes, limits[:3]))}"
        line = Line2D([], [], color=palette.INK, lw=1, ls=(0, (3, 2)), label=name)
        error_bar = Line2D([], [], color=palette.INK, ls="", marker="|", ms=9, label="80% range")
        lines = [line] * bool(limit) + [error_bar] * bool(results[0].costs.error_bars)
        legend_in = style.add_legend(figure, legend(b for bars in panels for b in bars), *lines)
        style.arrange(figure, 0.75, 0.12, 0.82, legend_in + 0.5, gap_in=(0.5, 0.95))
        return style.png(figure)


def _draw_memory(axes: Axes, result: Result, bars: Sequence[Bar], top: float) -> None:
    unit, rank = GIB if result.workload else 1, result.fullest_rank
    ranks, starts, ends, colours = _stacked(bars, unit)
    style.add_rectangles(axes, ranks - 0.38, ranks + 0.38, starts, ends, colours)
    if result.workload:
        limits, edges = [(bar.limit or 0) / unit for bar in bars], np.arange(len(bars) + 1) - 0.5
        axes.stairs(limits, edges, baseline=None, color=palette.INK, lw=1, ls=(0, (3, 2)), zorder=3)
    if span := result.memory_range_bytes(rank):
        low, high = (size / unit for size in span)
        axes.vlines(rank, low, high, palette.INK, lw=1)
        top = max(top, high * unit / 1.08)  # so that the range stays inside
    outcome = {None: "", True: ": fits", False: ": does not fit"}[result.fits]
    if result.marginal:
        outcome = ": barely fits" if result.fits else ": does not quite fit"
    peak = f"{bars[rank].note.partition(', ')[0]} on rank {rank}{outcome}"
    colour = palette.RED if result.fits is False else palette.INK
    axes.set_title(f"{style.shortened(result.label, 28)}\n{peak}", color=colour, fontsize=9)
    axes.set_ylim(0, 1.1 * top / unit)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 4, 5, 10]))
    _rank_axis(axes, len(bars))
    axes.grid(True, axis="y")


def _rank_axis(axes: Axes, ranks: int) -> None:
    axes.set(xlim=(-0.5, ranks - 0.5), xlabel="rank")
    style.add_ticks(axes, "x", {rank: str(rank) for rank in range(0, ranks, -(-ranks // 8))})
    axes.grid(False)


def _stacked(
    bars: Sequence[Bar], unit: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """For each segment: the place of its bar, its two ends in `unit`, and its colour."""
    places = np.repeat(np.arange(len(bars)), [len(bar.segments) for bar in bars])
    sizes = [np.array([segment.size for segment in bar.segments]) / unit for bar in bars]
    ends = np.concatenate([size.cumsum() for size in sizes])
    colours = [segment.colour for bar in bars for segment in bar.segments]
    return places, ends - np.concatenate(sizes), ends, colours
