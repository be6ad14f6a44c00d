"""Plans in sentences: the verdict, and what is worth noticing."""

from __future__ import annotations

from collections.abc import Iterator

from pipesim.report.measured import correction
from pipesim.report.words import percent, split
from pipesim.search.plans import Plan, Plans
from pipesim.spec.measured import Measured
from pipesim.units import format_bytes, format_count, format_large, format_seconds


def verdict(plans: Plans) -> str:
    first, goal = plans.shown[0], plans.goal
    what = f"{first.cluster} with {first.summary}" if plans.clusters else first.summary
    if first.result.fits is False:
        need, have = format_bytes(first.memory_bytes), format_bytes(first.capacity_bytes)
        fix = (
            f"The smallest cluster with a plan has {plans.smallest_devices:,} devices"
            if plans.smallest_devices
            else "More devices do not help: leave more keys open, or shorten seq_len"
        )
        return f"Nothing fits. The closest miss needs {need} of {have}. {fix}."
    days = goal.deadline_days
    within = f" within {days:g} day{'s' * (days != 1)}" if days else ""
    if plans.closest:
        return f"No plan ends{within}. The fastest is {what}. {_budget(first, goal.tokens)}"
    title = "Cheapest" if goal.minimize == "cost" else "Best"
    title += within + ", though it barely fits" * bool(first.result.marginal)
    return f"{title}: {what}. {_budget(first, goal.tokens)}"


def _budget(plan: Plan, tokens: float) -> str:
    if not plan.result.workload:
        return f"A step takes {format_seconds(plan.result.step_time_s)}."
    days, hours = figure(plan.days(tokens)), figure(plan.device_hours(tokens))
    cost = f", and cost {figure(cost)}" if (cost := plan.cost(tokens)) else ""
    return f"{format_large(tokens)} tokens take {days} days, {hours} GPU-hours{cost}."


def observations(plans: Plans) -> list[str]:
    first = plans.shown[0]
    sentences = list(correction(Measured.parse(first.scenario.get("measured", {}))))
    if len(first.result.layers_per_stage or ()) > 1:
        name = "plan 1" if plans.plans else "the closest miss"
        sentences.append(f"The stages of {name} {split(first.result)}.")
    if plans.too_small:
        sentences.append(f"No plan that fits was found on {', '.join(plans.too_small)}.")
    if not plans.plans:
        return sentences
    if not first.result.workload:
        return [*sentences, "Measured costs say nothing of memory; compare the micro-batches held."]
    if any(time.data_s for cost in first.result.costs.stages for time in cost.times):
        sentences.append(
            "Plan 1 relies on ZeRO traffic in every micro-batch, whose overlap with compute few "
            "measured runs test; --set 'parallel.zero={max: 1}' leaves such plans out."
        )
    return [*sentences, *_room(plans), *_ties(plans), _failures(first), _search(plans)]


def _room(plans: Plans) -> Iterator[str]:
    first = plans[0].result
    if first.marginal:
        safe = [p for p in (*plans.plans, *plans.frontier) if not p.result.marginal]
        fastest = min(safe, key=lambda plan: plan.result.step_time_s, default=None)
        other = f"The fastest found with room to spare is {fastest.summary}" if fastest else ""
        other = other or "No plan with room to spare was found"
        yield f"Plan 1 fits by less than the error of the memory prediction. {other}."
    elif fuller := plans.fuller:
        gain = percent(1 - fuller.result.step_time_s / first.step_time_s)
        yield (
            "These plans leave room for the error of the memory prediction. --fill-memory would "
            f"save about {gain} of the time, with {format_bytes(fuller.memory_bytes)} in use."
        )


def _ties(plans: Plans) -> Iterator[str]:
    if not (bars := plans[0].result.costs.error_bars):
        return
    error = (bars.time[1] - bars.time[0]) / 2
    first, *others = (plans.goal.rank(plan)[1] for plan in plans.plans)
    if close := [other / first - 1 for other in others if other / first - 1 < error]:
        names = "Plan 2 is" if len(close) == 1 else f"Plans 2 to {len(close) + 1} are"
        gap = percent(close[-1]).removeprefix("under ")
        yield (
            f"{names} within {gap} of plan 1, which is less than the prediction's "
            f"error of {error:.0%}; time a few steps of each before you choose."
        )


def _failures(plan: Plan) -> str:
    if not (failures := plan.terms.failures):
        return (
            "Days leave out failures. To include Llama 3's rate, 419 in 54 days on 16,384 devices, "
            "add --set cluster.mtbf_hours=50000."
        )
    return (
        f"With a failure every {_span(failures.between_s)}, saves that stall for "
        f"{_span(failures.checkpoint_s)} and restarts of {_span(failures.restart_s)}, save every "
        f"{_span(plan.checkpoint_every_s or 0)}: {plan.goodput:.1%} of the days are then training."
    )


def _span(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{figure(seconds / size)} {unit}"


def _search(plans: Plans) -> str:
    counted = f"Simulated {plans.simulated:,} of {format_count(plans.considered, 'candidate')}"
    if plans.exact:
        return f"{counted}; bounds prove that no other, and no other split, does better."
    first, where = plans[0], " on its cluster" * bool(plans.clusters)
    if not first.lower_bound_s:
        return f"{counted}, chosen by estimate; the ranking is not proven."
    gap = percent(1 - first.lower_bound_s / first.result.step_time_s).removeprefix("under ")
    bounded = f"By a bound, plan 1 is within {gap} of the best possible{where}"
    return f"{counted}, chosen by estimate. {bounded}."


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"
