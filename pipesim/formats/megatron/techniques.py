"""The flags of experts, recomputation, offloading, graphs and optimizers, in both directions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, get_args

from pipesim.formats.imported import Imported
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.rows import Row, read_rows, switch, written
from pipesim.frameworks.megatron_techniques import stashes_experts
from pipesim.spec import techniques, values
from pipesim.spec.job import Workload
from pipesim.spec.workload import divisors

_EXPERTS = "model.experts"
_CP_KINDS = {"p2p": "ring", "a2a": "all_to_all", "a2a+p2p": "hybrid"}
_MINDSPEED_CP_KINDS = {"ulysses_cp_algo": "all_to_all", "hybrid_cp_algo": "hybrid"}
_GRAPHED = "cuda_graph_modules|cuda_graph_scope"
_LORA_TARGETS = {  # by the end of a module's name, in Megatron and in transformers
    "qkv": ("qkv", "q_proj", "k_proj", "v_proj", "qkv_proj", "a_proj", "b_proj", "query_key_value"),
    "proj": ("linear_proj", "o_proj", "dense"),
    "fc1": ("fc1", "gate_proj", "up_proj", "dense_h_to_4h"),
    "fc2": ("fc2", "down_proj", "dense_4h_to_h"),
}
# Of the even share, as in Megatron's own tests. A step that overflows is run again without a limit.
_RANK_CAPACITY = 1.5


def _capacity(text: str) -> float:
    return max(0, values.number(text, low=-1))


_ROWS = (
    switch("parallel.ep_overlap", "overlap_moe_expert_parallel_comm", None, _EXPERTS),
    Row("training.expert_capacity", "moe_expert_capacity_factor", None, _capacity, _EXPERTS),
    switch(
        "training.expert_padding",
        "moe_pad_expert_input_to_capacity",
        None,
        "training.expert_capacity",
    ),
    switch(
        "training.offload_optimizer",
        "optimizer_cpu_offload|chunked_optimizer_state_offload|cpu_optimizer|swap_optimizer",
        None,
    ),
)


def read_techniques(imported: Imported, given: Arguments) -> None:
    """A key that has pipesim's default is left out, unless `plan` would then search it."""
    read_rows(imported, given, _ROWS)
    of_experts: dict[str, Callable[[], object]] = {
        "parallel.etp": lambda: given.whole("expert_tensor_parallel_size") or None,
        "parallel.dispatcher": lambda: _dispatcher(imported, given),
        "training.grouped_gemm": lambda: _grouped_gemm(imported, given),
        "training.expert_imbalance": lambda: (
            1 if given.switch("moe_router_force_load_balancing") else None
        ),
    }

    def with_experts(read: Callable[[], object]) -> object:
        return read() if imported.value(_EXPERTS) else None

    for key, read in of_experts.items():
        imported.decide(key, partial(with_experts, read), switch=key.endswith("gemm"))
    others: dict[str, Callable[[Imported, Arguments], object]] = {
        "parallel.cp_kind": _cp_kind,
        "training.fp8_recipe": _fp8_recipe,
        "training.cuda_graphs": _cuda_graphs,
        "training.recompute_modules": _recompute_modules,
        "training.offload_modules": _offload_modules,
        "training.optimizer": lambda *_: "muon" if "muon" in given.word("optimizer") else None,
        "training.lora": _lora,
        "training.frozen_layers": lambda *_: given.whole("frozen_layers", low=0) or None,
    }
    for key, decide in others.items():
        imported.decide(key, partial(decide, imported, given))


def _dispatcher(imported: Imported, given: Arguments) -> str:
    name = "moe_token_dispatcher_type"
    if not (kind := given.word(name)) and given.switch("deepspeed"):
        return "alltoall"
    if not kind:
        imported.assumed.append("the allgather dispatcher, Megatron's default before Core 0.21")
        return "allgather"
    if kind == "flex":
        return "hybridep" if given.word("moe_flex_dispatcher_backend") == "hybridep" else "deepep"
    if not kind.startswith(("alltoall", "allgather")):  # forks add such as alltoall_seq
        raise given.error(name, "is unknown; choose from allgather, alltoall, flex")
    return kind.partition("_")[0]


def _grouped_gemm(imported: Imported, given: Arguments) -> bool | None:
    if "moe_grouped_gemm" not in given.given:
        imported.assumed.append("experts run one by one, Megatron's default before Core 0.21")
    return None if given.switch("moe_grouped_gemm") else False


def _cp_kind(imported: Imported, given: Arguments) -> str | None:
    kinds = given.names("cp_comm_type") or ["p2p"]
    forked = _MINDSPEED_CP_KINDS.get(given.word("context_parallel_algo"))
    if imported.count("parallel.cp") == 1:
        return None
    kind = forked or _CP_KINDS.get(kinds[0], "ring")
    if set(kinds) - _CP_KINDS.keys() or len(set(kinds)) > 1:
        listed = " ".join(dict.fromkeys(kinds))
        imported.unmodelled.append(f"{given.flag('cp_comm_type')} {listed}: taken as {kind}")
    return None if kind == "ring" else kind


def _fp8_recipe(imported: Imported, given: Arguments) -> str | None:
    recipe = given.word("fp8_recipe", "delayed").removeprefix("fp8recipe.")
    if recipe == "delayed" or imported.value("training.dtype") != "fp8":
        return None
    return next(iter(_known(imported, given, "fp8_recipe", [recipe], techniques.Fp8Recipe)), None)


