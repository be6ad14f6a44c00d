"""MindSpore, as MindFormers launches it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipesim.frameworks.framework import (
    DISPATCHER,
    EP_OVERLAP,
    MODULES,
    PP,
    RECOMPUTE,
    SCHEDULE,
    VOCAB_PARALLEL,
    Framework,
    Obstacle,
)
from pipesim.schedule.shape import FrameworkFamily, Shape
from pipesim.spec.job import Job, Workload

SCHEDULERS = {  # the value of pipeline_scheduler that runs each schedule
    "gpipe": "gpipe",
    "1f1b": "1f1b",
    "interleaved": "1f1b",
    "interleaved-low-memory": "1f1b",
    "looped-bfs": "gpipe",
    "dualpipe-v": "zero_bubble_v",
    **{name: name for name in ("seqpipe", "seqvpp", "seqsmartvpp")},
}


@dataclass(frozen=True)
class MindSpore(Framework):
    title: str = "MindSpore"
    family: FrameworkFamily = "mindspore"
    built_in: tuple[str, ...] = tuple(SCHEDULERS)
    empty_stages: bool = False
    lacks: tuple[str, ...] = (VOCAB_PARALLEL, DISPATCHER, EP_OVERLAP, MODULES)

    def environment(self, job: Job, work: Workload) -> dict[str, str]:
        return {"ENABLE_LESS_MEM_VPP": "1"} if job.schedule == "interleaved-low-memory" else {}

    def refusal(self, name: str, shape: Shape) -> str | None:
        if refusal := super().refusal(name, shape):
            return refusal
        if shape.microbatches < shape.ranks:
            return f"MindSpore needs at least {shape.ranks} micro-batches for {shape.ranks} ranks"
        if shape.groups != replace(shape, group=None).groups:
            return f"MindSpore has no setting for the group: it takes pp = {shape.ranks} at a time"
        return None

    def _obstacles(self, job: Job, work: Workload) -> Iterator[Obstacle]:
        if work.dtype == "fp8":
            yield Obstacle("training.dtype", "MindFormers does not train in FP8; use bf16")
        if job.shape.splits > 1 and any(work.recomputed_counts):
            problem = "MindFormers cannot recompute whole layers of a split sequence; use none"
            yield Obstacle(RECOMPUTE, problem, (SCHEDULE,))
        if job.schedule == "seqvpp" and job.shape.splits == 1:
            yield Obstacle(SCHEDULE, "MindFormers needs splits above 1 for seqvpp; use interleaved")
        if job.shape.ranks == 1 and job.schedule != "1f1b":
            problem = "without a pipeline, MindFormers only accumulates; use 1f1b"
            yield Obstacle(SCHEDULE, problem, (PP,))
