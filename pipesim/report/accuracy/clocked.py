"""The picture of predicted steps over measured ones."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from pipesim.execute.clock import TimedStep
from pipesim.execute.timing import ScheduleTiming, Timing
from pipesim.graph.tasks import IS_WORK
from pipesim.report import palette
from pipesim.report.blocks import LOOKS, shade_colours
from pipesim.report.pictures import style
from pipesim.units import format_seconds

WIDTH_IN = 11.0
_PREDICTED, _MEASURED = (0.08, 0.34), (0.40, 0.88)  # top and bottom within a rank's row


def measured_plot(timing: Timing) -> bytes:
    ranks = timing.schedules[0].twin.schedule.ranks
    span_s = 1.02 * max(max(one.measured_s, one.predicted_s) for one in timing.schedules)
    panel_in = 0.4 + min(0.42 * ranks, 4.0)
    title = "Predicted (thin) over measured (thick), "
    title += f"from the task times of {style.shortened(timing.source)}"
    with style.drawing(title, WIDTH_IN, 0.9 + panel_in * len(timing.schedules)) as figure:
        panels = figure.subplots(len(timing.schedules), sharex=True, squeeze=False)[:, 0]
        for axes, one in zip(panels, timing.schedules, strict=True):
            _frame(axes, one, span_s)
            _draw(axes, one, _median_step(one.predicted), _PREDICTED)
            _draw(axes, one, _median_step(one.measured), _MEASURED)
        kinds = {task.task.kind for one in timing.schedules for task in one.predicted[0].tasks}
        style.add_legend(figure, {LOOKS[kind].title: LOOKS[kind].colour for kind in sorted(kinds)})
        return style.png(figure)


def _median_step(steps: tuple[TimedStep, ...]) -> TimedStep:
    return sorted(steps, key=lambda step: step.seconds)[(len(steps) - 1) // 2]


def _frame(axes: Axes, one: ScheduleTiming, span_s: float) -> None:
    ranks = one.twin.schedule.ranks
    unit, unit_s = style.time_unit(span_s)
    times = (
        f"predicted {format_seconds(one.predicted_s)}, measured {format_seconds(one.measured_s)}"
    )
    axes.set_title(f"{style.shortened(one.label)}: {times} ({one.error:+.1%})")
    axes.set(xlim=(0, span_s), ylim=(ranks, 0))
    axes.xaxis.set_major_formatter(lambda seconds, _: f"{seconds / unit_s:,.6g} {unit}")
    labelled = range(0, ranks, -(-ranks // 16))
    axes.set_yticks([rank + 0.5 for rank in labelled], [f"rank {rank}" for rank in labelled])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(False)
    axes.axvline(one.measured_s, color=palette.MUTED, linewidth=0.6)


def _draw(axes: Axes, one: ScheduleTiming, step: TimedStep, band: tuple[float, float]) -> None:
    placement = one.twin.schedule.placement
    shades = shade_colours(max(map(placement.count, placement)))
    colours = [shades[placement[:stage].count(rank)] for stage, rank in enumerate(placement)]
    tasks = [timed for timed in step.tasks if IS_WORK[timed.task.kind]]
    rank, start_s, end_s = np.array([(t.task.rank, t.start_s, t.end_s) for t in tasks]).T
    hairline_s = np.minimum(axes.get_xlim()[1] / (WIDTH_IN * style.DPI), (end_s - start_s) / 3)
    fills = [colours[timed.task.stage][timed.task.kind] for timed in tasks]
    style.add_rectangles(axes, start_s, end_s - hairline_s, rank + band[0], rank + band[1], fills)
