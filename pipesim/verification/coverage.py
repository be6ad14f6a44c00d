"""What a twin executes of its scenario, and what it does not, in words."""

from __future__ import annotations

from pipesim.schedule.actions import KIND, Pass, Schedule
from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.units import format_count


def splits_backward(schedule: Schedule) -> bool:
    return any((row[:, KIND] == Pass.WEIGHT_GRAD).any() for row in schedule.rows)


def executed(work: Workload, schedule: Schedule) -> tuple[str, ...]:
    """`work` is the twin's."""
    model, shards = work.model, work.zero and min(work.dp, work.zero_group or work.dp) > 1
    features = {
        f"pp {schedule.ranks}, {format_count(schedule.stages, 'stage')}, "
        + format_count(schedule.microbatches, "micro-batch", "micro-batches"): 1,
        "split backward": splits_backward(schedule),
        f"dp {work.dp}": work.dp > 1,
        f"ZeRO-{work.zero}": shards,
        "shard groups": shards and (work.zero_group or work.dp) < work.dp,
        "sharding threshold": shards and work.zero_threshold_kib,
        f"tp {work.tp}": work.tp > 1,
        "sequence parallelism": work.tp > 1 and work.sequence_parallel,
        f"{work.interleave_num} interleaved slices": work.interleave_num > 1,
        "full recomputation": any(work.recomputed_counts),
        "selective recomputation": work.recompute == "selective",
        "tied embeddings": model.tied_embeddings,
        "experts": model.experts,
        "latent attention": model.latent_attention,
        "ragged masks": True,
    }
    return tuple(name for name, is_used in features.items() if is_used)


def not_executed(result: Result) -> tuple[str, ...]:
    work = result.workload
    if work is None:
        return ()
    features = {
        f"{work.dtype} arithmetic": True,
        "context parallelism": work.cp > 1,
        f"ZeRO-{work.zero} over context-parallel devices": work.zero and work.cp > 1,
        "expert parallelism": work.ep > 1,
        "flash attention": work.flash_attention,
        "offloading": work.offload,
        "dropout": work.has_dropout(result.job.framework),
        "blocking sends": result.job.blocking and result.schedule.ranks > 1,
        "micro-batches of different lengths": result.job.what_if.seq_lens,
    }
    return tuple(name for name, is_used in features.items() if is_used)
