"""Writes a simulated job as the sections of a MindFormers YAML that decide time and memory."""

from __future__ import annotations

from typing import Any

from pipesim.formats.exported import Exported, finished, keys_of, launchable
from pipesim.formats.keys import Keys
from pipesim.formats.mindformers.config import (
    ACCELERATOR,
    DEGREES,
    LOW_MEMORY,
    SELECTIVE_DIFFERS,
    Config,
)
from pipesim.formats.mindformers.layers import as_table, offsets
from pipesim.formats.mindformers.model import class_of, model_config
from pipesim.formats.rows import written
from pipesim.formats.yaml_text import dump_yaml
from pipesim.frameworks.mindspore import SCHEDULERS
from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.spec.profiles import Accelerator
from pipesim.units import GIB

CHECKED_AGAINST = "MindFormers fd4deeb, by reading its source"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def export_mindformers(result: Result) -> Exported:
    job, work = result.job, launchable(result, "mindspore")
    name = str(job.schedule)
    scheduler, ranks = SCHEDULERS[name], job.shape.ranks
    folded = scheduler == "zero_bubble_v"
    pipeline = {
        "pipeline_interleave": job.shape.chunks > 1 or scheduler != "1f1b",
        "pipeline_scheduler": scheduler,
    }
    model = model_config(work.model) | {
        "seq_length": work.seq_len,
        "compute_dtype": _DTYPES[work.dtype],
        "use_flash_attention": work.flash_attention,
        **({"hidden_dropout": 0.1, "attention_dropout": 0.1} if work.dropout else {}),
        "pp_interleave_num": job.shape.chunks,
        "offset": offsets(work.layers_per_stage, ranks, folded),
    }
    stored = work.dtype if work.master_dtype == "none" else "fp32"
    model["param_init_type" if "type" in model else "params_dtype"] = _DTYPES[stored]
    sections = {
        "use_legacy": "type" in model,
        "use_parallel": True,
        "context": _context(result, work),
        "runner_config": {
            "batch_size": work.micro_batch // work.interleave_num,
            "gradient_accumulation_steps": job.shape.microbatches if ranks == 1 else 1,
        },
        "parallel_config": {"data_parallel": work.dp}
        | written(DEGREES, keys_of(job))
        | {"micro_batch_num": job.shape.microbatches if ranks > 1 else 1}
        | ({"seq_split_num": job.shape.splits} if job.shape.splits > 1 else {}),
        "micro_batch_interleave_num": work.interleave_num,
        "parallel": {"parallel_mode": 1, "pipeline_config": pipeline} | _sharding(work),
        "recompute_config": _recompute(work, ranks, folded),
        "model": {"model_config": model},
    }
    header, warnings = "# Merge these keys into the training YAML.\n", []
    if class_of(work.model) is None:
        warnings.append("no MindFormers class has this model's layers; keep your own model_type")
    warnings += [SELECTIVE_DIFFERS] * (work.recompute == "selective")
    if name == "interleaved-low-memory":
        header += f"# Launch with {LOW_MEMORY} in the environment, and jit_level O0 or O1.\n"
    exported = Exported(header + dump_yaml(sections), checked_against=CHECKED_AGAINST)
    return finished(
        result, "mindspore", exported, lambda to: Config(to, Keys(sections), False).read(), warnings
    )


def _context(result: Result, work: Workload) -> dict[str, Any]:
    """A limit below the device's memory is passed on. All of it would starve communication."""
    context, accelerator = {"device_target": "Ascend"}, work.accelerator
    whole_gib = Accelerator.parse(ACCELERATOR).memory_gib
    if accelerator.name == ACCELERATOR and accelerator.memory_gib < whole_gib:
        outside_gib = max(rank.overhead_bytes for rank in result.costs.ranks) / GIB
        outside_gib -= work.unexplained_gib  # which the run needed inside the pool
        context["max_device_memory"] = f"{max(1, accelerator.memory_gib - outside_gib):g}GB"
    return context


def _sharding(work: Workload) -> dict[str, Any]:
    keys: dict[str, Any] = {"enable_parallel_optimizer": work.zero > 0}
    if work.zero:
        keys["parallel_optimizer_config"] = {
            "optimizer_level": f"level{work.zero}",
            "parallel_optimizer_threshold": round(work.zero_threshold_kib),
            "optimizer_weight_shard_size": work.zero_group or -1,
        }
    if work.bucket_mib:
        size = max(1, round(work.bucket_mib))
        keys["comm_fusion"] = {"allreduce": {"mode": "size", "config": size}}
    elif work.bucket_ends:
        keys["comm_fusion"] = {"allreduce": {"mode": "index", "config": list(work.bucket_ends)}}
    return keys


def _recompute(work: Workload, ranks: int, folded: bool) -> dict[str, Any]:
    counts = work.recompute
    whole = as_table(counts, ranks, folded) if isinstance(counts, tuple) else counts == "full"
    return {"recompute": whole, "select_recompute": counts == "selective"}
