"""Groups gradients that are off by the same factor, and names the mistakes that give it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from statistics import median
from typing import NamedTuple

from pipesim.diff.findings import Finding, Kind
from pipesim.diff.names import is_expert, is_replicated
from pipesim.diff.setting import Setting
from pipesim.diff.tolerance import Ratio

SMALLEST_LOSS_SCALE = 32  # smaller powers of two are more likely some size of the layout
NO_CAUSE = "no known cause fits"
Sized = list[tuple[float, Kind, str]]  # mistakes, each with the factor that it gives


class Group(NamedTuple):
    names: tuple[str, ...]
    ratio: Ratio


def group_by_ratio(ratios: Mapping[str, Ratio]) -> list[Group]:
    """The surest ratios found the groups. Groups and their names keep the mapping's order."""
    founders: list[Ratio] = []
    founder_of = {}
    for name, ratio in sorted(ratios.items(), key=lambda item: item[1].slack):
        founder_of[name] = next((f for f in founders if ratio.over(f).matches(1)), ratio)
        if founder_of[name] is ratio:
            founders.append(ratio)
    members: dict[Ratio, list[str]] = {}
    for name in ratios:
        members.setdefault(founder_of[name], []).append(name)
    return [Group(tuple(ns), typical([ratios[name] for name in ns])) for ns in members.values()]


def typical(ratios: list[Ratio]) -> Ratio:
    return Ratio(median(r.value for r in ratios), median(r.slack for r in ratios))


def explain_factor(group: Group, setting: Setting | None, is_all: bool = True) -> Finding:
    """Where sizes coincide, every mistake that gives the factor is named, the commonest first.

    A mistake of the whole step would reach every gradient, so it is no cause for one kind alone.
    """
    if not is_all and all(map(is_expert, group.names)):
        causes = list(_of_experts(group.ratio, setting))
    elif not is_all and all(map(is_replicated, group.names)):
        causes = _matching(group.ratio, _of_group(setting.tp, "tensor") if setting else [])
    else:
        causes = list(_causes(group.ratio, setting))
    if causes:
        text = "; or ".join(cause for _, cause in causes)
        return Finding(group.names, group.ratio.value, causes[0][0], text)
    advice = "" if setting else "; give --scenario to test it against the sizes of the run"
    cause = f"{NO_CAUSE} a factor of {group.ratio}{advice}"
    return Finding(group.names, group.ratio.value, "unknown", cause)


def _matching(ratio: Ratio, sized: Sized) -> list[tuple[Kind, str]]:
    return [(kind, text) for factor, kind, text in sized if factor != 1 and ratio.matches(factor)]


def _of_experts(ratio: Ratio, setting: Setting | None) -> Iterator[tuple[Kind, str]]:
    if setting is None:
        yield "expert_factor", f"only the experts are scaled, by {ratio}; is that ep, or 1/ep?"
        return
    ep, replicas = setting.ep, setting.dp * setting.cp
    own = replicas * setting.tp / (ep * setting.expert_tp)
    short = f"the experts' gradients lack the division by the expert-parallel size {ep}"
    averaged = f"the experts were averaged over their {own:g} copies, not all {replicas} replicas"
    mistakes = [
        (ep, f"{short}: each has the tokens of that many devices"),
        (1 / ep, f"the experts have an extra division by the expert-parallel size {ep}"),
        (replicas, f"the experts were not divided by the {replicas} replicas"),
    ]
    if replicas / own != ep:
        mistakes.append((replicas / own, averaged))
    sized: Sized = [(factor, "expert_factor", text) for factor, text in mistakes]
    yield from _matching(ratio, sized + _of_group(setting.expert_tp, "tensor"))


def _causes(ratio: Ratio, setting: Setting | None) -> Iterator[tuple[Kind, str]]:
    sized = _matching(ratio, _by_size(setting))
    yield from sized
    if ratio.value <= 0:
        return
    scale = 2 ** round(abs(math.log2(ratio.value)))
    uses_a_scale = setting is not None and setting.dtype == "float16"
    is_likely = uses_a_scale or (scale >= SMALLEST_LOSS_SCALE and not sized)
    if scale > 1 and is_likely and ratio.matches(scale):
        yield "loss_scale", f"a loss scale of {scale:,} was left in"
    elif scale > 1 and is_likely and ratio.matches(1 / scale):
        yield "loss_scale", f"a loss scale of {scale:,} was removed twice"
    if setting is None:
        return
    tokens = (setting.microbatch_tokens or 0) * setting.microbatches * setting.dp
    # Masks leave out some of the tokens, but seldom most.
    is_count = ratio.matches(round(ratio.value)) and tokens / 4 < ratio.value < tokens
    if is_count and not sized and not ratio.matches(scale):
        yield "token_count", f"the loss was not divided by its {ratio} unmasked tokens"
    own, other = setting.microbatches, round(setting.microbatches / ratio.value)
    if other > 1 and ratio.matches(own / other) and (setting.sequences or other) % other == 0:
        both = "both runs sum their micro-batches without averaging"
        yield "microbatch_count", f"{both}, {own:,} here and {other:,} in the reference"


def _of_group(size: int, group: str) -> Sized:
    ranks = f"the {size} {group}-parallel devices"
    return [
        (size, "group_factor", f"equal gradients were summed over {ranks}"),
        (1 / size, "group_factor", f"parts were averaged over {ranks}, not summed"),
    ]


def _by_size(setting: Setting | None) -> Sized:
    if setting is None:
        return []
    count, dp = setting.microbatches, setting.dp
    summed = f"the {count:,} micro-batches were summed, not averaged"
    twice = f"the loss was divided twice by the {count:,} micro-batches"
    undivided = f"the division by the data-parallel size {dp} is missing"
    extra = f"there is an extra division by the data-parallel size {dp}"
    causes: Sized = [
        (count, "microbatches_summed", summed),
        (1 / count, "microbatches_divided_twice", twice),
        (dp, "dp_division_missing", undivided),
        (1 / dp, "dp_division_extra", extra),
    ]
    if count > 1 and dp > 1:
        causes.append((count * dp, "microbatches_summed", f"{summed}, and {undivided}"))
        causes.append((1 / (count * dp), "microbatches_divided_twice", f"{twice}, and {extra}"))
    if tokens := setting.microbatch_tokens:
        spans = {
            tokens: "a micro-batch",
            tokens * count: "a replica",
            tokens * count * dp: "the batch",
        }
        for size, span in spans.items():
            counted = f"the {size:,} tokens of {span}"
            causes.append((size, "token_count", f"the loss was not divided by {counted}"))
            causes.append((1 / size, "token_count", f"the loss was divided twice by {counted}"))
    return causes + _of_group(setting.tp, "tensor") + _of_group(setting.cp, "context")
