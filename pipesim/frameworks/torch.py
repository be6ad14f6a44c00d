"""torch.distributed.pipelining, as torchtitan launches it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pipesim.frameworks.framework import (
    CP,
    DISPATCHER,
    EP,
    EP_OVERLAP,
    ETP,
    MODULES,
    PP,
    RECOMPUTE,
    SCHEDULE,
    TP,
    VOCAB_PARALLEL,
    ZERO,
    Framework,
    Obstacle,
)
from pipesim.schedule.actions import looped_placement, v_placement
from pipesim.schedule.shape import FrameworkFamily, Shape
from pipesim.spec.document import Training
from pipesim.spec.job import Job, Workload

CLASSES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "looped-bfs": "LoopedBFS",
    "interleaved-zb": "InterleavedZeroBubble",
    "zb-v": "ZBVZeroBubble",
    "dualpipe-v": "DualPipeV",
}


@dataclass(frozen=True)
class Torch(Framework):
    title: str = "torchtitan"
    family: FrameworkFamily = "torch"
    built_in: tuple[str, ...] = tuple(CLASSES)
    loads_schedules: bool = True
    empty_stages: bool = False
    picks_attention: bool = True
    varies_shapes: bool = False
    lacks: tuple[str, ...] = (VOCAB_PARALLEL, EP_OVERLAP, MODULES)

    def zero_levels(self, ranks: int) -> tuple[int, ...]:
        """DDP or FSDP. In a pipeline FSDP keeps the weights gathered, at either level."""
        return (0, 3) if ranks > 1 else (0, 2, 3)

    def recomputes(self, training: Training) -> tuple[str, ...]:
        return ("none", "selective", "full")

    def refusal(self, name: str, shape: Shape) -> str | None:
        ranks, microbatches = shape.ranks, shape.microbatches
        if name == "1f1b" and microbatches < ranks:
            return f"torch's 1F1B needs at least {ranks} micro-batches for {ranks} ranks"
        if name not in ("interleaved", "interleaved-zb"):
            return super().refusal(name, shape)
        if shape.torch_group is None:
            rounds = microbatches // ranks
            return (
                f"torch cannot share {microbatches} micro-batches among {rounds} equal rounds "
                f"(micro-batches // pp); it would take {rounds * ranks} or {(rounds + 1) * ranks}"
            )
        if shape.groups != replace(shape, group=None).groups:
            return f"torch derives groups of {shape.torch_group}, and runs others only from a CSV"
        return None

    def _obstacles(self, job: Job, work: Workload) -> Iterator[Obstacle]:
        ranks = job.shape.ranks
        if work.dtype == "fp16":
            yield Obstacle("training.dtype", "torchtitan does not train in fp16; use bf16")
        if work.model.tied_embeddings and ranks > 1:  # nothing sums the two gradients
            problem = "torchtitan cannot tie weights across stages; untie them, or use pp 1"
            yield Obstacle("model.tied_embeddings", problem, (PP,))
        if ranks == 1 and job.schedule != "1f1b":
            problem = "without a pipeline, torchtitan only accumulates; use 1f1b"
            yield Obstacle(SCHEDULE, problem, (PP,))
        if job.placement not in (looped_placement(ranks, job.shape.chunks), v_placement(ranks, 2)):
            problem = "torchtitan places stages in loops or in one V, and not as this schedule does"
            yield Obstacle(SCHEDULE, f"{problem}; use --to torch-csv with your own stages")
        if sharers(work) % work.cp:
            problem = f"torchtitan always shards over the {work.cp} context devices; use a multiple"
            yield Obstacle("parallel.zero_group", problem, (CP,))
        elif work.model.experts and sharers(work) * work.tp % (work.ep * work.expert_tp):
            problem = f"torchtitan takes ep = {work.ep} out of the replicas that shard; use zero 3"
            yield Obstacle(ZERO, problem, (EP, ETP))
        if work.model.experts and work.expert_tp not in (work.tp, 1 if work.ep > 1 else work.tp):
            problem = "torchtitan splits experts tp ways, or with ep not at all; use tp or 1"
            yield Obstacle(ETP, problem, (TP, EP))
        if work.dispatcher not in ("alltoall", "deepep") or (
            work.dispatcher == "deepep" and (work.expert_tp > 1 or work.ep == 1)
        ):
            problem = "torchtitan has alltoall, and deepep for whole experts under ep; use alltoall"
            yield Obstacle(DISPATCHER, problem, (EP, ETP, TP))
        if work.model.divisible_heads % work.tp:
            yield Obstacle(TP, f"torchtitan needs a divisor of {work.model.divisible_heads} heads")
        if work.seq_len % (work.tp * (2 * work.cp if work.cp > 1 else 1)):
            problem = "torchtitan needs a multiple of tp, and with cp of tp × 2 × cp; change it"
            yield Obstacle("training.seq_len", problem, (TP, CP))
        if work.model.mtp_layers and ranks > 1:
            problem = "torchtitan has no prediction layers in a pipeline; use 0, or pp 1"
            yield Obstacle("model.mtp_layers", problem, (PP,))
        if isinstance(job.work, Workload) and job.work.recompute_modules == ("core_attn",):
            yield Obstacle(MODULES, "torchtitan's selective recomputation keeps it; remove it")
        if not work.balance and recompute_period(job, work) is None:
            yield Obstacle(
                RECOMPUTE,
                f"torchtitan recomputes every nth layer, which cannot give "
                f"{list(work.recomputed_counts)}; use full, selective or "
                f"{every_nth_layer(2, work.layers_per_stage, job.placement)}",
            )


def sharers(work: Workload) -> int:
    """The devices that FSDP shards a weight over."""
    return (work.zero_group or work.dp * work.cp) if work.zero else work.cp


def recompute_period(job: Job, work: Workload) -> int | None:
    """The n for which every nth layer is recomputed, 0 if none is, or None if no n gives that."""
    layers, counts = work.layers_per_stage, list(work.recomputed_counts)
    periods = range(1, sum(layers) + 1)
    matching = (n for n in periods if every_nth_layer(n, layers, job.placement) == counts)
    return next(matching, None) if any(counts) else 0


def every_nth_layer(period: int, counts: Sequence[int], placement: Sequence[int]) -> list[int]:
    """How many layers of each stage are recomputed. Each process counts through all of its own."""
    seen: Counter[int] = Counter()
    recomputed = []
    for count, rank in zip(counts, placement, strict=True):
        recomputed.append((seen[rank] + count) // period - seen[rank] // period)
        seen[rank] += count
    return recomputed
