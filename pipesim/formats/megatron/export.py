"""Writes a simulated job as Megatron's flags, one a line, to paste into a bash array."""

from __future__ import annotations

import math
import shlex

from pipesim.cost.setup import Setup
from pipesim.formats.exported import Exported, differences, keys_of, launchable
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.job import MOMENTS, ROWS, SHARDING, VOCAB_MULTIPLE, read_job
from pipesim.formats.megatron.layout import split_flags
from pipesim.formats.megatron.model import model_flags
from pipesim.formats.rows import written
from pipesim.frameworks import framework_of
from pipesim.sim.result import Result
from pipesim.spec.job import Job, Workload
from pipesim.units import MIB


def export_megatron(result: Result) -> Exported:
    job, work = result.job, launchable(result, "megatron")
    setup = Setup(work, job.framework, job.shape.ranks)
    keys = keys_of(job)
    flags = (
        model_flags(work.model, keys)
        | written(ROWS, keys)
        | {"context_parallel_size": work.cp > 1 and work.cp}  # which older versions lack
        | {"expert_model_parallel_size": work.ep > 1 and work.ep}
        | split_flags(work.layers_per_stage, job.shape.ranks)
        | _interleaving_flags(job)
        | _sharding_flags(work)
        | _training_flags(job, work, setup)
        | _recompute_flags(work)
    )
    text = "".join(f"{_line(name, value)}\n" for name, value in flags.items() if value)
    arguments = Arguments.of_words(shlex.split(text))
    warnings = differences(result, "megatron", lambda again: read_job(again, arguments, int))
    if job.framework.family == "megatron" and job.framework.launch_rules:
        older = framework_of(job.framework).title
        warnings.append(f"these are today's flags; {older} may not know them all")
    return Exported(text, warnings)


def _line(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    return flag if value is True else f"{flag} {shlex.quote(str(value))}"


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
        "overlap_param_gather": work.dp_overlap and work.zero > 0,
    }


def _training_flags(job: Job, work: Workload, setup: Setup) -> dict[str, object]:
    in_bf16, halved = work.dtype in ("bf16", "fp8"), setup.gradient_bytes == 2
    multiple = (
        job.framework.vocab_multiple if job.framework.family == "megatron" else VOCAB_MULTIPLE
    )
    offloaded = math.ceil(round(work.offload * work.model.layers, 6))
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
        "hidden_dropout": not setup.dropout and "0",
        "attention_dropout": not setup.dropout and "0",
        "use_precision_aware_optimizer": work.moment_dtype != "fp32",
        **dict.fromkeys(MOMENTS, work.moment_dtype != "fp32" and work.moment_dtype),
        "cpu_offloading_num_layers": min(offloaded, work.model.layers - 1),  # never the last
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
