"""From a scenario's workload to the wrapper stack that a user would write for it.

`describe` goes the other way.
"""

from __future__ import annotations

import math
from typing import Any

from pipesim.nn.cell import Cell
from pipesim.nn.context import ParallelContext
from pipesim.nn.losses import CrossEntropyLoss
from pipesim.nn.transformer import Transformer
from pipesim.nn.wrappers import MicroBatchInterleaved, PipelineCell, WithLossCell
from pipesim.schedule.actions import Schedule
from pipesim.sim.timeline import Timeline
from pipesim.spec.job import Workload


def network_of(work: Workload, **options: Any) -> Transformer:
    """The model, cut into the workload's stages. `options` go to `Transformer`."""
    network = Transformer(
        work.model, tp=work.tp, sequence_parallel=work.sequence_parallel, **options
    )
    network.place(work.layers_per_stage)
    for stage in range(len(work.layers_per_stage)):
        for layer in work.layers_of(stage)[: work.recomputed_layers(stage)]:
            network.layers[layer].recompute()
    if work.recompute == "selective":
        for block in network.layers:
            block.attention.core.recompute()
    return network


def pipeline_of(
    network: Cell, slices: int, microbatches: int, schedule: str | Schedule | Timeline
) -> PipelineCell:
    """The network with a loss per labelled token of the whole batch, in micro-batches."""
    inner: Cell = WithLossCell(network, CrossEntropyLoss(reduction="token_mean"))
    if slices > 1:
        inner = MicroBatchInterleaved(inner, slices)
    return PipelineCell(inner, microbatches, schedule=schedule)


def context_of(work: Workload, ranks: int) -> ParallelContext:
    context = ParallelContext().updated(
        parallel_mode="semi_auto_parallel",
        device_num=ranks * work.dp * work.tp,
        pipeline_stages=ranks,
        full_batch=True,
        enable_parallel_optimizer=work.zero > 0,
        gradient_fp32_sync=work.reduce_dtype in (None, "fp32"),
        parallel_optimizer_config={
            "optimizer_level": f"level{work.zero or 1}",
            "optimizer_weight_shard_size": work.zero_group or -1,
            "parallel_optimizer_threshold": math.ceil(work.zero_threshold_kib),
        },
    )
    if work.bucket_mib:
        size = {"mode": "size", "config": work.bucket_mib}
        return context.updated(comm_fusion={"allreduce": size})
    return context.updated(all_reduce_fusion_config=work.bucket_ends or ())
