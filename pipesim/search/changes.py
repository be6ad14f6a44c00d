"""The single changes that advice tries, the likeliest first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pipesim.frameworks import framework_of
from pipesim.frameworks.effect import in_effect
from pipesim.schedule.catalog import FAMILIES
from pipesim.search.options import module_ladder
from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.spec.scenario import Scenario
from pipesim.spec.settings import value_at
from pipesim.spec.techniques import GraphedModule

_RECOMPUTE_TITLES = {
    "none": "recompute nothing",
    "selective": "recompute selectively",
    "auto": "recompute only as many layers as each stage needs to fit",
    "full": "recompute every layer",
}


class Change(NamedTuple):
    kind: str  # advice shows only the best change of a kind
    description: str
    settings: dict[str, Any]


_FLASH = Change("attention", "use flash attention", {"training.flash_attention": True})
_FIXED_SHAPES: tuple[GraphedModule, ...] = ("attn", "mamba", "mlp", "moe_router", "moe_preprocess")
_NO_MODULES: dict[str, Any] = {"training.recompute_modules": []}


def speed_ups(scenario: Scenario, result: Result) -> Iterator[Change]:
    work, microbatches = result.workload, result.job.shape.microbatches
    more = f"run {2 * microbatches} micro-batches"
    if work is None:
        doubled = {"training.microbatches": 2 * microbatches}
        yield Change("batch", f"{more}, twice the batch", doubled)
        yield from _other_schedules(scenario, result)
        return
    yield from _balanced(scenario, result)
    if work.recompute == "selective" or any(work.recomputed_counts):
        yield from _recomputing(scenario, result, "none", "selective", "auto")
    if work.micro_batch % 2 == 0:
        yield _micro_batch(work.micro_batch // 2, f"{more} of half the size")
    else:
        batch = 2 * microbatches * work.dp * work.micro_batch
        yield Change("batch", f"{more}, twice the global batch", {"training.global_batch": batch})
    yield from _for_experts(work)
    yield from _other_schedules(scenario, result)
    if not work.vocab_parallel:
        key = _own_key(scenario, result, "parallel", "vocab_parallel")
        yield Change("split", "share the embedding and the head among all ranks", {key: True})
    if not work.dp_overlap and work.dp > 1:
        yield Change("overlap", "overlap data-parallel traffic", {"parallel.dp_overlap": True})
    if not work.tp_overlap and work.tp > 1:
        yield Change("overlap", "overlap tensor-parallel traffic", {"parallel.tp_overlap": True})
    if not work.flash_attention:
        yield _FLASH
    yield from _for_the_host(result, work)
    yield _micro_batch(2 * work.micro_batch, "double the micro-batch size")
    yield from _resized(result, work, factor=0.5)


def memory_savers(scenario: Scenario, result: Result) -> Iterator[Change]:
    work = result.workload
    assert work, "only a model can fail to fit"
    yield from _recomputing(scenario, result, "auto", "selective", "full")
    if work.recompute_modules:  # Megatron recomputes those or whole layers, and not both
        for kind, title, settings in _recomputing(scenario, result, "auto", "full"):
            yield Change(kind, f"stop recomputing modules and {title}", settings | _NO_MODULES)
    for modules in module_ladder(work.model) if work.recompute == "none" else ():
        changes = {"training.recompute_modules": list(modules)}
        yield Change("recompute", f"recompute {', '.join(modules)}", changes)
    if work.micro_batch % 2 == 0:
        yield _micro_batch(work.micro_batch // 2, "halve the micro-batch size")
    if not work.flash_attention:
        yield _FLASH
    if work.tp > 1 and not work.sequence_parallel:
        yield Change("layout", "use sequence parallelism", {"parallel.sequence_parallel": True})
    if work.loss_chunks == 1 and result.job.framework.family == "torch":  # the others have none
        yield Change("loss", "compute the loss in 8 chunks", {"training.loss_chunks": 8})
    for level in range(work.zero + 1, 4):
        yield Change("zero", f"use ZeRO level {level}", {"parallel.zero": level})
    yield from _balanced(scenario, result)
    yield from _resized(result, work, factor=2)


def _micro_batch(size: int, description: str) -> Change:
    return Change("batch", description, {"training.micro_batch": size})


def _for_the_host(result: Result, work: Workload) -> Iterator[Change]:
    framework = result.job.framework
    if framework.family == "torch" and not work.compile:
        yield Change("host", "compile the layers", {"training.compile": True})
    has_graphs = framework.is_current_megatron and work.accelerator.has_graphs
    has_one_shape = len({*map(sum, result.job.what_if.seq_lens)}) <= 1
    if has_graphs and has_one_shape and not work.cuda_graphs:
        graphed = in_effect(replace(work, cuda_graphs=_FIXED_SHAPES)).cuda_graphs
        title = f"replay {', '.join(graphed)} from CUDA graphs, whose own memory is not counted"
        yield Change("host", title, {"training.cuda_graphs": list(graphed)})


def _for_experts(work: Workload) -> Iterator[Change]:
    if work.model.experts and not work.grouped_gemm:
        yield Change("experts", "run the experts in one call", {"training.grouped_gemm": True})
    if work.model.experts and work.expert_tp > 1:
        whole = {"parallel.etp": 1, "parallel.ep": work.ep * work.expert_tp}
        yield Change("folding", "spread whole experts in place of their slices", whole)
    if work.ep == 1:
        return
    for name in sorted(set(work.accelerator.dispatchers) - {work.dispatcher}):
        yield Change("dispatch", f"use the {name} dispatcher", {"parallel.dispatcher": name})
    if not work.ep_overlap:
        yield Change("overlap", "overlap expert traffic", {"parallel.ep_overlap": True})


def spelled_out(scenario: Scenario, base: Result, change: Change, work: Workload) -> dict[str, Any]:
    """The change's settings, with the split and the recomputation of `work` as counts."""
    counts = {"layers_per_stage": list(work.layers_per_stage), "recompute": work.stated_recompute}
    if "schedules" in change.settings:
        return change.settings | {"schedules": [change.settings["schedules"][0] | counts]}
    if _entry(scenario, base) is not None:
        return change.settings | {f"{base.job.key}.{key}": value for key, value in counts.items()}
    entry = {"name": base.job.schedule, "chunks": base.job.shape.chunks} | counts
    replaced = ("parallel.layers_per_stage", "training.recompute")
    return {k: v for k, v in change.settings.items() if k not in replaced} | {"schedules": [entry]}


