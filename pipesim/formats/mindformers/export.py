"""Writes a simulated job as the sections of a MindFormers YAML that decide time and memory."""

from __future__ import annotations

from typing import Any

from pipesim.formats.exported import Exported, common_warnings, launchable
from pipesim.formats.mindformers.config import ACCELERATOR, LOW_MEMORY, SELECTIVE_DIFFERS
from pipesim.formats.mindformers.layers import as_table, offsets
from pipesim.formats.mindformers.model import class_of, model_config
from pipesim.formats.yaml_text import dump_yaml
from pipesim.frameworks.mindspore import SCHEDULERS
from pipesim.sim.result import Result
from pipesim.spec.job import Job, Workload
from pipesim.spec.profiles import Accelerator
from pipesim.units import GIB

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
    sections = {
        "use_legacy": "type" in model,
        "use_parallel": True,
        "context": _context(result, work.accelerator),
        "runner_config": {
            "batch_size": work.micro_batch // work.interleave_num,
            "gradient_accumulation_steps": job.shape.microbatches if ranks == 1 else 1,
        },
        "parallel_config": _degrees(job, work),
        "micro_batch_interleave_num": work.interleave_num,
        "parallel": {"parallel_mode": 1, "pipeline_config": pipeline} | _sharding(work),
        "recompute_config": _recompute(work, ranks, folded),
        "model": {"model_config": model},
    }
    header, warnings = "# Merge these keys into the training YAML.\n", _warnings(result, work)
    if name == "interleaved-low-memory":
        header += f"# Launch with {LOW_MEMORY} in the environment, and jit_level O0 or O1.\n"
        warnings.append(f"this schedule needs {LOW_MEMORY} in the environment")
    return Exported(header + dump_yaml(sections), warnings)


def _context(result: Result, accelerator: Accelerator) -> dict[str, Any]:
    """A limit below the device's memory is passed on. All of it would starve communication."""
    context = {"device_target": "Ascend"}
    whole_gib = Accelerator.parse(ACCELERATOR).memory_gib
    if accelerator.name == ACCELERATOR and accelerator.memory_gib < whole_gib:
        outside_gib = max(rank.overhead_bytes for rank in result.costs.ranks) / GIB
        context["max_device_memory"] = f"{max(1, accelerator.memory_gib - outside_gib):g}GB"
    return context


def _degrees(job: Job, work: Workload) -> dict[str, Any]:
    return {
        "data_parallel": work.dp,
        "model_parallel": work.tp,
        "context_parallel": work.cp,
        "expert_parallel": work.ep,
        "pipeline_stage": job.shape.ranks,
        "micro_batch_num": job.shape.microbatches if job.shape.ranks > 1 else 1,
        "use_seq_parallel": work.sequence_parallel,
    }


def _sharding(work: Workload) -> dict[str, Any]:
    keys: dict[str, Any] = {"enable_parallel_optimizer": work.zero > 0}
    if work.zero:
        keys["parallel_optimizer_config"] = {
            "optimizer_level": f"level{work.zero}",
            "parallel_optimizer_threshold": round(work.zero_threshold_kib),
            "optimizer_weight_shard_size": work.zero_group or -1,
        }
    if work.bucket_mib:
        keys["comm_fusion"] = {
            "allreduce": {"mode": "size", "config": max(1, round(work.bucket_mib))}
        }
    elif work.bucket_ends:
        keys["comm_fusion"] = {"allreduce": {"mode": "index", "config": list(work.bucket_ends)}}
    return keys


def _recompute(work: Workload, ranks: int, folded: bool) -> dict[str, Any]:
    counts = work.recompute
    return {
        "recompute": as_table(counts, ranks, folded)
        if isinstance(counts, tuple)
        else counts == "full",
        "select_recompute": counts == "selective",
    }


def _warnings(result: Result, work: Workload) -> list[str]:
    job, model = result.job, work.model
    unsaid: dict[str, object] = {
        "blocking transfers": job.blocking,
        "parallel.tp_overlap": work.tp_overlap,
        "parallel.dp_overlap: false": not work.dp_overlap,
        "training.gradient_dtype": work.gradient_dtype not in (None, "fp32"),
        "training.reduce_dtype": work.reduce_dtype not in (None, "fp32"),
        "training.moment_dtype": work.moment_dtype != "fp32",
        "training.offload": work.offload,
        "training.fused_loss": work.fused_loss,
        "training.sync_optimizer": not job.sync_optimizer,
        "model.sliding_window": model.sliding_window,
        "model.norms_per_layer": model.norms_per_layer != 2,
        "model.embedding_norm": model.embedding_norm,
        "model.shared_expert_gate": model.shared_expert_gate,
    }
    warnings = common_warnings(result, "mindspore", unsaid)
    if class_of(model) is None:
        warnings.append("no MindFormers class has this model's layers; keep your own model_type")
    return warnings + [SELECTIVE_DIFFERS] * (work.recompute == "selective")
