"""The arguments of Megatron and its forks that change time or memory and that pipesim ignores."""

from __future__ import annotations

import re

from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.shell import unknown

_RAMP = "the batch ramps up; only its final size is simulated"
_DOCUMENTS = "masks between documents, which can shorten attention"
# Each argument's effect, and the values at which it has none.
_EFFECTS: dict[str, tuple[str, ...]] = {
    "rampup_batch_size": (_RAMP,),
    "step_batch_size_schedule": (_RAMP,),
    "optimizer": ("its state and step are priced as Adam's", "adam", "muon", "dist_muon"),
    "optimizer_offload_fraction": ("all of the state is taken as offloaded", "1", "1.0"),
    "activation_offload_fraction": ("all listed modules are taken as offloaded", "1", "1.0"),
    "moe_flex_dispatcher_backend": ("it is priced as DeepEP", "deepep", "deepepv2", "hybridep"),
    "moe_shared_expert_overlap": ("shared experts that run behind the dispatch",),
    "fp8_dot_product_attention": ("attention in FP8",),
    "distribute_saved_activations": ("saved inputs split over tensor-parallel devices",),
    "distribute_checkpointed_activations": ("saved inputs split over tensor-parallel devices",),
    "defer_embedding_wgrad_compute": ("the head's weight gradient deferred to the drain",),
    "use_tp_pp_dp_mapping": ("this order of devices; the pipeline is taken as outermost",),
    "fp4": ("FP4 products",),
    "fp32_residual_connection": ("float32 between layers and stages",),
    "reset_attention_mask": (_DOCUMENTS,),
    "variable_seq_lengths": ("sequences shorter than seq_len; see what_if.seq_lens",),
    "deterministic_mode": ("slower, deterministic kernels",),
    "experimental_attention_variant": (
        "this kind of attention; every layer is priced with full attention",
        *("gdn", "gdn2", "gated_delta_net", "dsa"),
    ),
}
_NO_EFFECT = ("false", "none", "0", "")
_SUSPECT = re.compile(
    r"offload|swap|recompute|checkpoint_activ|partition_activ|overlap|fus(ed|ion)|cuda_graph|"
    r"pipeline|parallel|fsdp|zero_bubble|dispatcher|tp_2d|flash|capacity_factor|extend_ep|"
    r"freeze|vision_model|teacher|sliding|compress|zero_experts|mhc|bnb|^o2_|in_cpu"
)
_HARMLESS = re.compile(
    r"ckpt|timers|overlap_param_gather|overlap_p2p_comm$|recompute_(method|num)|dispatcher|"
    r"recompute_activations|expert_(tensor_)?parallel|capacity_factor|hierarchical_context|"
    r"cuda_graph_warmup|max_inflight_offloads|op_fuser|moe_(permute|router)_fusion|no_rope_fusion|"
    r"^(?!no_)(bias_|apply_rope|rope_|layernorm_|.*masked_softmax|grad\w*_fusion|get_attention)|"
    r"^sglang|^fsdp_|^vllm|output_layer_parallelism|overlap_p2p_communication|parallel_random_init|"
    r"megatron_fsdp_main_grads|overlap_cpu_optimizer|optimizer_for_cpu_offload"
)


def unmodelled(arguments: Arguments) -> list[str]:
    """For a script, also the flags that no reader took and whose names suggest an effect."""
    notes = []
    for name, (effect, *neutral) in _EFFECTS.items():
        words = arguments.given.get(name, ["none"])
        value = re.sub(r"[\[\]']", "", unknown.plain("".join(words[:1]))).lower()
        if not words or value not in (*_NO_EFFECT, *neutral):
            is_one_word = re.fullmatch(r"[\w.]+", value) and value != "true" and len(words) == 1
            shown = f" {value}" if is_one_word else ""
            notes.append(f"{arguments.flag(name)}{shown}: {effect}")
    notes += _combinations(arguments)
    unread = arguments.given.keys() - arguments.consulted - _EFFECTS.keys()
    passed = (n for n in unread if "".join(arguments.given[n] or "1").lower() not in _NO_EFFECT)
    suspects = sorted(n for n in passed if _SUSPECT.search(n) and not _HARMLESS.search(n))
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
        notes.append("overlap of the gradients alone; the gather of weights is overlapped as well")
    if value("recompute_method") == "uniform" and value("recompute_num_layers") not in ("", "1"):
        notes.append("uniform recomputation of several layers at once; each one saves its input")
    if len(set(re.findall(r"\d+", " ".join(arguments.given.get("num_experts", []))))) > 1:
        notes.append(f"{arguments.flag('num_experts')} by layer; all get the first count")
    if "full_attention_interval" in arguments.given.keys() - arguments.consulted:
        notes.append("linear attention of an unnamed kind; all layers have full attention")
    layout = "".join(arguments.given.get("pipeline_model_parallel_layout", []))
    if re.search(r"m[^|]*+\||mtp[^]]*+\],", layout):
        notes.append("prediction layers on a stage of their own; they are put on the last one")
    if value("delay_wgrad_compute") and not value("overlap_moe_expert_parallel_comm"):
        notes.append(f"{arguments.flag('delay_wgrad_compute')}: deferred weight gradients")
    return notes