def last_resorts(scenario: Scenario, result: Result) -> Iterator[Change]:
    """Larger steps, for a schedule that none of the memory savers makes fit."""
    assert result.workload
    for factor in (4, 8):
        yield from _resized(result, result.workload, factor)
    key = _own_key(scenario, result, "training", "recompute")
    offloaded = {"training.offload_optimizer": True, key: "auto"}
    yield Change("offload", "offload the optimizer to the host", offloaded)
    if result.job.schedule != "1f1b":
        yield Change("schedule", "use 1f1b in its place", {"schedules": [{"name": "1f1b"}]})


def _balanced(scenario: Scenario, result: Result) -> Iterator[Change]:
    asked = next(job.work for job in scenario.jobs if job.key == result.job.key)
    if isinstance(asked, Workload) and not asked.balance:
        key = _own_key(scenario, result, "parallel", "layers_per_stage")
        yield Change("split", "balance the layers over the stages", {key: "balanced"})


def _recomputing(scenario: Scenario, result: Result, *modes: str) -> Iterator[Change]:
    key = _own_key(scenario, result, "training", "recompute")
    return (Change("recompute", _RECOMPUTE_TITLES[mode], {key: mode}) for mode in modes)


def _resized(result: Result, work: Workload, factor: float) -> Iterator[Change]:
    for name, size in (("pp", result.job.shape.ranks), ("tp", work.tp)):
        if (size * factor) % 1 == 0:
            new = int(size * factor)
            yield Change(
                "layout", f"use {name} {new} in place of {size}", {f"parallel.{name}": new}
            )


def _other_schedules(scenario: Scenario, result: Result) -> Iterator[Change]:
    """Those that the framework offers, keeping the entry's choices that suit any schedule."""
    shape = result.job.shape
    entry = _entry(scenario, result) or {}
    kept = {
        key: entry[key]
        for key in ("layers_per_stage", "recompute")
        if isinstance(entry.get(key), str)
    }
    tried = {(job.schedule, job.shape.chunks) for job in scenario.jobs} if not kept else set()
    for name, family in FAMILIES.items():
        if result.workload and name not in framework_of(result.job.framework).schedules:
            continue
        for chunks in sorted({2, 4, 2 * shape.chunks}) if family.any_chunks else [family.chunks]:
            if (name, chunks) not in tried | {(result.job.schedule, shape.chunks)}:
                new = {"name": name} | ({"chunks": chunks} if family.any_chunks else {}) | kept
                title = f"{name} with {chunks} chunks" if family.any_chunks else name
                yield Change("schedule", f"use {title}", {"schedules": [new]})


def _entry(scenario: Scenario, result: Result) -> dict[str, Any] | None:
    """The result's entry as the scenario lists it, or None where none can be set alone."""
    entries = scenario.settings.get("schedules")
    if entries is None or (isinstance(entries, str) and "," in entries):
        return None
    entry = value_at(scenario.settings, result.job.key) if isinstance(entries, list) else entries
    return entry if isinstance(entry, dict) else {"name": entry}


def _own_key(scenario: Scenario, result: Result, section: str, name: str) -> str:
    """The key that changes this schedule alone, if the scenario lists its schedules."""
    return f"{section if _entry(scenario, result) is None else result.job.key}.{name}"
