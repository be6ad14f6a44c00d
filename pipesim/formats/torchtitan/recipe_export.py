"""Writes a simulated job as the Python recipe that torchtitan reads from version 0.4 on."""

from __future__ import annotations

import json
import re
from typing import Any

from pipesim.errors import InputError
from pipesim.formats.exported import Exported, finished, launchable
from pipesim.formats.torchtitan.export import flavour_of, parallelism_of, precision_of
from pipesim.formats.torchtitan.recipe import read_recipe
from pipesim.sim.result import Result
from pipesim.spec.job import Workload

CHECKED_AGAINST = "torchtitan 0.4.0"
_RECIPE = """\
# For {version}. Save it as my_job.py, and pass --module my_job --config job.
# The data, the tokenizer and the optimizer are those of torchtitan's Llama recipe: set your own.
from torchtitan.components import loss
from torchtitan.config import TrainingConfig, transform
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat
from torchtitan.models.common import attention
from torchtitan.models.common.attention import cp_attention, cp_mla
from torchtitan.models.common.config_utils import decoder_vocab_size
from torchtitan.models.{family} import build_model_config
from torchtitan_recipes.data import c4_document_capacity
from torchtitan_recipes.models.llama3 import llama3_8b


def job():
    config = llama3_8b()
    config.parallelism = ParallelismConfig({parallelism})
    config.model = build_model_config({model})
    config.model.local_compile_regions = []  # as simulated; training.fused_loss keeps them
    config.training = TrainingConfig({training})
    config.dataloader.max_num_documents = c4_document_capacity({tokens})
    config.activation_remat = {remat}
    cross_entropy = loss.CrossEntropyLoss.Config(global_vocab_size=decoder_vocab_size(config.model))
    config.loss = {loss}
    return transform.apply_transforms(config, [{transforms}])
"""


class _Code(str):
    """An argument that is written as it is."""


def export_recipe(result: Result, csv_name: str) -> Exported:
    job, work = result.job, launchable(result, "torch")
    _refuse_what_was_removed(work)
    parallelism, csv, warnings = parallelism_of(result, work, csv_name, "lm_head")
    del parallelism["enable_async_tensor_parallel"]
    if split := parallelism.pop("module_fqns_per_model_part", None):
        parallelism["pipeline_parallel_module_fqns_per_model_part"] = split
    parallelism["num_pp_microbatches"] = job.shape.microbatches if job.shape.ranks > 1 else 1
    parallelism["enable_sequence_parallel"] = work.sequence_parallel
    if not (flavour := flavour_of(work.model)):
        warnings.append("no torchtitan flavour is this model; name yours in build_model_config")
    model = {"flavor": flavour.get("flavor", "YOURS"), "seq_len": work.seq_len}
    model["parallelism"] = _Code("config.parallelism")
    if work.cp > 1:
        model["attn_backend"] = "flex"
    if work.fp8_recipe == "mxfp8":
        model["converters"] = _Code("[transform.MXFP8LinearConverter.Config()]")
    tokens = work.micro_batch * work.seq_len
    training = {
        "num_tokens_per_microbatch_per_dp_rank": tokens,
        "num_tokens_per_train_step": tokens * job.shape.microbatches * work.dp,
        "max_context_length": work.seq_len,
        **precision_of(work),
        "mixed_precision_reduce": "bfloat16" if work.reduce_dtype == "bf16" else "float32",
        "disable_cuda_graphs": "full_iteration" not in work.cuda_graphs,
    }
    remat = "Default" if work.recompute == "selective" else "Full" * any(work.recomputed_counts)
    chunked = (
        f"loss.ChunkedLossWrapper.Config(num_chunks={work.loss_chunks}, loss_fn=cross_entropy)"
    )
    text = _RECIPE.format(
        version=CHECKED_AGAINST,
        family=flavour.get("name", "llama3"),
        parallelism=_arguments(parallelism),
        model=_arguments(model),
        training=_arguments(training),
        tokens=tokens,
        remat=f"activation_remat.{remat}ActivationRematConfig()" if remat else None,
        loss=chunked if work.loss_chunks > 1 else "cross_entropy",
        transforms=", ".join(_transforms(work)),
    )
    if work.cp == 1:
        text = re.sub(r"from \S+\.common(\.attention)? import .*\n", "", text)
    if work.fused_loss:
        text = re.sub(r" +config.model.local_compile_regions .*\n", "", text)
    exported = Exported(text, warnings, csv, checked_against=CHECKED_AGAINST)
    return finished(result, "torch", exported, lambda to: read_recipe(to, text))


def _refuse_what_was_removed(work: Workload) -> None:
    older = "or export --to torchtitan for 0.2"
    if any(work.recomputed_counts) and work.recomputed_counts != work.layers_per_stage:
        problem = f"{CHECKED_AGAINST} recomputes every layer alike; use full or selective, {older}"
        raise InputError(problem, key="training.recompute")
    if work.model.experts and (work.expert_tp > 1 or work.ep < work.tp):
        problem = f"{CHECKED_AGAINST} keeps experts whole; use 1 and an ep of at least tp, {older}"
        raise InputError(problem, key="parallel.etp")


def _transforms(work: Workload) -> list[str]:
    found = []
    if work.tp_overlap:
        found.append(
            f"AsyncTensorParallelTransform(enable_sequence_parallel={work.sequence_parallel}, "
            "disable_inplace_wgrad_accum=True)"
        )
    if work.cp > 1:
        kind = "Ulysses" if work.cp_kind == "all_to_all" else "AllGatherKV"
        prefixes = ("", "SlidingWindow")[: 1 + bool(work.model.sliding_window)]
        pairs = [
            f"attention.{p}FlexInnerAttention: cp_attention.{kind}{p}FlexInnerAttention"
            for p in prefixes
        ]
        if work.model.latent_attention:
            flex = "Flex" * (kind != "Ulysses")
            pairs = [f"attention.MLAAttention: cp_mla.{kind}MLA{flex}Attention"]
        found.append(f"ContextParallelTransform(inner_attention_map={{{', '.join(pairs)}}})")
    return [f"transform.{call}" for call in found]


def _arguments(keys: dict[str, Any]) -> str:
    def written(value: Any) -> str:
        is_literal = isinstance(value, _Code | bool)
        return str(value) if is_literal else json.dumps(value, ensure_ascii=False)

    lines = "".join(f"        {key}={written(value)},\n" for key, value in keys.items())
    return f"\n{lines}    "
