"""Writes a simulated job as Megatron's flags, one a line, to paste into a bash array."""

from __future__ import annotations

import math
import shlex

from pipesim.cost.setup import Setup
from pipesim.formats.exported import Exported, finished, keys_of, launchable
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.job import MOMENTS, ROWS, SHARDING, VOCAB_MULTIPLE, read_job
from pipesim.formats.megatron.model_flags import blocks_per_layer, model_flags
from pipesim.formats.megatron.techniques import technique_flags
from pipesim.formats.rows import written
from pipesim.frameworks import framework_of
from pipesim.frameworks.megatron_techniques import is_hybrid, optimizer_copies
from pipesim.sim.result import Result
from pipesim.spec.job import Job, Workload
from pipesim.units import MIB

CHECKED_AGAINST = "megatron-core 0.21"
Flags = dict[str, list[str]]  # the words after each flag, by its name with underscores


def export_megatron(result: Result) -> Exported:
    job, work = result.job, launchable(result, "megatron")
    text = "".join(f"{flag_line(*flag)}\n" for flag in flags_of(job, work).items())
    arguments = Arguments.of_words(shlex.split(text))
    exported, notes = Exported(text, checked_against=CHECKED_AGAINST), advice(job, work)
    return finished(result, "megatron", exported, lambda to: read_job(to, arguments, int), notes)


def flags_of(job: Job, work: Workload) -> Flags:
    setup = Setup(work, job.framework, job.shape.ranks)
    keys = keys_of(job)
    flags = (
        model_flags(work, job.shape.ranks, keys)
        | written(ROWS, keys)
        | {"context_parallel_size": work.cp > 1 and work.cp}  # which older versions lack
        | {"expert_model_parallel_size": work.ep > 1 and work.ep}
        | _interleaving_flags(job)
        | _sharding_flags(work, setup)
        | _training_flags(job, work, setup)
        | _recompute_flags(work)
        | technique_flags(work, keys)
    )
    if job.framework.launch_rules:  # whose default it is, and which lack the flag
        flags.pop("no_moe_grouped_gemm", None)
    return {name: _words(value) for name, value in flags.items() if value}


def _words(value: object) -> list[str]:
    return [] if value is True else list(map(str, value if isinstance(value, tuple) else [value]))


def flag_line(name: str, words: list[str]) -> str:
    return shlex.join(["--" + name.replace("_", "-"), *words])


def advice(job: Job, work: Workload) -> list[str]:
    """What else the launch takes, where flags cannot say it."""
    notes = []
    if job.framework.family == "megatron" and job.framework.launch_rules:
        older = framework_of(job.framework).title
        notes.append(f"these are today's flags; {older} may not know them all")
    if is_hybrid(work):
        notes.append("a layer pattern needs pretrain_hybrid.py, and not pretrain_gpt.py")
    if work.fused_loss is True:
        notes.append(
            "a loss in place is --cross-entropy-fusion-impl te, which Megatron-Bridge takes and "
            "Megatron-LM refuses since June 2026; its native one needs 4 more bytes a logit"
        )
    if work.lora:
        targets = " ".join(f"linear_{target}" for target in work.lora.targets)
        notes.append(
            f"Megatron-LM trains every weight; in ms-swift add --tuner_type lora --lora_rank "
            f"{work.lora.rank} --target_modules {targets}, and in Megatron-Bridge set peft alike"
        )
    if work.expert_imbalance == 1:
        notes.append(
            "expert_imbalance 1 is --moe-router-force-load-balancing, which routes at random; "
            "add it only for a benchmark"
        )
    return notes


def _interleaving_flags(job: Job) -> dict[str, object]:
    shape = job.shape
    if shape.chunks == 1:
        return {}
    group = shape.groups[0]
    return {
        "microbatch_group_size_per_virtual_pipeline_stage": group != shape.ranks and group,
        "no_overlap_p2p_communication": job.blocking,
    }


def _sharding_flags(work: Workload, setup: Setup) -> dict[str, object]:
    copies = optimizer_copies(work)
    return {
        "use_distributed_optimizer": work.zero > 0,
        "num_distributed_optimizer_instances": copies > 1 and copies,
        "use_megatron_fsdp": work.zero > 1,
        "data_parallel_sharding_strategy": work.zero > 1 and SHARDING[work.zero],
        "megatron_fsdp_main_grads_dtype": work.zero > 1 and setup.gradient_bytes == 4 and "fp32",
        "ckpt_format": work.zero > 1 and "fsdp_dtensor",
        "overlap_param_gather": work.dp_overlap and work.zero > 0,
    }


def _training_flags(job: Job, work: Workload, setup: Setup) -> dict[str, object]:
    in_bf16, halved = work.dtype in ("bf16", "fp8"), setup.gradient_bytes == 2
    is_own = job.framework.family == "megatron"
    multiple = job.framework.vocab_multiple if is_own else VOCAB_MULTIPLE
    layers = work.model.layers // blocks_per_layer(work)
    offloaded = math.ceil(round(work.offload * layers, 6))
    gathers_fp8 = work.stores_fp8_weights(job.framework)
    halves_master = setup.master_bytes == 2 and work.zero > 0 and work.optimizer == "adam"
    is_cut = work.dtype == "bf16" and work.master_dtype != "fp16"
    is_aware = halves_master or work.moment_dtype != "fp32"
    bucket_bytes = work.dp_overlap * (work.bucket_mib or 0) * MIB
    return {
        "seq_length": work.seq_len,
        "micro_batch_size": work.micro_batch,
        "global_batch_size": work.micro_batch * work.dp * job.shape.microbatches,
        "make_vocab_size_divisible_by": multiple != VOCAB_MULTIPLE and multiple,
        "bf16": in_bf16,
        "fp16": work.dtype == "fp16",
        "fp8_format": work.dtype == "fp8" and "hybrid",
        "fp8_param_gather": gathers_fp8,
        "reuse_grad_buf_for_mxfp8_param_ag": gathers_fp8 and work.fp8_recipe == "mxfp8",
        "grad_reduce_in_bf16": in_bf16 and halved,
        "accumulate_allreduce_grads_in_fp32": work.dtype == "fp16" and not halved,
        "ddp_bucket_size": round(bucket_bytes / setup.gradient_bytes),
        "attention_backend": not work.flash_attention and "unfused",
        "hidden_dropout": not setup.dropout and "0",
        "attention_dropout": not setup.dropout and "0",
        "cross_entropy_loss_fusion": bool(setup.fused_loss),
        "use_precision_aware_optimizer": is_aware or work.offload_optimizer,
        "main_params_dtype": halves_master and not is_cut and "fp16",
        **dict.fromkeys(MOMENTS, work.moment_dtype != "fp32" and work.moment_dtype),
        "cpu_offloading_num_layers": min(offloaded, layers - 1),  # never the last
    }


def _recompute_flags(work: Workload) -> dict[str, object]:
    if work.recompute == "selective" or work.recompute_modules:
        return {"recompute_granularity": "selective", "recompute_modules": work.recompute_modules}
    layers = work.layers_per_stage
    counts = work.recomputed_counts
    if not (most := max(counts)):
        return {}
    return {
        "recompute_granularity": "full",
        "recompute_method": "uniform" if counts == layers else "block",
        "recompute_num_layers": 1 if counts == layers else most // blocks_per_layer(work),
    }
