"""From Megatron's arguments to a scenario's layout, training settings and schedule."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.layout import read_chunks, read_split
from pipesim.formats.megatron.model import read_model
from pipesim.formats.megatron.pattern import read_hybrid
from pipesim.formats.megatron.techniques import read_techniques, selected_modules
from pipesim.formats.megatron.unmodelled import unmodelled
from pipesim.formats.rows import Row, read_rows, switch
from pipesim.frameworks.megatron_techniques import has_paired_blocks
from pipesim.spec import values
from pipesim.units import MIB

VOCAB_MULTIPLE = 128
SHARDING = ("no_shard", "optim", "optim_grads", "optim_grads_params")  # by ZeRO level
_BEFORE_2023 = ("megatron-2022", "megatron-deepspeed")
# Flags that only versions with Transformer Engine's attention know.
_SINCE_FLASH = {
    *("transformer_impl", "use_mcore_models", "fp8", "context_parallel_size", "tp_comm_overlap"),
    *("overlap_param_gather", "moe_router_topk", "cross_entropy_loss_fusion", "ckpt_format"),
    *("pipeline_model_parallel_layout", "qk_layernorm", "rotary_base"),
}
MOMENTS = ("exp_avg_dtype", "exp_avg_sq_dtype")
ROWS = (
    Row("parallel.pp", "pipeline_model_parallel_size", 1),
    Row("parallel.tp", "tensor_model_parallel_size", 1),
    Row("parallel.cp", "context_parallel_size", 1),
    Row("parallel.ep", "expert_model_parallel_size|moe_expert_parallel_size", 1),
    switch("parallel.sequence_parallel", "sequence_parallel"),
    switch("parallel.tp_overlap", "tp_comm_overlap|use_ascend_coc|use_ascend_mc2"),
    switch("parallel.dp_overlap", "overlap_grad_reduce"),
)


def read_job(
    imported: Imported,
    arguments: Arguments,
    devices: Callable[[], int],
    split: Callable[[], tuple[int, ...]] | None = None,
) -> None:
    """`devices` gives the count from the launcher or the log, or raises Undecided."""
    imported.arguments = arguments
    read_model(imported, arguments)
    imported.lack("cluster.accelerator", "Megatron's arguments do not name the hardware")
    _Job(imported, arguments).read(devices, split)
    read_techniques(imported, arguments)
    imported.unmodelled += unmodelled(arguments)
    if arguments.switch("use_checkpoint_args") and not arguments.is_log:
        imported.assumed.append(
            "the checkpoint has the script's shape, though --use-checkpoint-args takes the query "
            "groups, biases and other sizes from it; --set model=config.json gives the real ones"
        )


class _Job:
    def __init__(self, imported: Imported, arguments: Arguments) -> None:
        self._imported = imported
        self._arguments = arguments
        self._generation = _generation(arguments)

    def read(self, devices: Callable[[], int], split: Callable[[], tuple[int, ...]] | None) -> None:
        imported, given = self._imported, self._arguments
        decide = imported.decide
        read_rows(imported, given, ROWS)
        decide("cluster.devices", lambda: self._usable(devices()))
        decide("parallel.zero", self._zero)
        decide("parallel.zero_group", self._zero_group)
        imported.put_split(split or self._split)
        decide("training.framework", self._framework)
        decide("training.seq_len", lambda: given.required("seq_length|encoder_seq_length"))
        decide("training.micro_batch", lambda: given.required("micro_batch_size"))
        decide("training.global_batch", self._global_batch)
        decide("training.dtype", self._dtype)
        decide("training.gradient_dtype", self._gradient_dtype)
        decide("training.moment_dtype", self._moment_dtype)
        decide("training.master_dtype", self._master_dtype)
        decide("training.fused_loss", self._fused_loss, switch=True)
        decide("training.offload", self._offload)
        decide("parallel.bucket_mib", self._bucket_mib)
        decide("training.recompute", self._recompute)
        decide("training.flash_attention", self._flash_attention, switch=True)
        decide("training.dropout", self._dropout, switch=True)
        decide("training.sync_optimizer", self._sync_optimizer, switch=True)
        decide("schedules", lambda: [self._schedule()])

    def _framework(self) -> object:
        profile = self._generation
        if profile != "megatron":
            self._imported.assumed.append(f"the profile {profile}, from the arguments' age")
        multiple = self._arguments.whole("make_vocab_size_divisible_by", VOCAB_MULTIPLE)
        changes = {} if multiple == VOCAB_MULTIPLE else {"vocab_multiple": multiple}
        with suppress(Undecided):  # which is then said of the dtype
            if self._dtype() == "fp8" and not self._arguments.switch("fp8_param_gather|fp8_param"):
                changes["fp8_weight_copies"] = True
        return {"preset": profile, **changes} if changes else profile

    def _usable(self, devices: int) -> int:
        pp, tp, cp, ep = (self._imported.count(f"parallel.{n}") for n in ("pp", "tp", "cp", "ep"))
        for sizes, factor in (("pp × tp × cp", pp * tp * cp), ("pp × ep", pp * ep)):
            if devices % factor:
                raise Undecided(f"the file's {devices} is not a multiple of {sizes} = {factor}")
        return devices

    def _global_batch(self) -> int:
        stated = final_batch(self._arguments)
        return stated or self._imported.count("training.micro_batch") * self._imported.replicas()

    def _zero(self) -> int:
        given = self._arguments
        if given.switch("use_megatron_fsdp|use_custom_fsdp"):
            name = "data_parallel_sharding_strategy"
            if (strategy := given.word(name, "optim_grads_params")) not in SHARDING:
                raise given.error(name, f"is unknown; choose from {', '.join(SHARDING)}")
            return SHARDING.index(strategy)
        if given.switch("use_torch_fsdp2"):
            return 3
        if given.switch("deepspeed") and given.text("zero_stage") is None:
            raise Undecided("the ZeRO stage is in DeepSpeed's own config")
        if given.switch("deepspeed"):  # whose bf16 optimizer shards its state at stage 0 too
            return given.whole("zero_stage", low=0) or int(given.switch("bf16"))
        is_dealt_out = given.word("optimizer").startswith("dist_")
        return int(given.switch("use_distributed_optimizer") or is_dealt_out)

    def _zero_group(self) -> int | None:
        copies = self._arguments.whole("num_distributed_optimizer_instances", 1)
        if copies == 1:
            return None
        return max(1, self._imported.replicas() * self._imported.count("parallel.cp") // copies)

    def _dtype(self) -> str:
        if self._arguments.text("fp8"):
            return "fp8"
        return next((name for name in ("bf16", "fp16") if self._arguments.switch(name)), "fp32")

    def _gradient_dtype(self) -> str | None:
        in_bf16 = self._arguments.word("main_grads_dtype").endswith(("bf16", "bfloat16"))
        if self._arguments.switch("grad_reduce_in_bf16") or in_bf16:
            return "bf16"
        in_fp32 = self._arguments.switch("accumulate_allreduce_grads_in_fp32")
        return "fp32" if in_fp32 and self._imported.value("training.dtype") == "fp16" else None

    def _moment_dtype(self) -> str | None:
        """One type stands for both moments, so any other mix is taken as fp32."""
        first, second = (self._arguments.word(name).removeprefix("torch.") for name in MOMENTS)
        if first == second and first.endswith("16"):
            return first
        if not all(name.endswith("32") for name in (first, second) if name):
            self._imported.unmodelled.append(
                "moments in FP8 or of two types; both are taken as fp32"
            )
        return None

    def _master_dtype(self) -> str | None:
        """The precision-aware Adam, like MindSpeed's reuse, keeps only what bf16 cuts off."""
        if self._arguments.word("main_params_dtype").endswith("16"):
            return "fp16"
        is_cut = self._arguments.switch("use_precision_aware_optimizer")
        is_cut &= self._arguments.switch("store_param_remainders", True)
        is_cut |= self._arguments.switch("reuse_fp32_param")
        return "bf16" if is_cut and self._dtype() == "bf16" else None

    def _fused_loss(self) -> bool | str:
        in_place = self._arguments.word("cross_entropy_fusion_impl", "native") != "native"
        return self._arguments.switch("cross_entropy_loss_fusion") and (in_place or "native")

    def _offload(self) -> float | None:
        layers = self._arguments.whole("cpu_offloading_num_layers", low=0)
        return layers / self._layers_and_ranks()[0] if layers else None

    def _bucket_mib(self) -> float | None:
        parameters = self._arguments.read("ddp_bucket_size", values.number, 0)
        if not parameters or not self._arguments.switch("overlap_grad_reduce"):
            return None
        in_fp16 = self._imported.value("training.dtype") == "fp16"
        dtype = self._imported.value("training.gradient_dtype") or ("fp16" if in_fp16 else "fp32")
        return parameters * (4 if dtype == "fp32" else 2) / MIB

    def _flash_attention(self) -> bool:
        given = self._arguments
        if given.switch("use_flash_attn|use_flash_attn_v1|use_flash_attn_v2|use_flash_attn_triton"):
            return True
        if self._generation in _BEFORE_2023 or given.word("transformer_impl") == "local":
            return False
        backend = given.word("attention_backend")
        if not (backend or given.is_log or given.given.keys() & _SINCE_FLASH):
            self._imported.assumed.append(
                "FlashAttention, as Megatron has had by default since 2024; for an older job, "
                "add --set training.flash_attention=false"
            )
        return not backend.endswith(("unfused", "local"))

    def _dropout(self) -> bool:
        rates = ("hidden_dropout", "attention_dropout")
        return any(self._arguments.read(name, values.number, 0.1) for name in rates)

    def _sync_optimizer(self) -> bool | None:
        return False if self._arguments.switch("enable_optimizer_post_validation") else None

    def _recompute(self) -> str | list[int]:
        given = self._arguments
        granularity = given.word("recompute_granularity").replace("none", "")
        if granularity not in ("", "full", "selective"):
            raise given.error("recompute_granularity", "is unknown; use full or selective")
        modules = selected_modules(given)
        if modules or granularity == "selective":
            return "selective" if modules == ["core_attn"] else "none"
        older = given.word("activations_checkpoint_method")
        if not (granularity or older or given.switch("checkpoint_activations")):
            return "none"
        if (given.word("recompute_method") or older) != "block":
            return "full"
        first = given.whole("recompute_num_layers|activations_checkpoint_num_layers", 1)
        first *= self._blocks_per_layer()
        layers = self._imported.split(self._chunks())
        return "full" if first >= max(layers) else [min(first, count) for count in layers]

    def _forked_schedule(self) -> str | None:
        """Those that MindSpeed and the Zero Bubble fork add."""
        if self._arguments.word("schedules_method") == "dualpipev":
            return "dualpipe-v"
        return "zb-v" if self._arguments.switch("zero_bubble_v_schedule") else None

    def _chunks(self) -> int:
        if self._forked_schedule():
            return 2
        return read_chunks(self._arguments, *self._layers_and_ranks())

    def _split(self) -> tuple[int, ...]:
        counts = read_split(self._arguments, *self._layers_and_ranks(), self._chunks())
        return tuple(count * self._blocks_per_layer() for count in counts)

    def _layers_and_ranks(self) -> tuple[int, int]:
        count = self._imported.count
        return count("model.layers") // self._blocks_per_layer(), count("parallel.pp")

    def _blocks_per_layer(self) -> int:
        """A pattern counts a delta net and its MLP apart, and only Megatron's hybrids do too."""
        pattern = str(self._imported.value("model.layer_pattern") or "")
        return 2 if has_paired_blocks(pattern) and not read_hybrid(self._arguments).written else 1

    def _schedule(self) -> dict[str, Any] | str:
        given = self._arguments
        if forked := self._forked_schedule():
            return forked
        if given.switch("enable_zbh1_pipeline"):  # in Megatron-DeepSpeed
            return "zb-h1"
        if given.switch("enable_zero_bubble"):
            budget = None
            with suppress(ValueError):  # it may say auto
                budget = given.whole("zero_bubble_max_pending_backward")
            return {"name": "auto", "chunks": 1, "max_in_flight": budget or None}
        if (chunks := self._chunks()) == 1:
            return "1f1b"
        overlaps = given.switch("overlap_p2p_comm", default=self._generation not in _BEFORE_2023)
        group = given.whole("microbatch_group_size_per_vp_stage")
        return {
            "name": "interleaved",
            "chunks": chunks,
            "group": group if group not in (0, self._imported.count("parallel.pp")) else None,
            "transfers": None if overlaps else "blocking",
        }


def final_batch(arguments: Arguments) -> int:
    """The global batch once any ramp is over, or 0 if the arguments leave it to the default."""
    name = "step_batch_size_schedule"
    if not arguments.text(name):
        return arguments.whole("global_batch_size")
    if not (sizes := re.findall(r":([0-9]{1,9})\b", " ".join(arguments.given[name]))):
        raise arguments.error(name, "has no sizes; write them as '0:256 100B:512'")
    return int(sizes[-1])


def _generation(arguments: Arguments) -> str:
    """A log lists every argument of its version, and a script only shows those that it uses."""
    names = arguments.given
    if names.get("deepspeed", ["False"]) != ["False"]:
        return "megatron-deepspeed"
    if arguments.is_log:
        if "context_parallel_size" not in names:
            return "megatron-2022"
        return "megatron" if "pipeline_model_parallel_layout" in names else "megatron-2024"
    if names.keys() & {"checkpoint_activations", "activations_checkpoint_method", "data_impl"}:
        return "megatron-2022"
    return "megatron-2024" if "use_legacy_models" in names else "megatron"
