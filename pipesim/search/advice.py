"""Single changes to a scenario that make it faster, or make a schedule fit. Each is simulated.

A change is tried exactly as its `--set` would apply it, so the stated gain is the one it gives.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipesim.balance.search import BALANCE_EFFORT, FULL, ROOMY, ROUNDS, SplitSearch
from pipesim.errors import InputError
from pipesim.formats.assignments import set_options
from pipesim.frameworks import framework_of, obstacles
from pipesim.resolve import simulate_job
from pipesim.search.changes import Change, last_resorts, memory_savers, speed_ups, spelled_out
from pipesim.sim.result import Result
from pipesim.spec.job import Job, Workload
from pipesim.spec.scenario import Scenario
from pipesim.spec.settings import with_changes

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


class _Trial(NamedTuple):
    """A change that fits, at a first look: fast engine, least searching."""

    change: Change
    job: Job
    settled: Job  # with counts for what `job` leaves open
    gain: float
    barely_fits: bool


def advise(
    scenario: Scenario, results: Sequence[Result], best: Result | None
) -> tuple[Advice, ...]:
    """The changes that speed up `best` the most, then a fix for each result that does not fit."""
    advice = _faster(scenario, best) if best else []
    for result in results:
        if result.fits is False:
            advice += _fixes(scenario, result)
    return tuple(advice)


def _faster(scenario: Scenario, base: Result) -> list[Advice]:
    """A change that barely fits counts only if the schedule is no safer now."""
    promising = [
        trial
        for trial in _trials(scenario, base, speed_ups(scenario, base))
        if trial.gain >= LEAST_GAIN and (base.marginal or not trial.barely_fits)
    ]
    confirmed = (_confirm(scenario, base, trial) for trial in _best(promising)[:MOST_SPEED_UPS])
    return sorted((a for a in confirmed if a.gain >= LEAST_GAIN), key=lambda a: -a.gain)


def _fixes(scenario: Scenario, base: Result) -> list[Advice]:
    """A change that barely fits counts only if no other has room."""
    trials = list(_trials(scenario, base, memory_savers(scenario, base)))
    trials = trials or list(_trials(scenario, base, last_resorts(scenario, base)))
    ranked = _best([trial for trial in trials if not trial.barely_fits] or trials)
    most = MOST_SPEED_UPS if scenario.measured and scenario.measured.out_of_memory else 1
    return [_confirm(scenario, base, trial) for trial in ranked[:most]]


def _best(trials: list[_Trial]) -> list[_Trial]:
    """One of each kind, with room to spare if one has it; the greatest gain first."""
    best: dict[str, _Trial] = {}
    for trial in sorted(trials, key=lambda trial: (trial.barely_fits, -trial.gain)):
        best.setdefault(trial.change.kind, trial)
    return sorted(best.values(), key=lambda trial: -trial.gain)


def _trials(scenario: Scenario, base: Result, changes: Iterable[Change]) -> Iterator[_Trial]:
    visits_left = MAX_TRIED_VISITS
    for change in changes:
        try:
            jobs = {job.key: job for job in scenario.changed(change.settings).jobs}
            job = jobs.get("schedules.0" if "schedules" in change.settings else base.job.key)
            if job is None:  # a default schedule that the new layout no longer allows
                continue
            visits = len(job.placement) * job.shape.microbatches
            if visits <= visits_left and _launches_like(base, job):
                visits_left -= visits
                result = simulate_job(settled := _with_room(job, 2), "fast", effort=0)
                if result.fits is not False and _launches_like(base, settled):
                    yield _Trial(change, job, settled, _gain(base, result), bool(result.marginal))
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


def _launches_like(base: Result, job: Job) -> bool:
    """Whether the framework has no new reason to refuse it."""
    old, new = ({(o.key, *o.involves) for o in obstacles(each)} for each in (base.job, job))
    return new <= old


def _confirm(scenario: Scenario, base: Result, trial: _Trial) -> Advice:
    """Where a search would fill the memory, the advice spells out its split and recomputation."""
    change, job = trial.change, trial.job
    result, description, changes = simulate_job(job), change.description, change.settings
    if result.workload and (result.marginal or not _launches_like(base, result.job)):
        settled = _with_room(job, ROUNDS)
        roomy = simulate_job(settled if _launches_like(base, settled) else trial.settled)
        if roomy.fits and roomy.workload and roomy.workload != result.workload:
            result, changes = roomy, spelled_out(scenario, base, change, roomy.workload)
    if result.workload and with_changes(scenario.settings, changes) == scenario.settings:
        changes = spelled_out(scenario, base, change, result.workload)  # or it is the crashed job
    if result.workload and base.workload:
        now, before = (sum(work.recomputed_counts) for work in (result.workload, base.workload))
        if now != before and not description.endswith(("nothing", "every layer")):
            description += f", recomputing {now} of {result.workload.model.layers} layers"
        elif base.workload.recompute == "selective" != result.workload.recompute:
            description += ", recomputing nothing" * (change.kind != "recompute")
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
