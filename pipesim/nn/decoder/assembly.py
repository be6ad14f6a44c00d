"""From a scenario's workload to the wrapper stack that a user would write for it.

`describe` goes the other way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pipesim.errors import InputError
from pipesim.formats.scenario_yaml import Source, load_scenario
from pipesim.nn import checks
from pipesim.nn.cell import Cell
from pipesim.nn.decoder.feed_forward import MLP, MixtureOfExperts
from pipesim.nn.decoder.transformer import Transformer
from pipesim.nn.layers.losses import CrossEntropyLoss
from pipesim.nn.optim.optimizers import Adam, Optimizer
from pipesim.nn.parallel.context import ParallelContext
from pipesim.nn.parameter import Parameter
from pipesim.nn.training.steps import TrainOneStepCell
from pipesim.nn.training.wrappers import MicroBatchInterleaved, PipelineCell, WithLossCell
from pipesim.resolve import simulate_job
from pipesim.schedule.actions import Schedule
from pipesim.sim.result import Result
from pipesim.sim.timeline import Timeline
from pipesim.spec.job import Workload

MakeOptimizer = Callable[[list[Parameter]], Optimizer]
_OPTIONS = (  # which a workload and a transformer name alike
    *("tp", "sequence_parallel", "cp", "cp_kind", "ep", "etp"),
    *("vocab_parallel", "lora", "frozen_layers"),
)
_RECOMPUTED: dict[str, Callable[[str, Cell], bool]] = {  # by a cell's path, and the cell
    "core_attn": lambda path, _: path.endswith(".core") and "attention" in path,
    "layernorm": lambda path, _: path.endswith(("attention_norm", "mlp_norm")),
    "moe_act": lambda path, _: ".experts." in path and path.endswith(".activation"),
    "mla_up_proj": lambda path, _: path.endswith(".kv"),
    "mlp": lambda path, cell: path.endswith(".mlp") and isinstance(cell, MLP),
    "moe": lambda _, cell: isinstance(cell, MixtureOfExperts),
    "shared_experts": lambda path, cell: ".shared_experts." in path and isinstance(cell, MLP),
}


def from_scenario(
    scenario: Source, label: str | None = None, optimizer: MakeOptimizer = Adam
) -> TrainOneStepCell:
    """The stack of the scenario's first schedule, or of the one with this label.

    It runs in the simulator's order, and allocates its parameters when it is first called.
    """
    loaded = load_scenario(scenario)
    jobs = {job.label: job for job in loaded.jobs}
    job = loaded.jobs[0] if label is None else jobs[checks.choice(label, "label", jobs)]
    return step_of(simulate_job(job, "fast"), optimizer)


def step_of(result: Result, optimizer: MakeOptimizer = Adam) -> TrainOneStepCell:
    work = result.workload
    if work is None:
        raise InputError("name no model to build; give model and cluster instead", key="costs")
    if work.dtype == "fp8":
        raise InputError("can be simulated but not executed; use bf16", key="training.dtype")
    framework, context = result.job.framework, context_of(work, result.schedule.ranks)
    network = network_of(work, regather_inputs=framework.regathers_inputs).to_float(work.dtype)
    piped = pipeline_of(network, work.interleave_num, result.schedule.microbatches, result.timeline)
    return TrainOneStepCell(
        piped,
        optimizer(network.trainable_params()),
        context=context.updated(force_fp32_communication=framework.fp32_reductions),
        gradient_dtype=work.gradient_dtype,
        reduce_dtype=work.reduce_dtype,
    )


def network_of(work: Workload, **options: Any) -> Transformer:
    """The model, cut into the workload's stages. `options` go to `Transformer`."""
    shared = {key: getattr(work, key) for key in _OPTIONS}
    network = Transformer(work.model, **shared | options).place(work.layers_per_stage)
    for stage in range(len(work.layers_per_stage)):
        for layer in work.layers_of(stage)[: work.recomputed_layers(stage)]:
            network.layers[layer].recompute()
    modules = ("core_attn",) if work.recompute == "selective" else work.recompute_modules
    for path, cell in network.cells_and_names() if modules else ():
        if any(_RECOMPUTED[module](path, cell) for module in modules):
            cell.recompute()
    return network


def pipeline_of(
    network: Cell, slices: int, microbatches: int, schedule: Schedule | Timeline
) -> PipelineCell:
    """The network with its loss, per labelled token of the whole batch."""
    inner: Cell = WithLossCell(network, CrossEntropyLoss(reduction="token_mean"))
    if slices > 1:
        inner = MicroBatchInterleaved(inner, slices)
    return PipelineCell(inner, microbatches, schedule=schedule)


def context_of(work: Workload, ranks: int) -> ParallelContext:
    context = ParallelContext().updated(
        parallel_mode="semi_auto_parallel",
        device_num=ranks * work.rank_devices,
        pipeline_stages=ranks,
        full_batch=True,
        enable_parallel_optimizer=work.zero > 0,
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
