"""The picture of one schedule's step.

Passes are drawn one by one while each is wide enough to see. Beyond that, the whole step shows
what share of each moment a rank spends on each kind, and close-ups show the fill and the drain.
"""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D

from pipesim.graph.tasks import IS_PASS
from pipesim.report import palette
from pipesim.report.bars import contents
from pipesim.report.blocks import LOOKS, TRACKS, Blocks, block_legend, blocks_of, shade_colours
from pipesim.report.pictures import style
from pipesim.sim.durations import Floats
from pipesim.sim.result import Result
from pipesim.units import format_seconds

WIDTH_IN = 12.0
PLOT_PIXELS = 0.76 * WIDTH_IN * style.DPI  # about what the labels leave
LEAST_PASS_PIXELS = 3.0
CLOSE_UP_PASS_PIXELS = 6.0
SHARE_BINS = 240
MOST_RANK_LABELS = 16
DIGIT_POINTS = (5.6, 8.0)  # the least and the most
DIGIT_PIXELS_PER_POINT = 0.64 * style.DPI / 72


def timeline_plot(result: Result, span_s: float = 0.0, label: str = "") -> bytes:
    """The time axis reaches at least `span_s`, so that several pictures can share one scale."""
    blocks, ranks = blocks_of(result.timeline), result.schedule.ranks
    end_s = float(blocks.end_s.max())
    span_s = max(end_s, min(span_s, 2 * end_s))
    pass_s = _short_pass_s(blocks)
    is_dense = pass_s / span_s * PLOT_PIXELS < LEAST_PASS_PIXELS
    panel_in = float(np.clip(ranks * (0.17 if is_dense else 0.32), 0.9, 4.0 if is_dense else 9.0))
    title = style.shortened(label or result.label, 76)
    title += f": {format_seconds(result.step_time_s)} a step, "
    title += f"bubble {result.bubble_fraction:.1%}{', does not fit' * (result.fits is False)}"
    panels = 3 if is_dense else 1
    with style.drawing(title, WIDTH_IN, 0.8 + panels * (panel_in + 0.6), fitted=False) as figure:
        whole, *close_ups = figure.subplots(panels, squeeze=False)[:, 0]
        _frame(whole, ranks, 0.0, span_s)
        loads = _label_loads(whole, result)
        if is_dense:
            whole.set_title("The whole step: each row shows the share of time spent on each kind")
            _draw_shares(whole, blocks, ranks, end_s)
            window_s = min(end_s / 2, pass_s * PLOT_PIXELS / CLOSE_UP_PASS_PIXELS)
            starts = {"Its start, pass by pass": 0.0, "Its end": end_s - window_s}
            for axes, (caption, start_s) in zip(close_ups, starts.items(), strict=True):
                axes.set_title(caption)
                _frame(axes, ranks, start_s, start_s + window_s)
                _draw_blocks(axes, blocks)
        else:
            whole.set_title(_caption(result), color=palette.MUTED, fontsize=8.5)
            _draw_blocks(whole, blocks)
        path = Line2D([], [], color=palette.INK, label="critical path")
        legend_in = style.add_legend(figure, block_legend(blocks), path)
        loads_in = 0.2 + style.text_width_in(max(loads, key=len))
        style.arrange(figure, 0.8, loads_in, 0.65, legend_in + 0.35, gap_in=(0, 0.6))
        return style.png(figure)


def _short_pass_s(blocks: Blocks) -> float:
    """The typical time of the quickest kind of pass, unless that is a mere sliver of the others."""
    seconds = (blocks.end_s - blocks.start_s)[IS_PASS[blocks.kind]]
    return max(float(np.percentile(seconds, 25)), float(seconds.mean()) / 3)


def _caption(result: Result) -> str:
    has_chunks = result.schedule.stages > result.schedule.ranks
    caption = "One block a pass, with its micro-batch where there is room; white is idle."
    caption += " A rank's later chunks are lighter." * has_chunks
    caption += " Those that enter at the last rank are lighter." * (len(result.job.routes) > 1)
    if (splits := result.job.shape.splits) > 1:
        caption += f" Each has a pass for each of its {splits} pieces."
    return caption + " Each rank goes on to its next step alone." * (not result.job.sync_optimizer)