def _cuda_graphs(imported: Imported, given: Arguments) -> list[str] | None:
    kind, scopes = given.word("cuda_graph_impl", "none"), given.names(_GRAPHED) or ["full"]
    if not given.switch("enable_cuda_graph|external_cuda_graph") and kind == "none":
        return None
    if "full_iteration" in (kind, *scopes):
        return ["full_iteration"]
    scopes = ["attn", "mamba", "mlp", "moe"] if "full" in scopes else scopes
    return _known(imported, given, _GRAPHED, scopes, techniques.GraphedModule) or None


def selected_modules(given: Arguments) -> list[str]:
    """Those that selective recomputation repeats."""
    listed = given.names("recompute_modules")
    experts = ["moe"] * given.switch("moe_layer_recompute")
    is_short = given.switch("recompute_activations")
    if given.word("recompute_granularity") == "selective" or is_short:
        return list(dict.fromkeys((["core_attn"] if listed is None else listed) + experts))
    return [] if given.word("recompute_granularity") == "full" else experts


def _recompute_modules(imported: Imported, given: Arguments) -> list[str] | None:
    name, selected = "recompute_modules", selected_modules(given)
    modules = _known(imported, given, name, selected, techniques.RecomputedModule)
    return None if selected == ["core_attn"] else modules or None


def _offload_modules(imported: Imported, given: Arguments) -> list[str] | None:
    listed = given.names("offload_modules") or []
    if not given.switch("fine_grained_activation_offloading"):
        return None
    return _known(imported, given, "offload_modules", listed, techniques.OffloadedModule) or None


def _lora(imported: Imported, given: Arguments) -> dict[str, Any] | None:
    if not (rank := given.whole("lora_r|lora_rank", low=0)):
        return None
    name = "lora_target_modules"
    modules = given.names(name) or ["all"]
    if {"all", "all-linear", "all_linear"}.intersection(modules):
        return {"rank": rank}
    found = {
        module: target
        for module in modules
        for target, ends in _LORA_TARGETS.items()
        if module == target or module.endswith(ends)
    }
    listed = [found.get(module, module) for module in modules]
    targets = _known(imported, given, name, listed, techniques.LoraTarget)
    return {"rank": rank, "targets": targets} if targets else {"rank": rank}


def _known(
    imported: Imported, given: Arguments, name: str, listed: Iterable[str], kind: Any
) -> list[str]:
    if others := sorted(set(listed) - set(get_args(kind))):
        imported.unmodelled.append(f"{given.flag(name)} {' '.join(others)}")
    return [known for known in get_args(kind) if known in listed]


def technique_flags(work: Workload, keys: Mapping[str, Any]) -> dict[str, object]:
    """By argument name; False and None stand for a flag that is left out."""
    is_whole = "full_iteration" in work.cuda_graphs
    flags: dict[str, object] = {
        "cp_comm_type": work.cp_kind != "ring"
        and {v: k for k, v in _CP_KINDS.items()}[work.cp_kind],
        "hierarchical_context_parallel_sizes": work.cp_kind == "hybrid" and _cp_levels(work),
        "fp8_recipe": work.dtype == "fp8" and work.fp8_recipe,
        "optimizer": work.optimizer != "adam" and work.optimizer,
        "fine_grained_activation_offloading": bool(work.offload_modules),
        "offload_modules": work.offload_modules,
        "fine_grained_offloading_max_inflight_offloads": is_whole and len(work.offload_modules),
        "cuda_graph_impl": work.cuda_graphs
        and ("full_iteration" if is_whole else "transformer_engine"),
        "cuda_graph_modules": not is_whole and work.cuda_graphs,
        "no_check_for_nan_in_loss_and_grad": is_whole,  # which would make the host wait
    }
    return (_expert_flags(work) if work.model.experts else {}) | written(_ROWS, keys) | flags


def _expert_flags(work: Workload) -> dict[str, object]:
    is_flex, stashes = work.dispatcher in ("deepep", "hybridep"), stashes_experts(work)
    graphs_biases = "attn" in work.cuda_graphs and work.model.qkv_bias
    return {
        "expert_tensor_parallel_size": work.expert_tp != work.tp and work.expert_tp,
        "moe_token_dispatcher_type": "flex" if is_flex else work.dispatcher,
        "moe_flex_dispatcher_backend": is_flex and work.dispatcher,
        "moe_grouped_gemm": work.grouped_gemm,
        "no_moe_grouped_gemm": not work.grouped_gemm,
        "delay_wgrad_compute": work.ep_overlap and not graphs_biases,
        "use_transformer_engine_op_fuser": stashes,
        "moe_expert_rank_capacity_factor": stashes and _RANK_CAPACITY,
        "moe_paged_stash": stashes,
    }


def _cp_levels(work: Workload) -> tuple[int, int]:
    """The largest all-to-all that divides the key heads inside a node, and the ring around it."""
    heads = math.ceil(work.model.divisible_heads / work.tp)
    in_node = max(1, work.devices_per_node // work.tp)
    inner = max(size for size in divisors(math.gcd(work.cp, heads)) if size <= in_node)
    return inner, work.cp // inner
