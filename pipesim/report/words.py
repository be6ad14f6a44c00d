"""A run in sentences: the verdict, and what is worth noticing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pipesim.report.findings import SAME_TIME, Findings
from pipesim.report.measured import beside_prediction
from pipesim.sim.breakdown import time_part_title
from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.units import format_bytes, format_counts, format_seconds

if TYPE_CHECKING:
    from pipesim.search.advice import Advice

OVERLOAD = 1.1  # a rank this much busier than the median of the others is worth a sentence
LEAST_SHARE = 0.005  # of the step: smaller parts go unmentioned


def verdict(findings: Findings) -> str:
    best = findings.best
    if findings.wrong:
        return f"Verification failed for {_listing(findings.wrong)}; pipesim verify says where."
    if best.fits is False:
        if len(findings.results) == 1:
            return f"{best.label} does not fit: it needs {_need(best)}."
        return f"No schedule fits: {best.label} comes closest, with {_need(best)}."
    too_large = [result for result in findings.results if result.fits is False]
    verb = "does" if len(too_large) == 1 else "do"
    misfits = f"; {_listing(too_large)} {verb} not fit" if too_large else ""
    barely = ", and barely fits" * bool(best.marginal)
    return f"{_standing(best, findings.results)}{barely}{misfits}.{_under_jitter(findings)}"


def _under_jitter(findings: Findings) -> str:
    """Every other figure is of a step in which each pass takes its mean time."""
    medians = {
        r.label: r.jitter.median_s for r in findings.results if r.jitter and r.fits is not False
    }
    if not medians:
        return ""
    label = min(medians, key=medians.__getitem__)
    median = f"a median step of {format_seconds(medians[label])}"
    outcome = f"it has {median}" if label == findings.best.label else f"{label} leads, at {median}"
    return f" That is without jitter. With jitter {outcome}."


def not_modelled(sentences: Sequence[str]) -> list[str]:
    return [f"Not modelled: {text.removesuffix('.')}." for text in sentences]


def _standing(best: Result, results: Sequence[Result]) -> str:
    time = format_seconds(best.step_time_s)
    rivals = [result for result in results if result is not best and result.fits is not False]
    if not rivals:
        has_room = bool(best.fits and not best.marginal)
        return f"{best.label} {'fits and ' * has_room}takes {time} a step"
    if ties := [r for r in rivals if r.step_time_s <= best.step_time_s * (1 + SAME_TIME)]:
        is_leanest = all(best.memory_use < tie.memory_use for tie in ties)
        return f"{best.label} ties with {_listing(ties)} at {time}{', in less memory' * is_leanest}"
    second = min(rivals, key=lambda result: (result.step_time_s, result.memory_use))
    is_outrun = any(result.step_time_s < best.step_time_s for result in results)
    gain = percent(1 - best.step_time_s / second.step_time_s)
    title = "the fastest that fits" if is_outrun else "fastest"
    return f"{best.label} is {title}: {time}, {gain} below {second.label}"


def observations(findings: Findings) -> list[str]:
    return [
        *beside_prediction(findings),
        *_long_microbatches(findings),
        *_overload(findings),
        *_searched_split(findings),
        _time_parts(findings),
        *_memory(findings),
        *_bounds(findings),
        *gradients(findings),
    ]


def _long_microbatches(findings: Findings) -> Iterator[str]:
    best = findings.best
    parts = findings.time_parts[findings.results.index(best)]
    if (share := parts["uneven_microbatches"] / best.step_time_s) >= OVERLOAD - 1:
        longer = "pieces" if best.job.shape.splits > 1 else "micro-batches"
        yield f"Under {best.label}, ranks wait {share:.0%} of the step for the longer {longer}."


def _overload(findings: Findings) -> Iterator[str]:
    """The cause of the worst imbalance, as the fastest schedule that has it shows it."""
    ranked = sorted(findings.results, key=lambda r: (r is not findings.best, r.step_time_s))
    overloads = [(*_busiest_rank(result), result.label) for result in ranked]
    worst_ratio, worst_cause, _ = max(overloads)
    if worst_ratio >= OVERLOAD:
        ratio, _, label = next(o for o in overloads if o[1] == worst_cause and o[0] >= OVERLOAD)
        yield f"{worst_cause}: it works {ratio:.2f}× as long as a typical rank under {label}."


def _busiest_rank(result: Result) -> tuple[float, str]:
    """Its busy time over the median of the others', and a clause that names it."""
    busy_s = result.timeline.busy_s
    rank = int(busy_s.argmax())
    typical_s = float(np.median(np.delete(busy_s, rank))) if len(busy_s) > 1 else 0.0
    if not typical_s:
        return 1.0, ""
    name = f"the last rank ({rank})" if rank == len(busy_s) - 1 else f"rank {rank}"
    is_head = _has_only_the_head_extra(result, rank)
    cause = "The output head overloads" if is_head else "The heaviest load is on"
    return float(busy_s[rank]) / typical_s, f"{cause} {name}"


