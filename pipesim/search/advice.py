"""Single changes to a scenario that make it faster, or make a schedule fit. Each is simulated.

A change is tried exactly as its `--set` would apply it, so the stated gain is the one it gives.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipesim.balance.search import BALANCE_EFFORT, FULL, ROOMY, ROUNDS, SplitSearch
from pipesim.errors import InputError
from pipesim.formats.assignments import set_options
from pipesim.frameworks import framework_of, obstacles
from pipesim.resolve import simulate_job
from pipesim.search.changes import Change, last_resorts, memory_savers, speed_ups, spelled_out
from pipesim.sim.result import Result
from pipesim.spec.job import Job, Workload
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
        return set_options(self.changes)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"set": self.set_options}


def advise(scenario: Scenario, results: Sequence[Result]) -> tuple[Advice, ...]:
    """The best changes to the fastest schedule that fits, then a fix for each that does not."""
    advice: list[Advice] = []
    if fitting := [result for result in results if result.fits is not False]:
        best = min(fitting, key=lambda result: result.step_time_s)
        trials = _ranked(scenario, best, speed_ups(scenario, best))
        promising = [trial for trial in _best_of_each_kind(trials) if trial[2] >= LEAST_GAIN]
        confirmed = [
            _confirm(scenario, best, change, job) for change, job, _ in promising[:MOST_SPEED_UPS]
        ]
        advice += sorted((a for a in confirmed if a.gain >= LEAST_GAIN), key=lambda a: -a.gain)
    for result in results:
        if result.fits is False:
            fixes = _ranked(scenario, result, memory_savers(scenario, result))
            fixes = fixes or _ranked(scenario, result, last_resorts(scenario, result))
            has_crashed = scenario.measured and scenario.measured.out_of_memory
            cheapest = _best_of_each_kind(fixes)[: MOST_SPEED_UPS if has_crashed else 1]
            advice += [_confirm(scenario, result, change, job) for change, job, _ in cheapest]
    return tuple(advice)


def _best_of_each_kind(trials: list[tuple[Change, Job, float]]) -> list[tuple[Change, Job, float]]:
    best: dict[str, tuple[Change, Job, float]] = {}
    for trial in trials:
        best.setdefault(trial[0].kind, trial)
    return list(best.values())


def _ranked(
    scenario: Scenario, base: Result, changes: Iterable[Change]
) -> list[tuple[Change, Job, float]]:
    """The changes that fit, by their gain at a first look: fast engine, least searching.

    One that barely fits counts only if the schedule is no safer now, and no other has room.
    """
    fitting = [trial for trial in _trials(scenario, base, changes) if trial[2].fits is not False]
    roomy = [trial for trial in fitting if not trial[2].marginal]
    kept = roomy or fitting * (base.fits is False or bool(base.marginal))
    trials = ((change, job, _gain(base, result)) for change, job, result in kept)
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
            if isinstance(job.work, Workload) and base.workload:  # as a real run corrected it
                job = replace(job, work=replace(job.work, accelerator=base.workload.accelerator))
            visits = len(job.placement) * job.shape.microbatches
            if visits <= visits_left and _obstacles(job) <= _obstacles(base.job):
                visits_left -= visits
                yield change, job, simulate_job(_with_room(job, 2), "fast", effort=0)
        except InputError:  # the change does not suit this scenario
            continue


def _with_room(job: Job, rounds: int) -> Job:
    """What it leaves open, settled as it would launch and with room for the prediction's error."""
    if not (isinstance(job.work, Workload) and job.work.is_open):
        return job
    is_uniform = not framework_of(job.framework).recompute_per_stage
    for limit in (ROOMY, FULL):
        search = SplitSearch(job, limit, is_uniform)
        search.improve(rounds, BALANCE_EFFORT)
        if search.best.fits:
            break
    return replace(job, work=search.best.job.work)


def _obstacles(job: Job) -> set[tuple[str, ...]]:
    return {(obstacle.key, *obstacle.involves) for obstacle in obstacles(job)}


def _confirm(scenario: Scenario, base: Result, change: Change, job: Job) -> Advice:
    """Where a search would fill the memory, the advice spells out its split and recomputation."""
    result, description, changes = simulate_job(job), change.description, change.settings
    if result.workload and (result.marginal or not _obstacles(result.job) <= _obstacles(base.job)):
        roomy = simulate_job(_with_room(job, ROUNDS))
        if roomy.fits and roomy.workload and roomy.workload != result.workload:
            result, changes = roomy, spelled_out(scenario, base, change, roomy.workload)
    if result.workload and base.workload:
        now, before = (sum(work.recomputed_counts) for work in (result.workload, base.workload))
        if now != before and not description.endswith(("nothing", "every layer")):
            description += f", recomputing {now} of {result.workload.model.layers} layers"
    return Advice(
        label=base.label,
        description=description + ", which barely fits" * bool(result.marginal),
        changes=changes,
        new_label=result.label,
        step_time_s=result.step_time_s,
        gain=_gain(base, result),
        makes_fit=base.fits is False,
    )


def _gain(base: Result, changed: Result) -> float:
    def seconds_per_unit(result: Result) -> float:
        return result.step_time_s / (result.costs.tokens or result.job.shape.microbatches)

    return 1 - seconds_per_unit(changed) / seconds_per_unit(base)
