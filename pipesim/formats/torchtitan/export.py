"""Writes a simulated job as torchtitan's TOML, with a schedule file where torch has no class."""

from __future__ import annotations

import json
import tomllib
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from pipesim.formats.exported import Exported, finished, keys_of, launchable
from pipesim.formats.keys import Keys
from pipesim.formats.rows import written
from pipesim.formats.torch_csv import export_torch_csv, torch_csv_warnings
from pipesim.formats.torchtitan.config import COMPILED, DEGREES, Config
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

CHECKED_AGAINST = "torchtitan 0.2.2"
_END_WEIGHTS = sorted(product(range(5), repeat=2), key=lambda ends: ends != (1, 1))


def export_torchtitan(result: Result, csv_name: str) -> Exported:
    job, work = result.job, launchable(result, "torch")
    parallelism, csv, warnings = parallelism_of(result, work, csv_name, "output")
    if job.shape.ranks > 1:
        parallelism["pipeline_parallel_microbatch_size"] = work.micro_batch
    if work.ep > 1:
        parallelism["expert_tensor_parallel_degree"] = work.expert_tp
    if work.dispatcher == "deepep":
        parallelism["expert_parallel_comm_backend"] = "deepep"
    if work.tp_overlap and not work.compile:
        warnings.append("async tensor parallelism needs training.compile: true")
    model: dict[str, Any] = flavour_of(work.model)
    if not model:
        warnings.append("no torchtitan flavour is this model; name your own under [model]")
    if work.dtype == "fp8":
        kind = "mx" if work.fp8_recipe == "mxfp8" else "float8"
        layers = ("linear", "grouped_mm")[: 1 + bool(work.model.experts)]
        model["converters"] = [f"quantize.{layer}.{kind}" for layer in layers]
    batch = work.micro_batch * job.shape.microbatches
    sections: dict[str, dict[str, Any]] = {
        "model": model,
        "training": {
            "local_batch_size": batch if job.shape.ranks > 1 else work.micro_batch,
            "global_batch_size": batch * work.dp,
            "seq_len": work.seq_len,
            **precision_of(work),
        },
        "parallelism": parallelism,
        "activation_checkpoint": _recompute(job, work),
    }
    keys = keys_of(job)
    if components := [part for key, part in COMPILED.items() if keys[key]]:
        sections["compile"] = {"enable": True, "components": components}
    if work.fp8_recipe == "tensorwise":
        sections["quantize.linear.float8"] = {"recipe_name": "tensorwise"}
    text = (
        f"# For {CHECKED_AGAINST}. Versions from 0.3 on read no TOML: use --to torchtitan-config.\n"
    )
    text += "\n".join(_section(*item) for item in sections.items())
    exported = Exported(text, warnings, csv, checked_against=CHECKED_AGAINST)
    settings = Keys(tomllib.loads(text))
    return finished(result, "torch", exported, lambda to: Config(to, settings).read())


def parallelism_of(
    result: Result, work: Workload, csv_name: str, head: str
) -> tuple[dict[str, Any], str | None, list[str]]:
    """The keys that all versions share, the schedule file if there is one, and its warnings."""
    job, csv = result.job, None
    keys = _degrees(job, work) | {"pipeline_parallel_degree": job.shape.ranks}
    if job.shape.ranks > 1:
        built_in = _class_of(job)
        keys["pipeline_parallel_schedule"] = built_in or _class_with_placement(job)
        if not built_in:
            keys["pipeline_parallel_schedule_csv"], csv = csv_name, export_torch_csv(result)
        keys |= _split(work.layers_per_stage, job.shape.chunks, head)
    return keys, csv, torch_csv_warnings(result) if csv else []


def precision_of(work: Workload) -> dict[str, str]:
    keys = {"mixed_precision_param": "float32" if work.dtype == "fp32" else "bfloat16"}
    return keys | ({"dtype": "bfloat16"} if work.master_dtype == "none" else {})


def flavour_of(model: Model) -> dict[str, Any]:
    labels = {"name", "source", "published_mtp_layers", "expert_groups", "top_groups"}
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


def _split(counts: tuple[int, ...], chunks: int, head: str) -> dict[str, Any]:
    for first, last in _END_WEIGHTS if chunks <= 2 else ():
        with suppress(ValueError):
            if weighted_split(sum(counts), len(counts), first, last) == counts:
                return {
                    "pipeline_parallel_first_stage_less_layers": first,
                    "pipeline_parallel_last_stage_less_layers": last,
                }
    return {"module_fqns_per_model_part": module_names(counts, head)}


def _degrees(job: Job, work: Workload) -> dict[str, Any]:
    shards = sharers(work) // work.cp
    return {
        "data_parallel_replicate_degree": work.dp // shards,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": "never" if work.zero in (1, 2) else "default",
        **written(DEGREES[: 3 + (work.ep > 1)], keys_of(job)),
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
