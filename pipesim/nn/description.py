"""From a wrapper stack and a cluster to a scenario. No parameter is allocated on the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.checkpoint.placement import Network, unwrap
from pipesim.nn.decoder.transformer import Transformer
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.auto_pipeline import fastest_depth, unplanned_stack
from pipesim.nn.parallel.context import ParallelContext
from pipesim.nn.parallel.planning import Gradients, Survey, make_plan
from pipesim.nn.parallel.reducers import DistributedGradReducer
from pipesim.nn.parallel.stack import Stack, read_stack
from pipesim.nn.training.gradient_cell import GradientCell
from pipesim.runtime.precision import Dtype, wide_dtype
from pipesim.schedule.torch_csv import format_schedule
from pipesim.spec.scenario import build_scenario
from pipesim.spec.settings import Settings, tidy_settings, with_changes

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_ONE_BUCKET_MIB = 2.0**30


def describe(
    net: Network,
    cluster: str | Mapping[str, Any] | None = None,
    batch_shape: tuple[int, int] | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Settings:
    """The scenario of a stack, as a mapping for `pipesim.simulate`.

    `cluster` is an accelerator's name or a scenario's `cluster`, and `batch_shape` that of the
    global batch: (sequences, tokens). `changes` sets dotted keys that a stack cannot say. A network
    other than `Transformer` has no cost model, and takes `changes={"costs": {...}}` instead.
    """
    cell, outer = unwrap(net)
    step = cell if isinstance(cell, GradientCell) else None
    network = step.network if step else cell
    context = _context(step, network, outer)
    if cluster is None and any(key.split(".")[0] == "costs" for key in changes or ()):
        stack = read_stack(network, context)
        settings: Settings = {
            "parallel": {"pp": stack.grid.pp},
            "training": {"framework": "mindspore", "microbatches": stack.microbatches},
            "schedules": [_schedule(stack)],
        }
        return _checked(settings, changes)
    site = _cluster(cluster, context)
    if not isinstance(batch_shape, tuple | list) or len(batch_shape) != 2:
        raise InputError("give (sequences, tokens) of a step: (256, 8192)", key="batch_shape")
    rows, tokens = (checks.whole(size, "batch_shape") for size in batch_shape)
    if context.auto_pipeline:
        stack = unplanned_stack(network, context)
        draft = with_changes(_settings(stack, step, site, rows, tokens), changes or {})
        return fastest_depth(draft, stack, context)
    stack = read_stack(network, replace(context, device_num=site.get("devices", 1)))
    dp = stack.grid.dp // stack.mesh.cp
    blocks = dp * stack.microbatches * stack.slices
    if rows % blocks:
        rule = f"dp × micro_size × slices = {dp} × {stack.microbatches} × {stack.slices}"
        problem = f"{rows} sequences are not a multiple of {rule}; use {rows + -rows % blocks}"
        raise InputError(problem, key="batch_shape")
    site["devices"] = stack.grid.pp * stack.grid.dp * stack.grid.tp
    return _checked(_settings(stack, step, site, rows, tokens), changes)


def _context(step: GradientCell | None, network: Any, outer: ParallelContext) -> ParallelContext:
    if step and step.is_set_up:
        return step.stack.context
    inner = network.context if isinstance(network, AutoParallel) else outer
    return (step and step.context) or inner


def _cluster(cluster: object, context: ParallelContext) -> Settings:
    if cluster is None:
        raise InputError("missing; name an accelerator such as 'h100'", key="cluster")
    site = tidy_settings({"accelerator": cluster} if isinstance(cluster, str) else cluster)
    if "devices" in site:
        checks.whole(site["devices"], "cluster.devices")
    if (
        context.device_num > 1
        and site.setdefault("devices", context.device_num) != context.device_num
    ):
        problem = f"is {site['devices']}, but device_num is {context.device_num}; leave it out"
        raise InputError(problem, key="cluster.devices")
    return site


def _checked(settings: Settings, changes: Mapping[str, Any] | None) -> Settings:
    return build_scenario(with_changes(settings, changes or {})).settings


def _settings(
    stack: Stack, step: GradientCell | None, cluster: Settings, rows: int, tokens: int
) -> Settings:
    network, context, (pp, dp, tp) = stack.backbone, stack.context, stack.grid
    if not isinstance(network, Transformer):
        problem = f"only a Transformer has a cost model, and this is a {type(network).__name__}"
        fix = "leave out the cluster, and give times as changes={'costs': {'forward': 1, ...}}"
        raise InputError(f"{problem}; {fix}", key="net")
    stored = network.embedding.weight.dtype
    computed = _compute_dtype(network)
    counts = Counter(stack.stage_of(layer) for layer in network.layers)
    if (stack.stage_of(network.embedding), stack.stage_of(network.head)) != (
        0,
        len(stack.stages) - 1,
    ):
        problem = "the simulator has the embedding on the first stage and the head on the last"
        raise InputError(f"{problem}; use net.place([...])", key="pipeline_stage")
    shards = context.optimizer_weight_shard_size
    parallel = {
        "pp": pp,
        "tp": tp,
        "zero": context.zero,
        "zero_group": shards if context.zero and context.shard_group(dp) == shards else None,
        "zero_threshold_kib": context.parallel_optimizer_threshold if context.zero else None,
        "sequence_parallel": network.sequence_parallel,
        "interleave_num": stack.slices,
        "layers_per_stage": [counts[stage] for stage in range(len(stack.stages))],
    }
    training = {
        "framework": _framework(network, context),
        "seq_len": tokens,
        "global_batch": rows,
        "micro_batch": rows // (dp // network.mesh.cp * stack.microbatches),
        "dtype": _dtype_name(computed),
        "recompute": _recompute(stack, network),
        "lora": network.lora and network.lora.model_dump(mode="json", exclude_defaults=True),
        "frozen_layers": network.frozen_layers or None,
    }
    return {
        "model": network.model.model_dump(exclude_defaults=True, exclude={"source"}),
        "cluster": cluster,
        "parallel": parallel | _mesh_keys(network) | _fusion(stack, step),
        "training": training | _gradient_dtypes(step, context, stored),
        "schedules": [_schedule(stack)],
    }


def _mesh_keys(network: Transformer) -> Settings:
    """Those that are not at their default."""
    mesh = network.mesh
    keys = {"cp": mesh.cp, "ep": mesh.ep, "cp_kind": network.cp_kind}
    changed = {key: value for key, value in keys.items() if value not in (1, "ring")}
    return changed | {"etp": mesh.etp, "vocab_parallel": mesh.vocabulary or None}


def _framework(network: Transformer, context: ParallelContext) -> str | Settings:
    flags = {
        "regathers_inputs": network.regather_inputs,
        "fp32_reductions": context.force_fp32_communication,
    }
    changed = {key: True for key, is_set in flags.items() if is_set}
    return {"preset": "mindspore"} | changed if changed else "mindspore"


def _schedule(stack: Stack) -> Settings:
    if stack.mesh.vocabulary:  # which has one order, and no form as rows
        return {"name": "1f1b", "chunks": 1}
    if stack.schedule_name is None:
        transfers = "blocking" if stack.schedule.exchanges else "async"
        return {"rows": format_schedule(stack.schedule).splitlines(), "transfers": transfers}
    return {"name": stack.schedule_name, "chunks": len(stack.stages) // stack.grid.pp}


def _compute_dtype(network: Transformer) -> Dtype:
    dtypes = {layer.compute_dtype or network.embedding.weight.dtype for layer in network.layers}
    if len(dtypes) > 1:
        raise InputError("the layers differ in precision; call it on the network", key="to_float")
    dtype: Dtype = dtypes.pop()
    return dtype


def _dtype_name(dtype: Dtype) -> str:
    if dtype.name not in _DTYPES:
        problem = f"{dtype.name} has no cost model; use {', '.join(_DTYPES)}"
        raise InputError(problem, key="dtype")
    return _DTYPES[dtype.name]


def _gradient_dtypes(
    step: GradientCell | None, context: ParallelContext, stored: Dtype
) -> dict[str, str]:
    summed = (step.gradient_dtype if step else None) or wide_dtype(stored)
    reduced = step.reduce_dtype if step and not context.force_fp32_communication else None
    reduced = reduced or (wide_dtype(summed) if context.reduces_in_fp32 else summed)
    return {"gradient_dtype": _dtype_name(summed), "reduce_dtype": _dtype_name(reduced)}


def _recompute(stack: Stack, network: Transformer) -> str | list[int]:
    layers: list[Any] = list(network.layers)
    marked = {id(cell): path for path, cell in stack.core.cells_and_names() if cell.recomputed}
    if marked.keys() == {id(layer.attention.core) for layer in layers}:
        return "selective"
    if others := [path for key, path in marked.items() if key not in set(map(id, layers))]:
        problem = f"the simulator cannot price that of {others[0] or 'the whole network'}"
        fix = "recompute whole layers, or attention.core in every layer"
        raise InputError(f"{problem}; {fix}", key="recompute")
    if len(marked) in (0, len(layers)):
        return "full" if marked else "none"
    counts = Counter(stack.stage_of(layer) for layer in layers if layer.recomputed)
    return [counts[stage] for stage in range(len(stack.stages))]


def _fusion(stack: Stack, step: GradientCell | None) -> Settings:
    """The context's buckets, unless the reducer or the parameters' `comm_fusion` overrule it."""
    context, reducer = stack.context, step.grad_reducer if step else None
    if not isinstance(reducer, DistributedGradReducer):
        reducer = DistributedGradReducer(stack.core.trainable_params())
    if not context.zero and len({parameter.comm_fusion for parameter in reducer.parameters}) > 1:
        ends = _ends_by_fusion_id(stack, reducer)
        return {"bucket_ends": ends} if ends else {"bucket_mib": _ONE_BUCKET_MIB}
    if not context.zero and reducer.fusion_type != 1:
        return {"bucket_mib": _ONE_BUCKET_MIB}
    return {"bucket_mib": context.bucket_mib, "bucket_ends": context.bucket_ends}


def _ends_by_fusion_id(stack: Stack, reducer: DistributedGradReducer) -> list[int]:
    gradients = Gradients(reducer.parameters, reducer)
    buckets = make_plan(stack, Survey(stack, gradients), gradients).buckets
    stages = [list(accumulate(map(len, reversed(stage)))) for stage in buckets if stage]
    starts = sorted({start for stage in stages for start in stage[:-1]})
    if any(stage[:-1] != [start for start in starts if start < stage[-1]] for stage in stages):
        problem = "the simulator cuts the buckets of all stages at the same positions"
        fix = "number them alike, or set comm_fusion in the context"
        raise InputError(f"{problem}; {fix}", key="comm_fusion")
    return [start - 1 for start in starts]
