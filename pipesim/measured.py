"""Where a prediction of memory and a real run disagree, the run is right."""

from __future__ import annotations

from dataclasses import replace

from pipesim.resolve import simulate_job, simulate_scenario
from pipesim.sim.result import Result
from pipesim.sim.timeline import Engine
from pipesim.spec.job import Job, Workload
from pipesim.spec.measured import Measured
from pipesim.spec.scenario import Scenario
from pipesim.units import GIB

LEAST_SHORTFALL_GIB = 0.25  # where the error does not say how much it asked for


def simulate_believing(scenario: Scenario, engine: Engine = "simpy") -> tuple[Result, ...]:
    """Every schedule carries the memory that the first one's real run leaves unexplained."""
    results = simulate_scenario(scenario, engine)
    if not (gib := unexplained_gib(scenario.measured, results[0])):
        return results
    jobs = (results[0].job, *scenario.jobs[1:])
    return tuple(simulate_job(_burdened(job, gib), engine) for job in jobs)


def unexplained_gib(measured: Measured | None, result: Result) -> float:
    """The least that makes the verdict the run's. It is negative if the run needed less."""
    if not measured or measured.changed_since or result.fits is None:
        return 0.0
    crash, ran = measured.crash, measured.step_time_s and not measured.out_of_memory
    if result.fits and measured.out_of_memory:
        memory = result.memory[crashed_rank(measured, result)]
        shortfall = max(LEAST_SHORTFALL_GIB, (crash and crash.requested_gib) or 0)
    elif not result.fits and ran:
        memory, shortfall = result.memory[result.fullest_rank], -LEAST_SHORTFALL_GIB
    else:
        return 0.0
    return ((memory.cost.capacity_bytes or 0) - memory.device_bytes) / GIB + shortfall


def crashed_rank(measured: Measured, result: Result) -> int:
    rank = measured.crash.rank if measured.crash else None
    return result.fullest_rank if rank is None or rank >= len(result.memory) else rank


def _burdened(job: Job, gib: float) -> Job:
    assert isinstance(job.work, Workload)
    device = job.work.accelerator
    device = device.model_copy(update={"context_gib": device.context_gib + gib})
    return replace(job, work=replace(job.work, accelerator=device))
