"""What a twin executes of its scenario, and what it does not, in words."""

from __future__ import annotations

from pipesim.nn.decoder.transformer import not_computed
from pipesim.schedule.actions import KIND, Pass, Schedule
from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.spec.model import Model
from pipesim.units import format_count

_USUAL = ("attention", "dense MLP")


def _titles(model: Model) -> list[str]:
    return [part.title for part in model.spec.parts]


def splits_backward(schedule: Schedule) -> bool:
    return any((row[:, KIND] == Pass.WEIGHT_GRAD).any() for row in schedule.rows)


def executed(work: Workload, schedule: Schedule, dropout: float) -> tuple[str, ...]:
    """`work` is the twin's."""
    replicas = work.dp * work.cp
    model, shards = work.model, work.zero and min(replicas, work.zero_group or replicas) > 1
    features = {
        f"pp {schedule.ranks}, {format_count(schedule.stages, 'stage')}, "
        + format_count(schedule.microbatches, "micro-batch", "micro-batches"): 1,
        "split backward": splits_backward(schedule),
        f"{schedule.splits} pieces of a sequence": schedule.splits > 1,
        "stages held twice": len(schedule.routes) > 1,
        "vocabulary parallelism": work.vocab_parallel,
        f"dp {work.dp}": work.dp > 1,
        f"ZeRO-{work.zero}": shards,
        "shard groups": shards and (work.zero_group or replicas) < replicas,
        "sharding threshold": shards and work.zero_threshold_kib,
        f"tp {work.tp}": work.tp > 1,
        "sequence parallelism": work.tp > 1 and work.sequence_parallel,
        f"cp {work.cp}": work.cp > 1,
        f"ep {work.ep}": work.ep > 1,
        f"etp {work.etp}": work.etp and model.experts,
        f"{work.interleave_num} interleaved slices": work.interleave_num > 1,
        "full recomputation": any(work.recomputed_counts),
        "selective recomputation": work.recompute == "selective",
        "tied embeddings": model.tied_embeddings,
        "recomputation by module": work.recompute_modules,
        **dict.fromkeys((title for title in _titles(model) if title not in _USUAL), True),
        "LoRA": work.lora,
        "frozen layers": work.frozen_layers,
        "residual dropout": dropout,
        "ragged masks": True,
    }
    return tuple(name for name, is_used in features.items() if is_used)


def not_executed(result: Result, small: Model) -> tuple[str, ...]:
    work = result.workload
    if work is None:
        return ("the job's own model and parallelism, which its costs do not name",)
    model, what_if = work.model, result.job.what_if
    packs = any(len(documents) > 1 for documents in what_if.seq_lens)
    features = {
        f"{work.dtype} arithmetic": True,
        "flash attention": work.flash_attention,
        "key-value heads shared among devices": work.tp > model.divisible_heads,
        "dropped tokens": model.experts and work.expert_capacity,
        "the routers' balancing loss": model.experts,
        "offloading": work.offload or work.offload_modules or work.offload_optimizer,
        "a loss in chunks": work.loss_chunks > 1,
        "Muon": work.optimizer == "muon",
        "attention dropout": work.has_dropout(result.job.framework),
        "blocking sends": result.job.blocking and result.schedule.ranks > 1,
        "micro-batches of different lengths": len(set(map(sum, what_if.seq_lens))) > 1,
        "packed documents": work.documents or what_if.documents or packs,
        **{title: title not in _titles(small) for title in _titles(model)},
        **dict.fromkeys(not_computed(model.spec), True),
    }
    return tuple(name for name, is_used in features.items() if is_used)
