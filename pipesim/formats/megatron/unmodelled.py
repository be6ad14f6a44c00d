"""The arguments of Megatron and its forks that change time or memory and that pipesim ignores."""

from __future__ import annotations

import re

from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.shell import unknown

_RAMP = "the batch ramps up; only its final size is simulated"
_DOCUMENTS = "masks between documents, which can shorten attention"
_OTHER_ATTENTION = "linear or sparse attention; every layer is priced with full attention"
# Each argument's effect, and the values at which it has none.
_EFFECTS: dict[str, tuple[str, ...]] = {
    "mtp_num_layers": ("multi-token-prediction layers, which add to the last stage",),
    "num_nextn_predict_layers": ("multi-token-prediction layers, which add to the last stage",),
    "rampup_batch_size": (_RAMP,),
    "step_batch_size_schedule": (_RAMP,),
    "optimizer": ("its state and step are priced as Adam's", "adam"),
    "use_precision_aware_optimizer": ("its savings other than two 16-bit moments",),
    "optimizer_cpu_offload": ("optimizer state in host memory",),
    "cpu_optimizer": ("optimizer state in host memory",),
    "swap_optimizer": ("optimizer state in host memory",),
    "fine_grained_activation_offloading": ("activations in host memory",),
    "distribute_saved_activations": ("saved inputs split over tensor-parallel devices",),
    "distribute_checkpointed_activations": ("saved inputs split over tensor-parallel devices",),
    "recompute_modules": ("selective recomputation is of the attention core", "core_attn"),
    "moe_layer_recompute": ("recomputation of the expert layers",),
    "moe_expert_capacity_factor": ("dropped or padded tokens",),
    "moe_enable_deepep": ("the all-to-all is priced as NCCL's",),
    "overlap_moe_expert_parallel_comm": ("expert traffic hidden in paired passes",),
    "delay_wgrad_compute": ("deferred weight gradients",),
    "defer_embedding_wgrad_compute": ("the head's weight gradient deferred to the drain",),
    "use_tp_pp_dp_mapping": ("this order of devices; the pipeline is taken as outermost",),
    "enable_cuda_graph": ("CUDA graphs, which save launch time",),
    "cuda_graph_impl": ("CUDA graphs, which save launch time",),
    "fp8_param_gather": ("weights kept and gathered in FP8",),
    "fp4": ("FP4 products",),
    "fp32_residual_connection": ("float32 between layers and stages",),
    "reset_attention_mask": (_DOCUMENTS,),
    "variable_seq_lengths": ("sequences shorter than seq_len; see what_if.seq_lens",),
    "deterministic_mode": ("slower, deterministic kernels",),
    "experimental_attention_variant": (_OTHER_ATTENTION,),
    "full_attention_interval": (_OTHER_ATTENTION,),
    "enable_dsa_indexer": (_OTHER_ATTENTION,),
    "attention_output_gate": ("a gate on the output of attention",),
    "moe_latent_size": ("experts that work in fewer dimensions than hidden",),
    "lora_r": ("LoRA; every weight is taken as trained",),
}
_NO_EFFECT = ("false", "none", "0", "")
_SUSPECT = re.compile(
    r"offload|swap|recompute|checkpoint_activ|partition_activ|overlap|fus(ed|ion)|cuda_graph|"
    r"pipeline|parallel|fsdp|zero_bubble|reuse_fp32|dispatcher|tp_2d|flash|capacity_factor|extend_ep|"
    r"freeze|vision_model|teacher|sliding|compress|zero_experts|mhc|bnb|^o2_|in_cpu"
)
_HARMLESS = re.compile(
    r"ckpt|timers|overlap_param_gather|overlap_p2p_comm$|recompute_(method|num)|(moe_token_)?dispatcher_type"
)


def unmodelled(arguments: Arguments) -> list[str]:
    """For a script, also the flags that no reader took and whose names suggest an effect."""
    notes = []
    for name, (effect, *neutral) in _EFFECTS.items():
        words = arguments.given.get(name, ["none"])
        value = re.sub(r"[\[\]']", "", unknown.plain("".join(words[:1]))).lower()
        if not words or value not in (*_NO_EFFECT, *neutral):
            shown = f" {value}" if value.isalnum() and value != "true" and len(words) == 1 else ""
            notes.append(f"{arguments.flag(name)}{shown}: {effect}")
    notes += _combinations(arguments)
    unread = arguments.given.keys() - arguments.consulted - _EFFECTS.keys()
    suspects = sorted(
        name for name in unread if _SUSPECT.search(name) and not _HARMLESS.search(name)
    )
    if suspects and not arguments.is_log:
        notes.append(", ".join(map(arguments.flag, suspects)))
    return notes


def _combinations(arguments: Arguments) -> list[str]:
    def value(name: str) -> str:
        words = arguments.given.get(name, ["none"])
        first = unknown.plain(words[0]).lower() if words else "true"
        return "" if first in _NO_EFFECT else first

    notes = []
    gathers = value("use_distributed_optimizer") and not value("overlap_param_gather")
    if gathers and value("overlap_grad_reduce"):
        notes.append("--overlap-grad-reduce alone; the gather of weights is overlapped as well")
    if value("recompute_method") == "uniform" and value("recompute_num_layers") not in ("", "1"):
        notes.append("uniform recomputation of several layers at once; each one saves its input")
    if len(set(re.findall(r"\d+", " ".join(arguments.given.get("num_experts", []))))) > 1:
        notes.append(f"{arguments.flag('num_experts')} by layer; all get the first count")
    name = "expert_tensor_parallel_size"
    arguments.consulted.add(name)
    if value("num_experts") and value(name) not in ("", value("tensor_model_parallel_size") or "1"):
        notes.append(f"{arguments.flag(name)} {value(name)}: experts are split tp ways")
    return notes