def _labelled_ranks(ranks: int) -> list[int]:
    stride = -(-ranks // MOST_RANK_LABELS)
    return [*range(0, ranks - 1 - stride // 2, stride), ranks - 1]


def _frame(axes: Axes, ranks: int, start_s: float, end_s: float) -> None:
    unit, unit_s = style.time_unit(end_s)
    labelled = _labelled_ranks(ranks)
    axes.set(xlim=(start_s, end_s), ylim=(ranks, -0.06))
    axes.xaxis.set_major_formatter(lambda seconds, _: f"{seconds / unit_s:,.6g} {unit}")
    style.add_ticks(axes, "y", {rank + 0.4: f"rank {rank}" for rank in labelled})
    axes.spines["left"].set_visible(False)
    axes.grid(False)


def _label_loads(axes: Axes, result: Result) -> list[str]:
    """Beside each row, how busy the rank is and what it holds. Returns those texts."""
    busy = result.timeline.busy_s / result.step_time_s
    texts = []
    for rank in _labelled_ranks(len(busy)):
        is_busiest = busy[rank] > max(0.995 * busy.max(), 1.02 * np.median(busy))
        texts.append(f"{busy[rank]:.0%} busy, {contents(result, rank)}".removesuffix(", "))
        axes.text(
            1.008,
            rank + 0.4,
            texts[-1],
            transform=axes.get_yaxis_transform(),
            va="center",
            fontsize=8,
            color=palette.INK if is_busiest else palette.MUTED,
            weight="bold" if is_busiest else "normal",
        )
    return texts


def _draw_blocks(axes: Axes, blocks: Blocks) -> None:
    start_s, end_s = axes.get_xlim()
    table, ranks = np.array(shade_colours(blocks.shade.max() + 1)), blocks.rank.max() + 1
    blocks = blocks.where((blocks.end_s > start_s) & (blocks.start_s < end_s))
    pixel_s = (end_s - start_s) / PLOT_PIXELS
    names, which = np.unique(table[blocks.shade, blocks.kind], return_inverse=True)
    top, height = np.array(TRACKS)[blocks.track].T
    top += blocks.rank
    seconds = blocks.end_s - blocks.start_s
    right = blocks.end_s - pixel_s * (seconds > 2.5 * pixel_s)  # a hairline between neighbours
    colours = to_rgba_array(names.tolist())[which]
    style.add_rectangles(axes, blocks.start_s, right, top, top + height, colours)
    _draw_critical_path(axes, blocks)
    digits = len(str(blocks.microbatch.max(initial=0)))  # so that like passes are numbered alike
    room_points = (seconds / pixel_s - 1) / (digits * DIGIT_PIXELS_PER_POINT)
    roomy = IS_PASS[blocks.kind] & (room_points > DIGIT_POINTS[0])
    if roomy.any() and ranks <= 48:  # beyond that, rows are lower than a digit
        inks = np.array([palette.ink_on(name) for name in names])[which]
        points = float(np.clip(0.7 * room_points[roomy].min(), *DIGIT_POINTS))
        _draw_numbers(axes, blocks.where(roomy), inks[roomy].tolist(), points)


def _draw_critical_path(axes: Axes, blocks: Blocks) -> None:
    """A rule over each of its tasks."""
    path = blocks.where(blocks.critical)
    top = path.rank + np.array(TRACKS)[path.track, 0]
    style.add_rectangles(axes, path.start_s, path.end_s, top - 0.04, top + 0.05, palette.INK)


def _draw_numbers(axes: Axes, blocks: Blocks, inks: list[str], points: float) -> None:
    """As one collection of outlines, since `Axes.text` takes a millisecond for each."""
    outlines = {}
    for number in set(blocks.microbatch.tolist()):
        outline = TextPath((0, 0), str(number), size=points)
        centre = (outline.vertices.max(axis=0) / 2).tolist()
        outlines[number] = outline.transformed(Affine2D().translate(-centre[0], -centre[1]))
    top, height = TRACKS[0]
    middles = np.stack([(blocks.start_s + blocks.end_s) / 2, blocks.rank + top + height / 2], 1)
    numbers = PathCollection(
        [outlines[number] for number in blocks.microbatch.tolist()],
        sizes=[1],
        offsets=middles,
        offset_transform=axes.transData,
        transform=Affine2D(),
        facecolors=inks,
        linewidths=0,
        snap=False,
    )
    axes.add_collection(numbers, autolim=False)


def _draw_shares(axes: Axes, blocks: Blocks, ranks: int, end_s: float) -> None:
    """Stack, within each row, the share of each slice of time that goes to each kind of task."""
    per_rank = int((blocks.track == 0).sum()) // ranks
    bins = int(np.clip(per_rank // 10, 60, SHARE_BINS))  # enough passes in each to average out
    edges = np.linspace(0, end_s, bins + 1)
    top, height = TRACKS[0][0], 0.82
    floor = np.repeat(np.arange(ranks)[:, None] + top + height, bins, axis=1)
    for kind in (kind for kind, look in LOOKS.items() if look.track == 0):
        tasks = blocks.where(blocks.kind == kind)
        if len(tasks.rank):
            busy_s = [_busy_s(tasks.where(tasks.rank == rank), edges) for rank in range(ranks)]
            ceiling = floor - height * np.array(busy_s) / np.diff(edges)
            style.add_rectangles(axes, edges[:-1], edges[1:], floor, ceiling, LOOKS[kind].colour)
            floor = ceiling


def _busy_s(tasks: Blocks, edges: Floats) -> Floats:
    """The time between each two edges that these tasks, which do not overlap, cover."""
    seconds = tasks.end_s - tasks.start_s
    done_s = seconds.cumsum()
    moments = np.stack([tasks.start_s, tasks.end_s], axis=1).ravel()
    covered_s = np.stack([done_s - seconds, done_s], axis=1).ravel()
    by_edge_s: Floats = np.interp(edges, np.append(0, moments), np.append(0, covered_s))
    return np.diff(by_edge_s)
