"""Megatron-LM, its older versions, and DeepSpeed's fork of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipesim.frameworks.framework import (
    CP,
    PP,
    RECOMPUTE,
    SCHEDULE,
    SPLIT,
    TP,
    ZERO,
    Framework,
    Obstacle,
)
from pipesim.schedule.shape import Shape
from pipesim.spec.document import Training
from pipesim.spec.job import Job, Workload


@dataclass(frozen=True)
class Megatron(Framework):
    title: str = "Megatron"
    built_in: tuple[str, ...] = ("1f1b", "interleaved")
    recompute_per_stage: bool = False
    context_parallel: bool = True
    fsdp: bool = True  # its only way to shard gradients and weights

    def recomputes(self, training: Training) -> tuple[str, ...]:
        return ("none",) if training.offload else super().recomputes(training)

    def refusal(self, name: str, shape: Shape) -> str | None:
        is_grouped = name == "interleaved" and shape.chunks > 1
        return shape.megatron_refusal if is_grouped else super().refusal(name, shape)

    def shape_of(self, job: Job) -> Shape:
        derived = job.shape.framework == "torch" and job.shape.torch_group
        return replace(shape := super().shape_of(job), group=shape.group or derived or None)

    def _obstacles(self, job: Job, work: Workload) -> Iterator[Obstacle]:
        if work.cp > 1 and not self.context_parallel:
            yield Obstacle(CP, f"{self.title} has no context parallelism; use 1")
        if work.zero > 1 and not self.fsdp:
            yield Obstacle(ZERO, f"{self.title} shards only the optimizer state; use 0 or 1")
        if not self.any_split and not work.balance and len(set(work.layers_per_stage[1:-1])) > 1:
            yield Obstacle(SPLIT, f"{self.title} needs equal stages between the ends; use even")
        yield from _model(work)
        yield from _layout(job, work)
        yield from _memory_savers(job, work)


def _model(work: Workload) -> Iterator[Obstacle]:
    model = work.model
    if model.attention_output_bias != model.mlp_bias or model.mlp_bias > model.qkv_bias:
        problem = "Megatron has biases everywhere, on queries, keys and values alone, or nowhere"
        yield Obstacle("model.mlp_bias", f"{problem}; give the three bias keys one value")
    if 0 < model.learned_positions < work.seq_len:
        problem = f"is more than the {model.learned_positions} positions that the model has learned"
        yield Obstacle("training.seq_len", f"{problem}; lower it")


def _layout(job: Job, work: Workload) -> Iterator[Obstacle]:
    if work.tp > 1 and not work.sequence_parallel and (work.tp_overlap or work.model.experts):
        needs = "tp_overlap" if work.tp_overlap else "experts under tensor parallelism"
        problem = f"Megatron needs it for {needs}; set it to true"
        yield Obstacle("parallel.sequence_parallel", problem, (TP,))
    if work.cp > 1 and work.seq_len % (2 * work.cp):
        problem = f"Megatron needs a multiple of 2 × cp = {2 * work.cp}; change it"
        yield Obstacle("training.seq_len", problem, (CP,))
    if (
        job.schedule == "interleaved"
        and job.shape.chunks > 1
        and job.shape.ranks < 2 + job.blocking
    ):
        how = " with blocking transfers" * job.blocking
        problem = f"Megatron interleaves{how} only from pp = {2 + job.blocking}; use 1f1b"
        yield Obstacle(SCHEDULE, problem, (PP,))
    if work.zero > 1 and job.shape.ranks > 1:
        problem = "with a pipeline, Megatron shards only the optimizer state; use 0 or 1"
        yield Obstacle(ZERO, problem, (PP,))


def _memory_savers(job: Job, work: Workload) -> Iterator[Obstacle]:
    if work.dtype == "fp32" and work.gradient_dtype not in (None, "fp32"):
        problem = "Megatron keeps the gradients of fp32 training in fp32; remove it"
        yield Obstacle("training.gradient_dtype", problem)
    if work.moment_dtype != "fp32" and not work.zero:
        yield Obstacle(ZERO, "Megatron has 16-bit moments only in its distributed optimizer; use 1")
    counts = list(work.recomputed_counts)
    nearest = [min(max(counts), layers) for layers in work.layers_per_stage]
    if counts != nearest and not work.balance:
        problem = f"Megatron recomputes the same number of layers in every stage, not {counts}"
        yield Obstacle(RECOMPUTE, f"{problem}; use {nearest}, full or selective")
    if work.offload and job.shape.ranks > 1:
        yield Obstacle("training.offload", "Megatron offloads only with pp 1; use 0", (PP,))
    if work.offload and (work.recompute == "selective" or any(counts)):
        problem = "Megatron offloads only without recomputation; use 0"
        yield Obstacle("training.offload", problem, (RECOMPUTE,))


# FSDP and --pipeline-model-parallel-layout date from 2025.
_OF_2024 = Megatron("Megatron of 2024", any_split=False, fsdp=False)
_OF_2022 = replace(_OF_2024, title="Megatron of 2022", context_parallel=False)
MEGATRONS = {
    "megatron": Megatron(),
    "megatron-2024": _OF_2024,
    "megatron-2022": _OF_2022,
    "megatron-deepspeed": replace(_OF_2022, title="Megatron-DeepSpeed", built_in=("1f1b",)),
}