def _has_only_the_head_extra(result: Result, rank: int) -> bool:
    job, work = result.job, result.workload
    if not work or rank != job.placement[-1] or job.what_if.ranks or job.what_if.stages:
        return False
    if job.shape.vocab_parallel or len(job.routes) > 1 or work.spec.predictions:
        return False
    homes, kinds = np.repeat(job.placement, work.layers_per_stage), work.spec.kind_of_layer
    layers = np.zeros((len(work.spec.kinds), job.shape.ranks))  # a frozen one is of another kind
    np.add.at(layers, (np.frombuffer(kinds, np.uint8), homes), 1)
    recomputed = np.bincount(job.placement, work.recomputed_counts)
    return all(
        counts[rank] <= np.median(np.delete(counts, rank)) for counts in (*layers, recomputed)
    )


def _searched_split(findings: Findings) -> Iterator[str]:
    """What a search chose for the best schedule that left its split or recomputation open."""
    searched = [
        result
        for job, result in zip(findings.scenario.jobs, findings.results, strict=True)
        if job.layer_costs or (isinstance(job.work, Workload) and job.work.is_open)
    ]
    if searched:
        shown = min(searched, key=lambda r: (r.fits is False, r.step_time_s))
        yield f"The stages of {shown.label} {split(shown)}."


def split(result: Result) -> str:
    again = result.workload.recomputed_counts if result.workload else ()
    recomputed = f", and recompute {format_counts(again)}" * any(again)
    return f"hold {format_counts(result.layers_per_stage or (), 'layers')}{recomputed}"


def _time_parts(findings: Findings) -> str:
    best = findings.best
    parts = findings.time_parts[findings.results.index(best)]
    shares = sorted(((s / best.step_time_s, part) for part, s in parts.items()), reverse=True)
    named = (
        f"{share:.0%} {time_part_title(part, best.workload)}"
        for share, part in shares
        if share > LEAST_SHARE
    )
    return f"A step of {best.label} is {', '.join(named)}."


def _memory(findings: Findings) -> Iterator[str]:
    best = findings.best
    if best.workload:
        memory = best.memory[best.fullest_rank]
        part = max(memory.peak_parts, key=memory.peak_parts.__getitem__)
        size = memory.device_parts[part]
        largest = f"{format_bytes(size)} of it {part_title(part)}"
        yield f"Memory under {best.label} peaks at {_need(best)}, {largest}."
    run = findings.scenario.measured
    is_tried = bool(run and (run.out_of_memory or run.step_time_s) and not run.changed_since)
    if marginal := [result for result in findings.results[is_tried:] if result.marginal]:
        yield f"The memory limit is within the error bar of {_listing(marginal)}: try a short run."


def _bounds(findings: Findings) -> Iterator[str]:
    for result in findings.results:
        if bound_s := result.lower_bound_s:
            bound = f"the proven lower bound of {format_seconds(bound_s)}"
            gap = result.step_time_s / bound_s - 1
            distance = f"is {percent(gap)} above" if gap > SAME_TIME else "meets"
            yield f"{result.label} {distance} {bound} for its stages and memory."


