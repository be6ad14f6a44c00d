"""Plans as a table and in sentences."""

from __future__ import annotations

from collections.abc import Sequence

from pipesim.report.run.table import result_columns
from pipesim.report.table import Table, column
from pipesim.report.words import split
from pipesim.search.plans import Plan, Plans
from pipesim.units import format_bytes, format_count, format_counts, format_large

_TITLES = {
    "zero": "ZeRO",
    "micro_batch": "Micro",
    "schedule": "Schedule",
    "recompute": "Recompute",
    "layers": "Layers a stage",
}
_SPARE = {"Bubble": 6, "Tokens/s": 8, "MFU": 4, "Rank": 9, "Median": 5, "99th pct": 5, "Fits": 1}


def plan_table(plans: Plans, which: Sequence[Plan] | None = None) -> Table:
    """A column for each choice that differs among the rows; `shared_choices` has the others."""
    shown = plans.plans if which is None else which
    ranked = [plan.scenario for plan in plans.plans]  # the frontier has its own copy of a plan
    places = [str(ranked.index(p.scenario) + 1) if p.scenario in ranked else "" for p in shown]
    table = column("#", places, str) if any(places) else []
    for key, values in _choices(shown).items():
        if len(set(values)) > 1 or len(shown) == 1:
            is_numeric = key not in ("schedule", "recompute", "layers")
            table += column(
                _TITLES.get(key, key), values, str, numeric=is_numeric, spare=7 * (key == "dp")
            )
    figures = result_columns([plan.result for plan in shown])
    days, hours = ([per(p, plans.tokens) for p in shown] for per in (Plan.days, Plan.device_hours))
    return (
        table
        + [each._replace(spare=_SPARE.get(each.title, 0)) for each in figures]
        + column("Days", days, _figure, spare=2)
        + column("GPU-hours", hours, _figure, spare=3)
    )


def _choices(shown: Sequence[Plan]) -> dict[str, list[object]]:
    rows = [plan.choices for plan in shown]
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
    names = {"zero": "ZeRO", "micro_batch": "micro-batch"}
    shared = [
        f"{names.get(key, key)} {values[0]}"
        for key, values in _choices(shown).items()
        if len(set(values)) == 1 and (key != "ep" or values[0] != 1)
    ]
    return [f"All have {', '.join(shared)}."] if shared and len(shown) > 1 else []


def verdict(plans: Plans) -> str:
    if closest := plans.closest:
        need, have = format_bytes(closest.memory_bytes), format_bytes(closest.capacity_bytes)
        fix = (
            f"The job needs at least {plans.smallest_devices:,} devices"
            if plans.smallest_devices
            else "More devices do not help: leave more keys open, or shorten seq_len"
        )
        return f"Nothing fits. The closest miss needs {need} of {have}. {fix}."
    best, tokens = plans[0], plans.tokens
    days, hours = _figure(best.days(tokens)), _figure(best.device_hours(tokens))
    return (
        f"Best: {best.summary}. {format_large(tokens)} tokens take {days} days, {hours} GPU-hours."
    )


def observations(plans: Plans) -> list[str]:
    first = plans.closest or plans[0]
    work, sentences = first.result.workload, []
    if work and len(work.layers_per_stage) > 1:
        name = "plan 1" if plans.plans else "the closest miss"
        sentences.append(f"The stages of {name} {split(first.result)}.")
    if plans.plans and first.result.marginal:
        safe = [p for p in (*plans.plans, *plans.frontier) if not p.result.marginal]
        fastest = min(safe, key=lambda plan: plan.result.step_time_s, default=None)
        other = f" The fastest found with room to spare is {fastest.summary}." if fastest else ""
        sentences.append(f"Plan 1 fits by less than the error of the memory prediction.{other}")
    if not plans.plans:
        return sentences
    if any(time.data_s for cost in first.result.costs.stages for time in cost.times):
        sentences.append(
            "Plan 1 relies on ZeRO traffic in every micro-batch, whose overlap with compute few "
            "measured runs test; --set 'parallel.zero={max: 1}' leaves such plans out."
        )
    counted = f"Simulated {plans.simulated:,} of {format_count(plans.considered, 'candidate')}"
    if plans.exact:
        return [
            *sentences,
            f"{counted}; bounds prove that no other, and no other split, does better.",
        ]
    return [*sentences, f"{counted}, chosen by estimate; the ranking is not proven."]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"
