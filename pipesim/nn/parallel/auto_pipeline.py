"""The context's `auto_pipeline`: the planner chooses the pipeline's depth and where to cut it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pipesim.errors import InputError
from pipesim.nn.parallel.context import ParallelContext
from pipesim.nn.parallel.stack import Stack, read_stack
from pipesim.spec.settings import Settings
from pipesim.spec.workload import divisors


def unplanned_stack(network: Any, context: ParallelContext) -> Stack:
    """The stack as its cells have it, for what does not depend on the depth."""
    if context.parallel_mode != "auto_parallel":
        fix = "set parallel_mode='auto_parallel', or use AutoParallel(net, 'recursive_programming')"
        raise InputError(f"does not go with {context.parallel_mode}; {fix}", key="auto_pipeline")
    alone = {"pipeline_stages": 1, "pipeline_segments": 1, "device_num": 1, "global_rank": 0}
    keys: dict[str, Any] = alone | {"auto_pipeline": False, "dataset_strategy": "full_batch"}
    stack = read_stack(network, replace(context, **keys))
    if stack.schedule_name is None or not any(wrapper.is_pipeline for wrapper in stack.wrappers):
        raise InputError(
            "needs a PipelineCell whose schedule is a name or None", key="auto_pipeline"
        )
    return stack


def fastest_depth(settings: Settings, stack: Stack, context: ParallelContext) -> Settings:
    """The scenario of the fastest depth up to `pipeline_stages` that fits in memory."""
    from pipesim.search.planner import plan

    if "devices" not in settings["cluster"]:
        raise InputError("needs the number of devices; set device_num", key="auto_pipeline")
    plans = [
        best
        for changes in _depths(settings, stack, context)
        for best in plan(settings, changes, top=1, any_framework=True).plans
    ]
    if not plans:
        problem = f"no depth up to {context.pipeline_stages} divides the batch and fits in memory"
        fix = "raise pipeline_stages or device_num, or recompute or shard more"
        raise InputError(f"{problem}; {fix}", key="auto_pipeline")
    return min(plans, key=lambda best: best.result.step_time_s).scenario


def _depths(settings: Settings, stack: Stack, context: ParallelContext) -> Iterator[Settings]:
    """`micro_size` stays as it is, so fewer replicas take larger micro-batches."""
    pipelines, spare = divmod(settings["cluster"]["devices"], stack.grid.tp)
    (schedule,), training = settings["schedules"], settings["training"]
    if (segments := context.pipeline_segments) > 1:
        schedule = {"name": context.schedule_name(segments), "chunks": segments}
    layers = settings["model"]["layers"]
    deepest = min(context.pipeline_stages, stack.microbatches, layers // schedule["chunks"])
    for pp in (pp for pp in divisors(pipelines) if pp <= deepest and not spare):
        dp = pipelines // pp
        if dp % stack.mesh.least_replicas(stack.grid.tp):
            continue
        microbatches = dp // stack.mesh.cp * stack.microbatches
        if training["global_batch"] % (microbatches * stack.slices) == 0:
            is_by_stage = isinstance(training["recompute"], list)
            yield {
                "parallel.pp": pp,
                "parallel.cp": stack.mesh.cp,
                "parallel.ep": stack.mesh.ep,
                "parallel.zero_group": context.shard_group(dp) if context.zero else None,
                "parallel.layers_per_stage": "balanced",
                "training.micro_batch": training["global_batch"] // microbatches,
                "training.recompute": "auto" if is_by_stage else training["recompute"],
                "schedules": [schedule],
            }
