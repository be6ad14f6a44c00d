"""What each cluster would cost, against the days that it would take."""

from __future__ import annotations

from collections import defaultdict
from itertools import cycle

from matplotlib.ticker import EngFormatter

from pipesim.report import palette
from pipesim.report.pictures import style
from pipesim.search.plans import Plan, Plans

_COLOURS = (palette.BLUE, palette.ORANGE, palette.GREEN, palette.WINE, palette.SKY, palette.SAND)


def cost_plot(plans: Plans) -> bytes:
    """A line for each accelerator. Without prices, the cost is in device-hours."""

    def place(plan: Plan) -> tuple[float, float]:
        return plan.days(plans.tokens), plan.cost(plans.tokens) or plan.device_hours(plans.tokens)

    series: dict[str, list[Plan]] = defaultdict(list)
    for plan in sorted(plans.clusters, key=lambda plan: plan.devices):
        series[plan.cluster.partition(" × ")[2]].append(plan)
    unit = "cost" if plans.clusters[0].terms.price_per_hour else "GPU-hours"
    title = f"{unit[0].upper()}{unit[1:]} against days"
    with style.drawing(title, *style.NARROW_IN, fitted=False) as figure:
        axes, lines = figure.subplots(), []
        for (name, own), colour, marker in zip(
            series.items(), cycle(_COLOURS), cycle(style.MARKERS)
        ):
            days, costs = zip(*map(place, own), strict=True)
            lines += axes.plot(
                days, costs, marker=marker, c=colour, lw=1.2, ms=5, label=style.shortened(name)
            )
            for plan in own:
                beside = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
                axes.annotate(f"{plan.devices:,}", place(plan), size=7.5, **beside)  # type: ignore[arg-type]
        if plans.plans:
            ring = {"ms": 12, "mfc": "none", "c": palette.INK, "label": "plan 1"}
            lines += axes.plot(*place(plans[0]), "o", **ring)  # type: ignore[arg-type]
        if deadline := plans.goal.deadline_days:
            lines.append(axes.axvline(deadline, c=palette.INK, lw=1, ls="--", label="deadline"))
        axes.set(xscale="log", xlabel="days; the numbers are devices", ylabel=unit)
        style.label_log_axis(axes.xaxis)
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.margins(0.12)
        style.arrange(figure, 0.85, 0.2, 0.42, style.add_legend(figure, {}, *lines) + 0.5)
        return style.png(figure)