def gradients(findings: Findings) -> Iterator[str]:
    if findings.verifications and not findings.wrong:
        error = max(verification.max_relative_error for verification in findings.verifications)
        closeness = f"to a relative error of {error:.0e}" if error else "bit for bit"
        yield (
            f"Every schedule gives the gradients of the unsplit batch, {closeness}. "
            "This ran on a scaled-down twin, not on the real model."
        )
        if left := dict.fromkeys(n for one in findings.verifications for n in one.not_executed):
            yield f"The twin did not execute: {'; '.join(left)}."
    pairs = zip(findings.results, findings.verifications, strict=False)
    if cut := [result for result, verification in pairs if verification.cut]:
        yield f"Only the first micro-batches of {_listing(cut)} were verified; see pipesim verify."


def caveats(results: Sequence[Result]) -> list[str]:
    """How far to trust the figures."""
    notes = list(dict.fromkeys(note for result in results for note in result.notes))
    if bars := [result.costs.error_bars for result in results if result.costs.error_bars]:
        time, first = _span([bar.time for bar in bars]), results[0]
        limit = first.memory[first.fullest_rank].cost.capacity_bytes or 0
        more = f"up to {format_bytes(bars[0].memory[1] * limit)} higher in memory"
        expected = f"expect 80% of real runs within {time} in time, and {more}"
        notes.insert(0, f"these are predictions: {expected}")
    return list(map(sentence, notes))


def suggestions(findings: Findings) -> list[tuple[str, str]]:
    """Each piece of advice as a sentence and its options; a dead end has no options."""
    step_s = {result.label: result.step_time_s for result in findings.results}
    items = [(_advice(item, step_s[item.label]), item.set_options) for item in findings.advice]
    helped = {advice.label for advice in findings.advice}
    if stuck := [r for r in findings.results if r.fits is False and r.label not in helped]:
        problem = f"No single change that was tried makes {_listing(stuck)} fit"
        items.append((f"{problem}; pipesim plan searches whole layouts.", ""))
    return items or [(f"No single change that was tried speeds up {findings.best.label}.", "")]


def _advice(advice: Advice, base_s: float) -> str:
    is_same_batch = abs(advice.step_time_s / base_s - (1 - advice.gain)) <= SAME_TIME
    change = f"{percent(abs(advice.gain))} {'less' if advice.gain >= 0 else 'more'} time"
    change += "" if is_same_batch else " per sample"
    outcome = change if abs(advice.gain) > SAME_TIME else "no slower"
    aim = f"make {advice.label} fit" if advice.makes_fit else f"speed up {advice.label}"
    step = format_seconds(advice.step_time_s)
    return f"To {aim}, {advice.description}: {outcome} ({step} a step)."


def warnings(results: Sequence[Result]) -> list[str]:
    """Each once: plans can share a label."""
    return list(dict.fromkeys(f"{r.label}: {warning}" for r in results for warning in r.warnings))


def percent(share: float) -> str:
    return "under 0.1%" if SAME_TIME < share < 0.0005 else f"{share:.1%}"


def part_title(part: str) -> str:
    return "optimizer state" if part == "optimizer" else part.replace("_", " ")


def _need(result: Result) -> str:
    fullest = result.memory[result.fullest_rank]
    used, limit = format_bytes(fullest.device_bytes), format_bytes(fullest.cost.capacity_bytes or 0)
    return f"{used} of {limit} on rank {result.fullest_rank}"


def _listing(results: Sequence[Result]) -> str:
    labels = [result.label for result in results]
    if len(labels) > 3:
        labels[2:] = [f"{len(labels) - 2} others"]
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))


def _span(factors: Sequence[tuple[float, float]]) -> str:
    return f"{np.min(factors) - 1:+.0%} to {np.max(factors) - 1:+.0%}".replace("-", "−")


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."
