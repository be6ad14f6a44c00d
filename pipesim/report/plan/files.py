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
from pipesim.report.plan.table import plan_table, shared_choices
from pipesim.report.plan.words import observations, verdict
from pipesim.report.table import Table
from pipesim.search.plans import Plan, Plans
from pipesim.sim.breakdown import time_parts

MOST_EXPLORED = 5


def plan_files(plans: Plans) -> Files:
    """Where nothing fits, the pictures and the page show the closest miss."""
    shown = {f"plan {place}": plan for place, plan in enumerate(plans.plans[:MOST_EXPLORED], 1)}
    if not shown:
        assert plans.closest
        shown = {"closest": plans.closest}
    label, first = next(iter(shown.items()))
    tradeoff = tradeoff_plot(
        _points(plans) or [Point.of(first.result, label)], first.capacity_bytes
    )
    return {
        "report.html": _page(plans, shown, tradeoff),
        "plans.csv": csv_text(plans.rows()),
        "plans.json": json_text(plans.to_dict()),
        "time-memory.png": tradeoff,
        "timeline.png": timeline_plot(first.result, label=first.summary),
    }


def _points(plans: Plans) -> list[Point]:
    """The first few plans carry their numbers; more would crowd one another."""
    ranked = enumerate(plans.plans, 1)
    points = [
        Point.of(plan.result, str(place) * (place <= MOST_EXPLORED)) for place, plan in ranked
    ]
    return points + [Point.of(plan.result, "") for plan in plans.frontier]


def _page(plans: Plans, shown: dict[str, Plan], tradeoff: bytes) -> str:
    labels, results = list(shown), [plan.result for plan in shown.values()]
    first = shown[labels[0]]
    listed = plans.plans or (first,)
    return render(
        "plan.html",
        title=plans.name,
        subtitles=plan_heading(first.result.job),
        verdict=verdict(plans),
        is_bad=not plans.plans,
        warnings=list(dict.fromkeys(words.warnings(results))),
        observations=shared_choices(listed) + observations(plans),
        comparison=plan_table(plans, listed),
        frontier=_figures_first(plan_table(plans, plans.frontier)) if plans.frontier else None,
        frontier_notes=shared_choices(plans.frontier or listed),
        tradeoff=tradeoff,
        time_bars=[time_bar(k, p.result, time_parts(p.result.timeline)) for k, p in shown.items()],
        explorations=list(map(exploration, labels, results)),
        chosen=0,
        scenarios={label: dump_scenario(plan.scenario) for label, plan in shown.items()},
        settings=settings(first.result.job),
        schedule_assumptions=schedule_assumptions(labels, results),
        caveats=words.caveats(results),
    )


def _figures_first(table: Table) -> Table:
    """The frontier has so many choices that a phone would show none of its figures."""
    return sorted(table, key=lambda column: column.title not in ("#", "Step", "Memory"))
