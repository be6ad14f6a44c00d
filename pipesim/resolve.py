"""From a job to its result: settle what the job leaves open, then lower it and time it."""

from __future__ import annotations

from dataclasses import replace

from pipesim.cost.price import price
from pipesim.errors import InputError, ScenarioError
from pipesim.frameworks import framework_of
from pipesim.graph.deadlock import DeadlockError
from pipesim.schedule.catalog import AUTO
from pipesim.sim.graphs import graph_of
from pipesim.sim.result import Result
from pipesim.sim.timeline import Engine, time_graph
from pipesim.spec.job import Job, Workload
from pipesim.spec.scenario import Scenario
from pipesim.units import format_seconds


def simulate_scenario(scenario: Scenario, engine: Engine = "simpy") -> tuple[Result, ...]:
    try:
        return tuple(simulate_job(job, engine) for job in scenario.jobs)
    except InputError as error:
        raise ScenarioError.of(error, file=scenario.file) from None


def simulate_job(job: Job, engine: Engine = "simpy", effort: float = 1.0) -> Result:
    """`effort`, from 0 to 1, scales the searches for a balanced split and for `auto`."""
    try:
        return _simulate(job, engine, effort)
    except InputError as error:
        if isinstance(error, DeadlockError) and job.shape.group:  # the user wrote no actions
            cycle = error.problem[error.problem.index("\n") :]
            fix = "remove it, or use a group that the micro-batches are a multiple of, from pp up"
            problem = f"groups of {job.shape.group} deadlock; {fix}. The ranks wait in a cycle:"
            raise DeadlockError(problem + cycle, key=f"{job.key}.group") from None
        error.key = error.key or job.key
        raise


def _simulate(job: Job, engine: Engine, effort: float) -> Result:
    if isinstance(job.work, Workload) and job.work.is_open:
        from pipesim.balance.search import balance

        job = balance(job, effort)
    elif job.layer_costs:
        from pipesim.balance.direct import balance_direct

        job = balance_direct(job)
    if len(lengths := {*map(sum, job.what_if.seq_lens)}) > 1 and job.shape.ranks > 1:
        job = _noting_padding(job, max(lengths), engine, effort)
    costs = price(job)
    if job.schedule != AUTO:
        graph = graph_of(job, costs.step_options(job.sync_optimizer))
        return Result(job, time_graph(graph, costs, engine))
    from pipesim.synthesis.auto import best_timeline

    return Result(job, *best_timeline(job, costs, engine, effort))


def _noting_padding(job: Job, longest: int, engine: Engine, effort: float) -> Job:
    if (framework := framework_of(job.framework)).varies_shapes:
        return job
    padding = job.what_if.model_copy(update={"seq_lens": ((longest,),)})
    padded_s = _simulate(replace(job, what_if=padding), engine, effort).step_time_s
    warning = (
        f"{framework.title} fixes the shape of a pipeline's messages, so unequal lengths do not "
        f"run as simulated; padded to {longest:,} tokens, the step takes {format_seconds(padded_s)}"
    )
    return replace(job, warnings=(*job.warnings, warning))
