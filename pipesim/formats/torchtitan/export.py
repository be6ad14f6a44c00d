"""Writes a simulated job as torchtitan's TOML, with a schedule file where torch has no class."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from pipesim.formats.exported import Exported, finished, keys_of, launchable
from pipesim.formats.keys import Keys
from pipesim.formats.rows import written
from pipesim.formats.torch_csv import export_torch_csv, torch_csv_warnings
from pipesim.formats.torchtitan.config import DEGREES, Config
from pipesim.formats.torchtitan.layers import (
    FLAVOURS,
    SINGLE_STAGE,
    module_names,
    weighted_split,
)
from pipesim.frameworks.torch import CLASSES, Torch, recompute_period, sharers
from pipesim.schedule.actions import looped_placement
from pipesim.sim.result import Result
from pipesim.spec.job import Job, Workload
from pipesim.spec.model import Model

_END_WEIGHTS = sorted(product(range(5), repeat=2), key=lambda ends: ends != (1, 1))


def export_torchtitan(result: Result, csv_name: str) -> Exported:
    job, work = result.job, launchable(result, "torch")
    warnings, csv = (
        ["async tensor parallelism needs [compile] enable = true"] * work.tp_overlap,
        None,
    )
    pipeline: dict[str, Any] = {"pipeline_parallel_degree": job.shape.ranks}
    if job.shape.ranks > 1:
        built_in = _class_of(job)
        pipeline["pipeline_parallel_schedule"] = built_in or _class_with_placement(job)
        if not built_in:
            pipeline["pipeline_parallel_schedule_csv"], csv = csv_name, export_torch_csv(result)
            warnings += torch_csv_warnings(result)
        pipeline["pipeline_parallel_microbatch_size"] = work.micro_batch
        pipeline |= _split(work.layers_per_stage, job.shape.chunks)
    model: dict[str, Any] = _flavour(work.model)
    if not model:
        warnings.append("no torchtitan flavour is this model; name your own under [model]")
    batch = work.micro_batch * job.shape.microbatches
    sections: dict[str, dict[str, Any]] = {
        "model": model | ({"converters": ["float8"]} if work.dtype == "fp8" else {}),
        "training": {
            "local_batch_size": batch if job.shape.ranks > 1 else work.micro_batch,
            "global_batch_size": batch * work.dp,
            "seq_len": work.seq_len,
            "mixed_precision_param": "float32" if work.dtype == "fp32" else "bfloat16",
        },
        "parallelism": _degrees(job, work) | pipeline,
        "activation_checkpoint": _recompute(job, work),
    }
    given = {"model": work.model} | ({"schedules": [{"rows": csv}]} if csv else {})
    text = "\n".join(_section(*item) for item in sections.items())
    exported = finished(
        result, "torch", text, lambda to: Config(to, Keys(sections)).read(), **given
    )
    return replace(exported, warnings=warnings + exported.warnings, schedule_csv=csv)


def _flavour(model: Model) -> dict[str, Any]:
    labels = {"name", "source"}
    for preset, (name, flavour) in FLAVOURS.items():
        if Model.parse(preset).model_dump(exclude=labels) == model.model_dump(exclude=labels):
            return {"name": name, "flavor": flavour}
    return {}


def _class_of(job: Job) -> str | None:
    """torch's class for the schedule, if that gives the very order that was simulated."""
    name, shape = job.schedule, replace(job.shape, framework="torch")
    if not isinstance(name, str) or name not in CLASSES or Torch().refusal(name, shape):
        return None
    if name.startswith("interleaved") and shape.groups != job.shape.groups:
        return None
    return CLASSES[name] if (shape.chunks == 1) == (name in SINGLE_STAGE) else None


def _class_with_placement(job: Job) -> str:
    """With a schedule file, the class still decides which rank has which stage."""
    ranks, chunks = job.shape.ranks, job.shape.chunks
    if job.placement == looped_placement(ranks, chunks):
        return CLASSES["1f1b" if chunks == 1 else "interleaved"]
    return CLASSES["zb-v"]


def _split(counts: tuple[int, ...], chunks: int) -> dict[str, Any]:
    for first, last in _END_WEIGHTS if chunks <= 2 else ():
        with suppress(ValueError):
            if weighted_split(sum(counts), len(counts), first, last) == counts:
                return {
                    "pipeline_parallel_first_stage_less_layers": first,
                    "pipeline_parallel_last_stage_less_layers": last,
                }
    return {"module_fqns_per_model_part": module_names(counts)}


def _degrees(job: Job, work: Workload) -> dict[str, Any]:
    shards = sharers(work) // work.cp
    return {
        "data_parallel_replicate_degree": work.dp // shards,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": "never" if work.zero in (1, 2) else "default",
        **written(DEGREES[: 3 + (work.ep > 1)], keys_of(job)),
        **({"expert_tensor_parallel_degree": work.tp} if work.ep > 1 else {}),
    }


def _recompute(job: Job, work: Workload) -> dict[str, Any]:
    if work.recompute == "selective":
        return {"mode": "selective", "selective_ac_option": "op"}
    if (period := recompute_period(job, work)) in (0, 1):
        return {"mode": "full" if period else "none"}
    return {"mode": "selective", "selective_ac_option": str(period)}


def _section(name: str, keys: dict[str, Any]) -> str:
    """JSON's strings, numbers, booleans and lists are TOML's too."""

    def written(value: Any) -> str:
        if isinstance(value, list) and isinstance(value[0], list):
            return "[\n" + "".join(f"  {written(row)},\n" for row in value) + "]"
        return json.dumps(value, ensure_ascii=False)

    return f"[{name}]\n" + "".join(f"{key} = {written(value)}\n" for key, value in keys.items())
