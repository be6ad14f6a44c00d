"""The files of a plan's report folder."""

from __future__ import annotations

from pipesim.formats.scenario_yaml import dump_scenario
from pipesim.report import words
from pipesim.report.assumptions import schedule_assumptions, settings
from pipesim.report.bars import time_bar
from pipesim.report.csv_text import csv_text
from pipesim.report.explorer import exploration
from pipesim.report.folder import Files, json_text
from pipesim.report.heading import plan_heading
from pipesim.report.page import render
from pipesim.report.pictures.timeline import timeline_plot
from pipesim.report.pictures.tradeoff import Point, tradeoff_plot
from pipesim.report.plan.plots import cost_plot
from pipesim.report.plan.table import plan_table, shared_choices
from pipesim.report.plan.words import observations, verdict
from pipesim.report.table import Table
from pipesim.search.plans import Plan, Plans
from pipesim.sim.breakdown import time_parts
from pipesim.units import format_bytes

MOST_EXPLORED = 5


def plan_files(plans: Plans) -> Files:
    """Where nothing fits, the pictures and the page show the closest miss."""
    shown = {f"plan {place}": plan for place, plan in enumerate(plans.plans[:MOST_EXPLORED], 1)}
    shown = shown or {"closest": plans.shown[0]}
    label, first = next(iter(shown.items()))
    points = _points(plans, first) or [Point.of(first.result, label)]
    tradeoff = tradeoff_plot(points, first.capacity_bytes)
    pictures = {"cost-days.png": cost_plot(plans)} if plans.clusters else {}
    return pictures | {
        "report.html": _page(plans, shown, tradeoff, pictures.get("cost-days.png")),
        "plans.csv": csv_text(plans.rows()),
        "plans.json": json_text(plans.to_dict()),
        "time-memory.png": tradeoff,
        "timeline.png": timeline_plot(first.result, label=first.summary),
    }


def _points(plans: Plans, first: Plan) -> list[Point]:
    """The first few plans carry their numbers; more would crowd one another."""
    ranked = ((n, p) for n, p in enumerate(plans.plans, 1) if p.cluster == first.cluster)
    points = [
        Point.of(plan.result, str(place) * (place <= MOST_EXPLORED)) for place, plan in ranked
    ]
    return points + [Point.of(plan.result, "") for plan in plans.frontier]


def _page(plans: Plans, shown: dict[str, Plan], tradeoff: bytes, costs: bytes | None) -> str:
    labels, results = list(shown), [plan.result for plan in shown.values()]
    first, listed = plans.shown[0], plans.shown
    ranked = [plan.scenario for plan in shown.values()]
    others = [plan for plan in (*plans.frontier, *plans.clusters) if plan.scenario not in ranked]
    saved = shown | {
        f"{plan.cluster}, {format_bytes(plan.memory_bytes)}: {plan.summary}": plan
        for plan in others
    }
    return render(
        "plan.html",
        title=plans.name,
        subtitles=plan_heading(first.result.job),
        not_modelled=plans.not_modelled,
        costs=costs,
        clusters=plan_table(plans, plans.clusters) if costs else None,
        verdict=verdict(plans),
        is_bad=not plans.plans,
        warnings=words.warnings(results),
        observations=shared_choices(listed) + observations(plans),
        comparison=plan_table(plans, listed),
        frontier=_figures_first(plan_table(plans, plans.frontier)) if plans.frontier else None,
        frontier_notes=shared_choices(plans.frontier or listed),
        tradeoff=tradeoff,
        time_bars=[time_bar(k, p.result, time_parts(p.result.timeline)) for k, p in shown.items()],
        explorations=list(map(exploration, labels, results)),
        chosen=0,
        scenarios={label: dump_scenario(plan.scenario) for label, plan in saved.items()},
        settings=settings(first.result.job),
        schedule_assumptions=schedule_assumptions(labels, results),
        caveats=words.caveats(results),
    )


def _figures_first(table: Table) -> Table:
    """The frontier has so many choices that a phone would show none of its figures."""
    return sorted(table, key=lambda column: column.title not in ("#", "Step", "Memory"))
