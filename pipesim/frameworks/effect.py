"""A workload without the keys that its model or its other keys make idle.

The simulation ignores such a key, and a framework often asserts on it. So launch rules and exports
read this form, in which two jobs that run alike also compare equal.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

from pipesim.model.layers import ModelSpec
from pipesim.model.mixers import MambaSpec
from pipesim.model.parts import Attending, LatentAttentionSpec, MlpSpec, MoeSpec, Part
from pipesim.spec.job import Workload

_MODULES_OF_PART: dict[type[Part], tuple[str, ...]] = {
    Attending: ("core_attn", "qkv_linear", "attn_proj"),
    LatentAttentionSpec: ("mla_up_proj",),
    MambaSpec: ("mamba",),
    MlpSpec: ("mlp",),
    MoeSpec: ("moe", "moe_router", "moe_preprocess", "moe_act", "expert_fc1"),
}
_WITHOUT_EXPERTS = {
    "etp": None,
    "dispatcher": "alltoall",
    "ep_overlap": False,
    "expert_imbalance": None,
    "expert_capacity": None,
    "expert_padding": False,
    "grouped_gemm": True,
}


def in_effect(work: Workload) -> Workload:
    """`selective` stands for the attention core alone; with other modules it joins their list."""
    present = _modules_of(work.model.spec)
    recomputed = set[str](work.recompute_modules) & present
    recompute = work.recompute
    if recompute == "full" or (not work.balance and recompute == work.layers_per_stage):
        recomputed = set()
    elif recompute == "selective" and recomputed:
        recompute, recomputed = "none", recomputed | ({"core_attn"} & present)
    if recomputed == {"core_attn"} and recompute == "none":
        recompute, recomputed = "selective", set()
    idle: dict[str, Any] = {} if "moe" in present else _WITHOUT_EXPERTS
    changes: dict[str, Any] = {
        "etp": work.expert_tp,
        "recompute": recompute,
        "recompute_modules": tuple(sorted(recomputed)),
        "offload_modules": tuple(sorted(present.intersection(work.offload_modules))),
        "cuda_graphs": tuple(sorted(_graphed(work) & present)),
        "cp_kind": work.cp_kind if work.cp > 1 else "ring",
        "fp8_recipe": work.fp8_recipe if work.dtype == "fp8" else "delayed",
        "master_dtype": None
        if work.offload_optimizer or work.dtype == "fp32"
        else work.master_dtype,
        "tp_overlap": work.tp_overlap and work.tp > 1,
    }
    return replace(work, **changes | idle)


def _graphed(work: Workload) -> set[str]:
    """The whole expert layer is captured where padding fixes its shapes, and else its router."""
    named, router = set[str](work.cuda_graphs), {"moe_router", "moe_preprocess"}
    if "full_iteration" in named:
        return {"full_iteration"}
    if "moe" not in named:
        return named
    return named - router if work.expert_padding else named - {"moe"} | router


@lru_cache(maxsize=64)
def _modules_of(spec: ModelSpec) -> frozenset[str]:
    names = {"full_iteration", "attn", "layernorm", "attn_norm", "mlp_norm"}
    for part in spec.parts:
        names.update(*(own for kind, own in _MODULES_OF_PART.items() if isinstance(part, kind)))
        if isinstance(part, MoeSpec) and part.shared:
            names.add("shared_experts")
    return frozenset(names)
