"""Single changes to a scenario that make it faster, or make a schedule fit. Each is simulated.

A change is tried exactly as its `--set` would apply it, so the stated gain is the one it gives.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipesim.errors import InputError
from pipesim.frameworks import obstacles
from pipesim.resolve import simulate_job
from pipesim.search.changes import Change, last_resorts, memory_savers, speed_ups
from pipesim.sim.result import Result
from pipesim.spec.job import Job
from pipesim.spec.scenario import Scenario

MOST_SPEED_UPS = 3
LEAST_GAIN = 0.005
MAX_TRIED_VISITS = 200_000  # stages × micro-batches over the trials for one schedule


@dataclass(frozen=True)
class Advice:
    """`gain` is the share of time saved per sequence, negative where a fix costs time."""

    label: str  # of the schedule that it improves on
    description: str
    changes: dict[str, Any]
    new_label: str  # of the schedule to look at once it is applied
    step_time_s: float
    gain: float
    makes_fit: bool

    @property
    def set_options(self) -> str:
        """The changes as shell words."""
        words = (f"{key}={_as_yaml(value)}" for key, value in self.changes.items())
        return " ".join(f"--set {shlex.quote(word)}" for word in words)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"set": self.set_options}


def advise(scenario: Scenario, results: Sequence[Result]) -> tuple[Advice, ...]:
    """The best changes to the fastest schedule that fits, then a fix for each that does not."""
    advice: list[Advice] = []
    if fitting := [result for result in results if result.fits is not False]:
        best = min(fitting, key=lambda result: result.step_time_s)
        trials = _ranked(scenario, best, speed_ups(scenario, best))
        best_of_kind: dict[str, tuple[Change, Job, float]] = {}
        for trial in trials:
            best_of_kind.setdefault(trial[0].kind, trial)
        promising = [trial for trial in best_of_kind.values() if trial[2] >= LEAST_GAIN]
        confirmed = [_confirm(best, change, job) for change, job, _ in promising[:MOST_SPEED_UPS]]
        advice += sorted((a for a in confirmed if a.gain >= LEAST_GAIN), key=lambda a: -a.gain)
    for result in results:
        if result.fits is False:
            fixes = _ranked(scenario, result, memory_savers(scenario, result))
            fixes = fixes or _ranked(scenario, result, last_resorts(result))
            advice += [_confirm(result, change, job) for change, job, _ in fixes[:1]]
    return tuple(advice)


def _ranked(
    scenario: Scenario, base: Result, changes: Iterable[Change]
) -> list[tuple[Change, Job, float]]:
    """The changes that fit, by their gain at a first look: fast engine, least searching."""
    trials = [
        (change, job, _gain(base, result))
        for change, job, result in _trials(scenario, base, changes)
        if result.fits is not False
    ]
    return sorted(trials, key=lambda trial: -trial[2])


def _trials(
    scenario: Scenario, base: Result, changes: Iterable[Change]
) -> Iterator[tuple[Change, Job, Result]]:
    visits_left = MAX_TRIED_VISITS
    for change in changes:
        try:
            jobs = {job.key: job for job in scenario.changed(change.settings).jobs}
            job = jobs.get("schedules.0" if "schedules" in change.settings else base.job.key)
            if job is None:  # a default schedule that the new layout no longer allows
                continue
            visits = len(job.placement) * job.shape.microbatches
            if visits <= visits_left and _obstacles(job) <= _obstacles(base.job):
                visits_left -= visits
                yield change, job, simulate_job(job, "fast", effort=0)
        except InputError:  # the change does not suit this scenario
            continue


def _obstacles(job: Job) -> set[tuple[str, ...]]:
    return {(obstacle.key, *obstacle.involves) for obstacle in obstacles(job)}


def _confirm(base: Result, change: Change, job: Job) -> Advice:
    result = simulate_job(job)
    return Advice(
        label=base.label,
        description=change.description,
        changes=change.settings,
        new_label=result.label,
        step_time_s=result.step_time_s,
        gain=_gain(base, result),
        makes_fit=base.fits is False,
    )


def _gain(base: Result, changed: Result) -> float:
    def seconds_per_unit(result: Result) -> float:
        return result.step_time_s / (result.costs.tokens or result.job.shape.microbatches)

    return 1 - seconds_per_unit(changed) / seconds_per_unit(base)


def _as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_as_yaml(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    is_plain = isinstance(value, str) and re.fullmatch(r"\d?[a-z][\w-]*", value)
    return value if is_plain else json.dumps(value)
