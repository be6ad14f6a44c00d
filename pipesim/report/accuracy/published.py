"""Predicted against measured, as tables and as a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pipesim.accuracy.prediction import Prediction
from pipesim.accuracy.scores import Scores, grouped, overall
from pipesim.report.palette import GREY, GRID, SERIES
from pipesim.report.table import Table, column
from pipesim.units import format_aligned_seconds

BAND = 0.1
MAX_LEGEND_ENTRIES = 24
_MIN_SPAN = 1.3  # of an axis, as a factor beyond the points
percent = "{:.1%}".format
signed_percent = "{:+.1%}".format


def scores_table(by_source: Mapping[str, Scores]) -> Table:
    rows = [*by_source.values(), overall(by_source.values())]
    verdicts = [f"{row.right_verdicts}/{row.verdicts}" if row.verdicts else None for row in rows]
    return (
        column("Source", [*by_source, "mean of sources"], str, numeric=False)
        + column("Runs", [row.runs for row in rows], str)
        + column("Time error", [row.time_error for row in rows], percent)
        + column("Bias", [row.time_bias for row in rows], signed_percent, spare=2)
        + column("Memory error", [row.memory_error for row in rows], percent)
        + column("Fits right", verdicts, str)
        + column("Choice loss", [row.choice_loss for row in rows], percent, spare=1)
    )


def runs_table(predictions: Sequence[Prediction]) -> Table:
    measured = [prediction.run.measured for prediction in predictions]
    wrong = [
        None if p.verdict_is_right else "ran" if not p.fits else "did not fit" for p in predictions
    ]
    return (
        column("Run", [p.run.id for p in predictions], str, numeric=False)
        + column("Measured", [m.step_time_s for m in measured], format_aligned_seconds)
        + column("Predicted", [p.step_time_s for p in predictions], format_aligned_seconds)
        + column("Error", [p.time_error for p in predictions], signed_percent)
        + column("Memory", [m.peak_memory_gib for m in measured], "{:.1f} GiB".format, spare=1)
        + column("Memory error", [p.memory_error for p in predictions], signed_percent)
        + column("Wrong verdict", wrong, str, numeric=False, spare=2)
    )


def accuracy_plot(predictions: Sequence[Prediction]) -> bytes:
    from pipesim.report.pictures.style import MARKERS, drawing, png

    sources = grouped(predictions, lambda prediction: prediction.run.source)
    looks: dict[str, dict[str, Any]] = {
        source: {"color": SERIES[n % len(SERIES)], "marker": MARKERS[n % (len(MARKERS) - 1)]}
        for n, source in enumerate(sources)
    }
    times = {
        source: [(m, p.step_time_s) for p in own if (m := p.run.measured.step_time_s)]
        for source, own in sources.items()
    }
    memories = {
        source: [(m, p.memory_gib) for p in own if (m := p.run.measured.peak_memory_gib)]
        for source, own in sources.items()
    }
    figures = {"Step time, s": times, "Peak memory, GiB": memories}
    panels = [(name, points) for name, points in figures.items() if any(points.values())]
    title = f"Predicted against measured; the band is ±{BAND:.0%}"
    with drawing(title, 2 + 4.2 * max(1, len(panels)), 4.6) as figure:
        for number, (name, points) in enumerate(panels, 1):
            _draw_panel(figure.add_subplot(1, len(panels), number), name, points, looks)
        if panels and len(sources) <= MAX_LEGEND_ENTRIES:
            figure.legend(figure.axes[0].collections[1:], list(sources), loc="outside right center")
        return png(figure)


def _draw_panel(
    axes: Any,
    name: str,
    points: Mapping[str, list[tuple[float, float]]],
    looks: Mapping[str, dict[str, Any]],
) -> None:
    from pipesim.report.pictures.style import label_log_axis

    values = [value for own in points.values() for pair in own for value in pair]
    ends = [min(values) / _MIN_SPAN, max(values) * _MIN_SPAN]
    axes.fill_between(
        ends, *([end * (1 + side * BAND) for end in ends] for side in (-1, 1)), color=GRID
    )
    axes.plot(ends, ends, color=GREY, linewidth=0.8, zorder=1)
    for source, own in points.items():
        measured, predicted = [m for m, _ in own], [p for _, p in own]
        axes.scatter(measured, predicted, s=14, alpha=0.8, linewidths=0, **looks[source])
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, aspect="equal")
    axes.set(xlabel="measured", ylabel="predicted")
    axes.set_title(name)
    for axis in (axes.xaxis, axes.yaxis):
        label_log_axis(axis, (1, 3) if ends[1] > 100 * ends[0] else (1, 2, 3, 5, 7))
        axis.set_major_formatter("{x:g}")
