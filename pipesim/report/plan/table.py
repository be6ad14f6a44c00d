"""Plans as a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pipesim.report.plan.words import figure
from pipesim.report.run.table import result_columns
from pipesim.report.table import Table, column
from pipesim.search.plans import Plan, Plans
from pipesim.units import format_counts

_TITLES = {
    "zero": "ZeRO",
    "micro_batch": "Micro",
    "cluster": "Cluster",
    "dispatcher": "Dispatch",
    "schedule": "Schedule",
    "extras": "With",
    "recompute": "Recompute",
    "layers": "Layers a stage",
}
_SPARE = {"Bubble": 6, "Tokens/s": 8, "MFU": 4, "Rank": 9, "Median": 5, "99th pct": 5, "Fits": 0}
_WORDS = ("cluster", "dispatcher", "schedule", "extras", "recompute", "layers")


def plan_table(plans: Plans, shown: Sequence[Plan]) -> Table:
    """A column for each choice that differs among the rows; `shared_choices` has the others."""
    ranked = [plan.scenario for plan in plans.plans]  # the frontier has its own copy of a plan
    places = [str(ranked.index(p.scenario) + 1) if p.scenario in ranked else "" for p in shown]
    table = column("#", places, str) if any(places) else []
    for key, values in _choices(shown).items():
        is_named = plans.clusters if key == "cluster" else len(shown) == 1 and values[0]
        if len(set(values)) > 1 or is_named:
            title, spare = _TITLES.get(key, key), 7 * (key == "dp")
            table += column(title, values, str, numeric=key not in _WORDS, spare=spare)
    figures = result_columns([plan.result for plan in shown])
    days, hours, costs = (
        [per(plan, plans.tokens) if plan.result.workload else None for plan in shown]
        for per in (Plan.days, Plan.device_hours, Plan.cost)
    )
    return (
        table
        + [each._replace(spare=_SPARE.get(each.title, 0)) for each in figures]
        + column("Days", days, figure, spare=2 * (not plans.clusters))
        + column("GPU-hours", hours, figure, spare=3)
        + column("Cost", costs, figure)
    )


def _choices(shown: Sequence[Plan]) -> dict[str, list[object]]:
    rows: list[dict[str, Any]] = [{"cluster": plan.cluster} | plan.choices for plan in shown]
    for row in rows:
        chunks = row.pop("chunks")
        row["schedule"] += f" ×{chunks}" * (chunks > 1)
        del row["split"]
    choices = {key: [row[key] for row in rows] for key in rows[0]}
    if len(rows) > 1 and all(row == rows[0] for row in rows):  # only their splits tell them apart
        choices["layers"] = [format_counts(plan.result.layers_per_stage or ()) for plan in shown]
    return choices


def shared_choices(shown: Sequence[Plan]) -> list[str]:
    """A sentence on what the table leaves out, if it leaves anything out."""
    names = {"zero": "ZeRO", "micro_batch": "micro-batch", "extras": "", "dispatcher": ""}
    shared = [
        f"{names.get(key, key)} {values[0]}".strip()
        for key, values in _choices(shown).items()
        if len(set(values)) == 1
        and key != "cluster"
        and values[0] != ""
        and (key, values[0]) != ("ep", 1)
    ]
    return [f"All have {', '.join(shared)}."] if shared and len(shown) > 1 else []
