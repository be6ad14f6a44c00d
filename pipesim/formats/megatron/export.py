"""Writes a simulated job as Megatron's flags, one a line, to paste into a bash array."""

from __future__ import annotations

import math
import shlex

from pipesim.cost.setup import Setup
from pipesim.formats.exported import Exported, common_warnings, launchable
from pipesim.formats.megatron.job import MOMENTS, SHARDING, VOCAB_MULTIPLE
from pipesim.formats.megatron.layout import split_flags
from pipesim.formats.megatron.model import model_flags
from pipesim.frameworks import framework_of
from pipesim.sim.result import Result
from pipesim.spec.job import Job, Workload
from pipesim.units import MIB


def export_megatron(result: Result) -> Exported:
    job, work = result.job, launchable(result, "megatron")
    setup = Setup(work, job.framework, job.shape.ranks)
    flags = (
        model_flags(work.model, work.seq_len)
        | _parallel_flags(job, work)
        | split_flags(work.layers_per_stage, job.shape.ranks)
        | _interleaving_flags(job)
        | _sharding_flags(work)
        | _training_flags(job, work, setup)
        | _recompute_flags(work)
        | _moment_flags(work)
        | _offload_flags(work)
    )
    model = work.model
    unsaid: dict[str, object] = {
        "async transfers in 1f1b": job.shape.chunks == 1 < job.shape.ranks and not job.blocking,
        "parallel.interleave_num": work.interleave_num > 1,
        "parallel.bucket_ends": work.bucket_ends,
        "parallel.bucket_mib without dp_overlap": work.bucket_mib and not work.dp_overlap,
        "parallel.zero_threshold_kib": work.zero_threshold_kib,
        "training.reduce_dtype": setup.reduce_bytes != setup.gradient_bytes,
        "training.sync_optimizer": not job.sync_optimizer,
        "model.norms_per_layer": model.norms_per_layer != 2,
        "model.embedding_norm": model.embedding_norm,
    }
    warnings = common_warnings(result, "megatron", unsaid)
    if job.framework.family == "megatron" and job.framework.launch_rules:
        older = framework_of(job.framework).title
        warnings.append(f"these are today's flags; {older} may not know them all")
    lines = [_line(name, value) for name, value in flags.items() if value not in (None, False)]
    return Exported("".join(f"{line}\n" for line in lines), warnings)


def _line(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    return flag if value is True else f"{flag} {shlex.quote(str(value))}"


def _parallel_flags(job: Job, work: Workload) -> dict[str, object]:
    return {
        "tensor_model_parallel_size": work.tp,
        "pipeline_model_parallel_size": job.shape.ranks,
        "context_parallel_size": work.cp > 1 and work.cp,
        "expert_model_parallel_size": work.ep > 1 and work.ep,
        "sequence_parallel": work.sequence_parallel,
        "tp_comm_overlap": work.tp_overlap and work.tp > 1,
    }


def _interleaving_flags(job: Job) -> dict[str, object]:
    shape = job.shape
    if shape.chunks == 1:
        return {}
    group = shape.groups[0]
    return {
        "microbatch_group_size_per_virtual_pipeline_stage": group != shape.ranks and group,
        "no_overlap_p2p_communication": job.blocking,
    }


def _sharding_flags(work: Workload) -> dict[str, object]:
    copies = work.dp * work.cp // work.zero_group if work.zero and work.zero_group else 1
    return {
        "use_distributed_optimizer": work.zero > 0,
        "num_distributed_optimizer_instances": copies > 1 and copies,
        "use_megatron_fsdp": work.zero > 1,
        "data_parallel_sharding_strategy": work.zero > 1 and SHARDING[work.zero],
        "ckpt_format": work.zero > 1 and "fsdp_dtensor",
        "overlap_grad_reduce": work.dp_overlap,
        "overlap_param_gather": work.dp_overlap and work.zero > 0,
    }


def _training_flags(job: Job, work: Workload, setup: Setup) -> dict[str, object]:
    in_bf16, halved = work.dtype in ("bf16", "fp8"), setup.gradient_bytes == 2
    multiple = (
        job.framework.vocab_multiple if job.framework.family == "megatron" else VOCAB_MULTIPLE
    )
    bucket_bytes = work.dp_overlap * (work.bucket_mib or 0) * MIB
    return {
        "seq_length": work.seq_len,
        "micro_batch_size": work.micro_batch,
        "global_batch_size": work.micro_batch * work.dp * job.shape.microbatches,
        "make_vocab_size_divisible_by": multiple != VOCAB_MULTIPLE and multiple,
        "bf16": in_bf16,
        "fp16": work.dtype == "fp16",
        "fp8_format": work.dtype == "fp8" and "hybrid",
        "grad_reduce_in_bf16": in_bf16 and halved,
        "accumulate_allreduce_grads_in_fp32": work.dtype == "fp16" and not halved,
        "ddp_bucket_size": round(bucket_bytes / setup.gradient_bytes),
        "attention_backend": not work.flash_attention and "unfused",
        "cross_entropy_loss_fusion": setup.fused_loss,
        "hidden_dropout": not setup.dropout and "0",
        "attention_dropout": not setup.dropout and "0",
    }


def _recompute_flags(work: Workload) -> dict[str, object]:
    if work.recompute == "selective":
        return {"recompute_granularity": "selective"}
    layers = work.layers_per_stage
    counts = work.recomputed_counts
    if not (most := max(counts)):
        return {}
    return {
        "recompute_granularity": "full",
        "recompute_method": "uniform" if counts == layers else "block",
        "recompute_num_layers": 1 if counts == layers else most,
    }


def _moment_flags(work: Workload) -> dict[str, object]:
    if work.moment_dtype == "fp32":
        return {}
    return {"use_precision_aware_optimizer": True} | dict.fromkeys(MOMENTS, work.moment_dtype)


def _offload_flags(work: Workload) -> dict[str, object]:
    """Whole layers, enough for the share, but never the last."""
    if not work.offload:
        return {}
    layers = work.model.layers
    return {
        "cpu_offloading_num_layers": min(math.ceil(round(work.offload * layers, 6)), layers - 1)
    }
