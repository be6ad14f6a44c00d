"""What a diagnosis takes from a scenario: the sizes by which a gradient can be wrongly scaled."""

from __future__ import annotations

from dataclasses import dataclass

from pipesim.diff.tolerance import SCENARIO_DTYPES
from pipesim.resolve import simulate_job
from pipesim.spec.job import Job, Workload, even_split
from pipesim.spec.scenario import Scenario


@dataclass(frozen=True)
class Setting:
    microbatches: int
    splits: tuple[tuple[int, ...], ...]  # the layers per stage of each of the schedules
    dp: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int = 1
    sequences: int | None = None  # of the global batch
    microbatch_tokens: int | None = None
    dtype: str | None = None
    tied: bool | None = None


def setting_of(scenario: Scenario, layers: int) -> Setting:
    """`layers` is the dump's count. It may be that of a smaller model, which is split evenly."""
    job = scenario.jobs[0]
    splits = tuple(dict.fromkeys(_split(job, layers) for job in scenario.jobs))
    if not isinstance(work := job.work, Workload):
        return Setting(job.shape.microbatches, splits)
    return Setting(
        microbatches=job.shape.microbatches,
        splits=splits,
        dp=work.dp,
        tp=work.tp,
        cp=work.cp,
        ep=work.ep,
        expert_tp=work.expert_tp,
        sequences=job.shape.microbatches * work.micro_batch * work.dp,
        microbatch_tokens=work.seq_len * work.micro_batch,
        dtype=SCENARIO_DTYPES[work.dtype],
        tied=work.model.tied_embeddings,
    )


def _split(job: Job, layers: int) -> tuple[int, ...]:
    work = job.work
    if not isinstance(work, Workload) or layers != work.model.layers:
        return even_split(layers, len(job.placement))
    settled = simulate_job(job, "fast").workload if work.balance else None
    return (settled or work).layers_per_stage
