"""Megatron-LM, its older versions, and DeepSpeed's fork of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipesim.frameworks.framework import (
    CP,
    DISPATCHER,
    EP_OVERLAP,
    ETP,
    MODULES,
    PP,
    SCHEDULE,
    SPLIT,
    TP,
    VOCAB_PARALLEL,
    ZERO,
    Framework,
    Obstacle,
)
from pipesim.frameworks.megatron_parts import part_obstacles
from pipesim.frameworks.megatron_techniques import technique_obstacles
from pipesim.schedule.shape import Shape
from pipesim.spec.document import Training
from pipesim.spec.job import Job, Workload

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


@dataclass(frozen=True)
class Megatron(Framework):
    title: str = "Megatron"
    built_in: tuple[str, ...] = ("1f1b", "interleaved")
    recompute_per_stage: bool = False
    lacks: tuple[str, ...] = (VOCAB_PARALLEL,)
    dispatchers: tuple[str, ...] = ("alltoall", "allgather", "deepep", "hybridep")
    context_parallel: bool = True
    fsdp: bool = True  # its only way to shard gradients and weights

    def recomputes(self, training: Training) -> tuple[str, ...]:
        if training.offload:
            return ("none",)
        graphs_modules = training.cuda_graphs and "full_iteration" not in training.cuda_graphs
        if graphs_modules or training.recompute_modules:
            return ("none", "selective")
        return super().recomputes(training)

    def environment(self, job: Job, work: Workload) -> dict[str, str]:
        """One queue keeps a collective ahead of the product that hides it, before Blackwell."""
        chip, variables = work.accelerator, {}
        is_blackwell = chip.microscaling and not chip.peer_gb_per_s
        if work.ep_overlap:
            variables[CONNECTIONS] = "32"
        elif work.tp * work.cp > 1 and work.zero < 2 and not is_blackwell:
            variables[CONNECTIONS] = "1"
        if work.offload_modules:
            variables["NVTE_CPU_OFFLOAD_V1"] = "1"
        return variables

    def refusal(self, name: str, shape: Shape) -> str | None:
        is_grouped = name == "interleaved" and shape.chunks > 1
        return shape.megatron_refusal if is_grouped else super().refusal(name, shape)

    def shape_of(self, job: Job) -> Shape:
        derived = job.shape.framework == "torch" and job.shape.torch_group
        return replace(shape := super().shape_of(job), group=shape.group or derived or None)

    def _obstacles(self, job: Job, work: Workload) -> Iterator[Obstacle]:
        if work.cp > 1 and not self.context_parallel:
            yield Obstacle(CP, f"{self.title} has no context parallelism; use 1")
        if work.dispatcher not in self.dispatchers:
            yield Obstacle(DISPATCHER, f"{self.title} has no {work.dispatcher}; use alltoall")
        if work.zero > 1 and not self.fsdp:
            yield Obstacle(ZERO, f"{self.title} shards only the optimizer state; use 0 or 1")
        if not self.any_split and not work.balance and len(set(work.layers_per_stage[1:-1])) > 1:
            yield Obstacle(SPLIT, f"{self.title} needs equal stages between the ends; use even")
        yield from part_obstacles(work)
        yield from _layout(job, work)
        yield from technique_obstacles(job, work)


def _layout(job: Job, work: Workload) -> Iterator[Obstacle]:
    if work.tp > 1 and not work.sequence_parallel and (work.tp_overlap or work.model.experts):
        needs = "tp_overlap" if work.tp_overlap else "experts under tensor parallelism"
        problem = f"Megatron needs it for {needs}; set it to true"
        yield Obstacle("parallel.sequence_parallel", problem, (TP,))
    if work.cp > 1 and work.seq_len % (2 * work.cp):
        problem = f"Megatron needs a multiple of 2 × cp = {2 * work.cp}; change it"
        yield Obstacle("training.seq_len", problem, (CP,))
    if work.sequence_parallel and work.seq_len // work.cp % work.tp:  # in the first step
        problem = f"sequence parallelism needs a multiple of tp × cp = {work.tp * work.cp}"
        yield Obstacle("training.seq_len", f"{problem}; change it", (TP, CP))
    if work.cp > 1 and not work.flash_attention:  # Transformer Engine finds no kernel
        problem = "Megatron needs it for context parallelism; set it to true"
        yield Obstacle("training.flash_attention", problem, (CP,))
    is_interleaved = job.schedule == "interleaved" and job.shape.chunks > 1
    if is_interleaved and job.shape.ranks < 2 + job.blocking:
        how = " with blocking transfers" * job.blocking
        problem = f"Megatron interleaves{how} only from pp = {2 + job.blocking}; use 1f1b"
        yield Obstacle(SCHEDULE, problem, (PP,))
    if work.zero > 1 and job.shape.ranks > 1:  # our caution: Megatron's validators allow it
        problem = "pipesim has no checked launch of Megatron's FSDP in a pipeline; use 0 or 1"
        yield Obstacle(ZERO, problem, (PP,))


# These, FSDP, DeepEP and --pipeline-model-parallel-layout date from 2025 or later.
_SINCE_2025 = (
    VOCAB_PARALLEL,
    EP_OVERLAP,
    MODULES,
    "training.offload_modules",
    "training.optimizer",
)
_OF_2024 = Megatron(
    "Megatron of 2024",
    any_split=False,
    fsdp=False,
    lacks=_SINCE_2025,
    dispatchers=("alltoall", "allgather"),
)
_OF_2022 = replace(
    _OF_2024,
    title="Megatron of 2022",
    context_parallel=False,
    lacks=(*_SINCE_2025, ETP, "training.cuda_graphs"),
)
MEGATRONS = {
    "megatron": Megatron(),
    "megatron-2024": _OF_2024,
    "megatron-2022": _OF_2022,
    "megatron-deepspeed": replace(
        _OF_2022, title="Megatron-DeepSpeed", built_in=("1f1b",), varies_shapes=False
    ),
}
