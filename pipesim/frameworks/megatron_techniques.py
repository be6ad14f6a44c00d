"""The ways to save time and memory that Megatron refuses to combine.

Each rule is an assertion in `transformer_config.py`, `optimizer_config.py` or `arguments.py` of
megatron-core 0.21, unless a comment names the later place where the job would fail.
"""

from __future__ import annotations

from collections.abc import Iterator

from pipesim.frameworks.framework import (
    DISPATCHER,
    EP,
    EP_OVERLAP,
    ETP,
    MODULES,
    PP,
    RECOMPUTE,
    SCHEDULE,
    TP,
    ZERO,
    Obstacle,
)
from pipesim.spec.job import Job, Workload

_GRAPHS, _OFFLOADED = "training.cuda_graphs", "training.offload_modules"
_INSIDE_EXPERTS = {"expert_fc1", "moe_act"}


def technique_obstacles(job: Job, work: Workload) -> Iterator[Obstacle]:
    yield from _precision_and_optimizer(work)
    yield from _recomputation(work)
    yield from _offloading(job, work)
    if work.model.experts:
        yield from _experts(work)
    if work.ep_overlap:
        yield from _expert_overlap(job, work)
    if work.cuda_graphs:
        yield from _graphs(job, work)


def _precision_and_optimizer(work: Workload) -> Iterator[Obstacle]:
    if work.dtype == "fp32" and work.gradient_dtype not in (None, "fp32"):
        problem = "Megatron keeps the gradients of fp32 training in fp32; remove it"
        yield Obstacle("training.gradient_dtype", problem)
    if work.fp8_recipe == "mxfp8" and not work.accelerator.microscaling:  # Transformer Engine
        problem = f"{work.accelerator.name} has no MXFP8; use blockwise or tensorwise"
        yield Obstacle("training.fp8_recipe", problem)
    special = "16-bit moments" if work.moment_dtype != "fp32" else ""
    special = "an offloaded optimizer" if work.offload_optimizer else special
    if special and not work.zero:  # in building the optimizer
        yield Obstacle(ZERO, f"Megatron has {special} only in its distributed optimizer; use 1")
    if work.optimizer == "muon" and work.zero > 1:
        yield Obstacle(ZERO, "Megatron's FSDP has no Muon; use 0 or 1")
    if work.optimizer == "muon" and (special or work.dtype == "fp16"):  # fp16 in building it
        problem = f"Megatron has {special or 'fp16'} only with Adam; use adam"
        yield Obstacle("training.optimizer", problem)


def _recomputation(work: Workload) -> Iterator[Obstacle]:
    counts, modules = list(work.recomputed_counts), work.recompute_modules
    most = max(counts)
    nearest = [min(most, layers) for layers in work.layers_per_stage]
    if counts != nearest and not work.balance:
        problem = f"Megatron recomputes the same number of layers in every stage, not {counts}"
        yield Obstacle(RECOMPUTE, f"{problem}; use {nearest}, full or selective")
    if modules and any(counts):
        problem = "Megatron recomputes whole layers or modules, and not both; remove one kind"
        yield Obstacle(MODULES, problem, (RECOMPUTE,))
    if "moe_act" in modules and not work.grouped_gemm:
        yield Obstacle(MODULES, "Megatron recomputes moe_act only with grouped_gemm; remove it")
    if _scales_late(work) and {"moe_act", "layernorm"}.intersection(modules):
        problem = "Megatron cannot recompute moe_act or layernorm under delayed FP8 scaling"
        yield Obstacle(MODULES, f"{problem}; remove them, or use another fp8_recipe")


def _offloading(job: Job, work: Workload) -> Iterator[Obstacle]:
    offloaded = set(work.offload_modules)
    if work.offload and job.shape.ranks > 1:
        yield Obstacle("training.offload", "Megatron offloads only with pp 1; use 0", (PP,))
    if work.offload and (_recomputed_modules(work) or any(work.recomputed_counts)):
        problem = "Megatron offloads only without recomputation; use 0"
        yield Obstacle("training.offload", problem, (RECOMPUTE, MODULES))
    if work.offload and offloaded:
        yield Obstacle(_OFFLOADED, "Megatron offloads layers or modules, and not both; remove one")
    if "attn_proj" in offloaded and "core_attn" not in offloaded:
        yield Obstacle(_OFFLOADED, "Megatron offloads attn_proj only with core_attn; add that")
    if "moe" in work.recompute_modules and offloaded & _INSIDE_EXPERTS:
        problem = "Megatron cannot offload parts of experts that it recomputes; remove them"
        yield Obstacle(_OFFLOADED, problem, (MODULES,))


def _experts(work: Workload) -> Iterator[Obstacle]:
    copies = optimizer_copies(work)
    if work.expert_replicas % copies:  # in making the process groups
        problem = f"leaves {copies} copies of the optimizer, and Megatron needs that to divide"
        problem += f" the experts' {work.expert_replicas} replicas; raise or remove it"
        yield Obstacle("parallel.zero_group", problem, (EP, ETP, TP, PP))
    if work.dispatcher == "deepep" and work.expert_padding:
        yield Obstacle(DISPATCHER, "DeepEP cannot pad to a capacity; use alltoall or hybridep")
    if work.dispatcher == "deepep" and work.ep * work.expert_tp == 1:  # in building the layer
        yield Obstacle(DISPATCHER, "DeepEP needs ep or etp above 1; use alltoall", (EP, ETP))


