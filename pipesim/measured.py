"""Where a prediction of memory and a real run disagree, the run is right.

The correction is found on the job as it ran and kept under `measured`, so it outlasts changes.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from os import PathLike

from pipesim.errors import InputError
from pipesim.formats.scenario_yaml import Changes, Draft, Source, read_draft
from pipesim.resolve import simulate_job
from pipesim.schedule.catalog import AUTO
from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.spec.measured import Measured
from pipesim.spec.scenario import Scenario
from pipesim.spec.settings import tidy_settings, value_at
from pipesim.units import GIB

LEAST_SHORTFALL_GIB = 0.25  # where the error does not say how much it asked for
UNEXPLAINED, SCALE = CORRECTIONS = ("measured.unexplained_gib", "measured.memory_scale")


def load_believing(source: Source, changes: Changes | None = None) -> Scenario:
    if isinstance(source, Scenario) and not changes and not source.measured:
        return source
    return _as_it_crashed(read_believing(source, changes).build())


def _as_it_crashed(scenario: Scenario) -> Scenario:
    """What the run left open keeps the counts that it has without the correction."""
    run, (job, *others) = scenario.measured, scenario.jobs
    is_crash = run and run.out_of_memory and not run.changed_since
    if is_crash and isinstance(job.work, Workload) and job.work.is_open:
        with suppress(InputError):  # which the simulation reports
            ran = simulate_job(scenario.changed({"measured": None}).jobs[0], "fast")
            if ran.fits and ran.workload:
                work = replace(ran.workload, unexplained_gib=job.work.unexplained_gib)
                return replace(scenario, jobs=(replace(job, work=work), *others))
    return scenario


def read_believing(source: Source, changes: Changes | None = None) -> Draft:
    given = changes or {}
    own = {key: value for key, value in given.items() if key.strip().lower() in CORRECTIONS}
    if own and len(own) < len(given):  # beside a key of `measured`, changes would describe the run
        return read_believing(source, {k: given[k] for k in given if k not in own}).changed(own)
    draft = read_draft(source, given)
    if "measured" not in draft.settings:
        return draft
    if isinstance(source, str | PathLike):  # a pipe can be read only once
        source = Draft(tidy_settings(draft.text.value), draft.file)
    since = value_at(draft.settings, "measured.changed_since")
    departed = since if isinstance(since, list) else []
    kept = {k: v for k, v in given.items() if k.strip().lower() not in departed}
    with suppress(InputError):  # a fault is the draft's to report, unless the changes mend it
        run = _as_it_crashed(read_draft(source, kept).build())
        if run.model and run.measured and not run.measured.changed_since:
            return draft.changed(_correction(run, run.measured))
    return draft


def _correction(run: Scenario, measured: Measured) -> Changes:
    """The least that makes the prediction agree with the run, on top of any that it has."""
    if not (measured.out_of_memory or measured.step_time_s or measured.peak_memory_gib):
        return {}
    result = simulate_job(run.jobs[0], "fast")
    added_gib = measured.unexplained_gib or 0
    is_open = run.jobs[0].work != result.job.work or run.jobs[0].schedule == AUTO
    if is_open and (added_gib or measured.memory_scale):
        return {}  # what is left open has already made way for the correction
    rank = result.memory[crashed_rank(measured, result)]
    room_gib = ((rank.cost.capacity_bytes or 0) - rank.device_bytes) / GIB
    if measured.out_of_memory:
        shortfall = max(LEAST_SHORTFALL_GIB, (measured.crash and measured.crash.requested_gib) or 0)
        return {UNEXPLAINED: round(added_gib + room_gib + shortfall, 2)} if rank.fits else {}
    if not result.fits:
        least = min((r.cost.allocatable_bytes or 0) / r.peak_bytes for r in result.memory)
        return {SCALE: max(round((measured.memory_scale or 1) * least - 0.002, 3), 0.001)}
    gib = min(_excess_gib(measured, result), added_gib + room_gib - LEAST_SHORTFALL_GIB)
    return {UNEXPLAINED: round(gib, 2)} if gib > added_gib else {}


def _excess_gib(measured: Measured, result: Result) -> float:
    """Of the peak, if past the error bar. A device's counter includes the allocator's cache."""
    rank = result.memory[result.fullest_rank]
    span = result.memory_range_bytes(result.fullest_rank)
    excess = (measured.peak_memory_gib or 0) * GIB - max(r.peak_bytes for r in result.memory)
    is_past = span and rank.device_bytes + excess > span[1] and measured.memory_kind != "device"
    return excess / GIB if is_past else 0.0


def crashed_rank(measured: Measured, result: Result) -> int:
    rank = measured.crash.rank if measured.crash else None
    return result.fullest_rank if rank is None or rank >= len(result.memory) else rank
