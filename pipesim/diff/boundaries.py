"""Recognises a factor that the gradient picks up each time it crosses from one stage to the next.

It leaves the stages' ratios in a geometric series, which ends at the last stage.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from pipesim.diff.factors import Group, explain_factor, group_by_ratio, typical
from pipesim.diff.findings import Finding
from pipesim.diff.names import depth_of, stage_of
from pipesim.diff.setting import Setting
from pipesim.diff.tolerance import Ratio

Stages = dict[int, Group]


def explain_boundaries(
    ratios: Mapping[str, Ratio], setting: Setting | None
) -> tuple[list[Finding], tuple[int, ...] | None]:
    """One finding for each stage that is off, and the split that showed it; or nothing.

    `ratios` includes the gradients that agree. Without a scenario, a run of layers that share
    a ratio is taken for a stage.
    """
    for split in setting.splits if setting else [None]:
        stages = _by_split(ratios, split) if split else _by_runs(ratios)
        if len(stages) > 1 and (step := _step(stages, setting)):
            return _findings(stages, step, setting), split
    return [], None


def stage_ratios(ratios: Mapping[str, Ratio], split: Sequence[int]) -> tuple[float | None, ...]:
    """The ratio that the gradients of each stage share, if they do."""
    return tuple(own[0].ratio.value if len(own) == 1 else None for own in _groups(ratios, split))


def _groups(ratios: Mapping[str, Ratio], split: Sequence[int]) -> list[list[Group]]:
    stages: list[dict[str, Ratio]] = [{} for _ in split]
    for name, ratio in ratios.items():
        if (stage := stage_of(name, split)) is not None:
            stages[stage][name] = ratio
    return list(map(group_by_ratio, stages))


def _by_split(ratios: Mapping[str, Ratio], split: Sequence[int]) -> Stages:
    """The stages that have ratios, or none if a stage's gradients disagree among themselves."""
    shared = _groups(ratios, split)
    if any(len(groups) > 1 for groups in shared):
        return {}
    return {stage: groups[0] for stage, groups in enumerate(shared) if groups}


def _by_runs(ratios: Mapping[str, Ratio]) -> Stages:
    groups = group_by_ratio({n: r for n, r in ratios.items() if depth_of(n) is not None})
    depths = [[depth_of(name) or 0 for name in group.names] for group in groups]
    is_in_runs = all(max(early) < min(late) for early, late in pairwise(depths))
    # One wrong embedding or head is not a stage.
    has_layers = all(any(0 <= depth < float("inf") for depth in run) for run in depths)
    return dict(enumerate(groups)) if is_in_runs and has_layers else {}


def _step(stages: Stages, setting: Setting | None) -> Ratio | None:
    """The factor at each boundary, if it is the same at all of them and not 1."""
    steps = []
    for (early, before), (late, after) in pairwise(stages.items()):
        value, slack = before.ratio.over(after.ratio)
        if value <= 0:
            return None
        steps.append(Ratio(value ** (1 / (late - early)), slack))
    step = typical(steps)
    if step.matches(1) or not all(other.over(step).matches(1) for other in steps):
        return None
    if len(steps) > 1:
        return step
    # Any two ratios form a series, so here the factor itself has to be a likely one.
    if setting:
        return step if _size_named(step, setting) else None
    return step if step.value < 1 and step.matches(1 / round(1 / step.value)) else None


def _size_named(step: Ratio, setting: Setting) -> str:
    sizes = {
        "the number of micro-batches": setting.microbatches,
        "the data-parallel size": setting.dp,
        "micro-batches × replicas": setting.microbatches * setting.dp,
    }
    fitting = (name for name, size in sizes.items() if step.matches(size) or step.matches(1 / size))
    return next((f"{sizes[name]:,} ({name})" for name in fitting), "")


def _findings(stages: Stages, step: Ratio, setting: Setting | None) -> list[Finding]:
    divides = step.value < 1
    size = Ratio(1 / step.value, step.slack) if divides else step
    named = setting and _size_named(step, setting)
    operation = "division" if divides else "multiplication"
    cause = f"a {operation} by {named or size} is repeated at each stage boundary"
    *earlier, last = stages.values()
    findings = [Finding(g.names, g.ratio.value, "stage_boundary", cause) for g in earlier]
    if not last.ratio.matches(1):
        findings.append(explain_factor(last, setting))
    is_off = {group.names for group in stages.values() if not group.ratio.matches(1)}
    return [finding for finding in findings if finding.parameters in is_off]