def _expert_overlap(job: Job, work: Workload) -> Iterator[Obstacle]:
    model, redoes_layers = work.model, any(work.recomputed_counts)
    beside_layers = {
        "CUDA graphs": work.cuda_graphs,
        "dropout": work.has_dropout(job.framework),
        "delayed FP8 scaling": _scales_late(work),
        "offloaded modules": work.offload_modules,
        "several prediction layers": model.mtp_layers > 1,
    }
    clashes: list[tuple[object, str, str]] = [
        (work.ep == 1, "ep 1", EP),
        (job.shape.ranks > 1 == job.shape.chunks, "a pipeline without chunks", SCHEDULE),
        (work.dispatcher == "allgather", "the allgather dispatcher", DISPATCHER),
        ("moe" in work.recompute_modules, "recomputed experts", MODULES),
        (work.dtype == "fp32", "fp32", "training.dtype"),
        (model.mtp_layers > 1 and model.mtp_tied, "tied prediction layers", "model.mtp_tied"),
        (model.residual_streams and job.shape.ranks > 1, "residual streams in a pipeline", PP),
        ({"moe", "mlp"}.intersection(work.cuda_graphs), "graphs of moe or mlp", _GRAPHS),
        (is_hybrid(work), "a hybrid layer pattern", "model.layer_pattern"),  # in the first step
        *(
            (redoes_layers and is_set, f"full recomputation beside {name}", RECOMPUTE)
            for name, is_set in beside_layers.items()
        ),
    ]
    for applies, what, key in clashes:
        if applies:
            problem = f"Megatron cannot overlap expert traffic with {what}; set it to false"
            yield Obstacle(EP_OVERLAP, problem, (key, PP) if key == SCHEDULE else (key,))


def _graphs(job: Job, work: Workload) -> Iterator[Obstacle]:
    graphed, redone = set[str](work.cuda_graphs), _recomputed_modules(work)
    is_whole = "full_iteration" in graphed
    random = {"core_attn": "attn", "mlp": "mlp", "moe": "moe"} if redone else {}
    redraws = any(is_whole or graph in graphed for name, graph in random.items() if name in redone)
    is_ragged = work.expert_capacity and not work.expert_padding and work.dispatcher == "alltoall"
    clashes: list[tuple[object, str, str]] = [
        (not is_whole and work.offload, "modules beside offloaded layers", "training.offload"),
        (not is_whole and any(work.recomputed_counts), "modules of recomputed layers", RECOMPUTE),
        ("moe_preprocess" in graphed and "moe_router" not in graphed, "moe_preprocess alone", ""),
        ("moe_preprocess" in graphed and is_ragged, "the dropping of tokens", DISPATCHER),
        ("moe_router" in graphed and "moe" in redone, "a router that it recomputes", MODULES),
        ("moe" in graphed and work.offload_modules, "moe beside offloaded modules", _OFFLOADED),
        (redraws and work.has_dropout(job.framework), "recomputed dropout", RECOMPUTE),
    ]
    if stashes_experts(work):  # or the capture stops where the host reads the token counts
        clashes += [
            (work.dispatcher != "hybridep", "unpadded experts without hybridep", DISPATCHER),
            (not work.grouped_gemm, "unpadded experts without grouped_gemm", ""),
            (work.offload or _INSIDE_EXPERTS & {*work.offload_modules}, "offloaded experts", ""),
        ]
    for applies, what, key in clashes:
        if applies:
            involves = (key, MODULES) if key == RECOMPUTE else (key,) * bool(key)
            yield Obstacle(_GRAPHS, f"Megatron cannot capture {what}; change this list", involves)


def optimizer_copies(work: Workload) -> int:
    return work.dp * work.cp // work.zero_group if work.zero and work.zero_group else 1


def stashes_experts(work: Workload) -> bool:
    """Whether a graph of the whole step needs the experts' buffers sized in advance."""
    is_whole = "full_iteration" in work.cuda_graphs
    return is_whole and bool(work.model.experts) and not work.expert_padding


def is_hybrid(work: Workload) -> bool:
    """Whether it takes Megatron's hybrid model, and not the GPT with delta nets in some layers."""
    pattern = work.model.layer_pattern
    if not pattern or not has_paired_blocks(pattern):
        return bool(pattern)
    counts = work.layers_per_stage + work.recomputed_counts
    return not work.balance and any(count % 2 for count in counts)


def has_paired_blocks(pattern: str) -> bool:
    """Whether each two symbols are one of the GPT's layers, of which some have a delta net."""
    is_paired = set(pattern[::2]) <= {"G", "*"} and set(pattern[1::2]) <= {"E", "-"}
    return is_paired and "G" in pattern and len(pattern) % 2 == 0


def _scales_late(work: Workload) -> bool:
    return work.dtype == "fp8" and work.fp8_recipe == "delayed"


def _recomputed_modules(work: Workload) -> tuple[str, ...]:
    return ("core_attn",) if work.recompute == "selective" else work.recompute_modules
