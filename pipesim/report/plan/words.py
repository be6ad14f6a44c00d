"""Plans in sentences: the verdict, and what is worth noticing."""

from __future__ import annotations

from pipesim.report.words import split
from pipesim.search.plans import Plans
from pipesim.units import format_bytes, format_count, format_large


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
    days, hours = figure(best.days(tokens)), figure(best.device_hours(tokens))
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


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"
