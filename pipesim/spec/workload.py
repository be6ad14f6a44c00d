"""Checks a model, a cluster and a layout against each other."""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Any, TypeVar

from pipesim.errors import ScenarioError
from pipesim.spec.document import Document, Recompute, ScheduleEntry
from pipesim.spec.job import Workload, even_split
from pipesim.spec.model import Model
from pipesim.spec.profiles import Accelerator, Framework
from pipesim.spec.section import Section

T = TypeVar("T")


def required(value: T | None, key: str, example: object) -> T:
    if value is None:
        raise ScenarioError(f"missing; add it, for example {example}", key=key)
    return value


def replicas(document: Document) -> int:
    cluster = required(document.cluster, "cluster", "{accelerator: h100, devices: 64}")
    parallel = document.parallel
    if document.model:  # first, since no number of devices would mend it
        _check_tp(parallel.tp, document.model)
    one_replica = parallel.pp * parallel.tp * parallel.cp
    rule = f"pp × tp × cp = {parallel.pp} × {parallel.tp} × {parallel.cp}"
    pipelines, spare = divmod(cluster.devices, parallel.tp * parallel.cp)
    or_else = "" if spare else f", or parallel.pp: {nearest_divisor(pipelines, parallel.pp)}"
    _require_multiple(cluster.devices, one_replica, "cluster.devices", rule, or_else)
    return cluster.devices // one_replica


def microbatches(document: Document) -> int:
    training, dp = document.training, replicas(document)
    batch = required(training.global_batch, "training.global_batch", 256)
    rule = f"dp × micro_batch = {dp} × {training.micro_batch}"
    _require_multiple(batch, dp * training.micro_batch, "training.global_batch", rule)
    count = batch // (dp * training.micro_batch)
    if training.microbatches not in (None, count):
        problem = f"global_batch gives {count} micro-batches; write {count} or remove this key"
        raise ScenarioError(problem, key="training.microbatches")
    return count


def build_workload(
    document: Document,
    accelerator: Accelerator,
    framework: Framework,
    entry: ScheduleEntry,
    entry_key: str,
    stages: int,
) -> Workload:
    assert document.model and document.cluster
    model, cluster = document.model, document.cluster
    parallel, training = document.parallel, document.training
    if entry.costs:
        raise ScenarioError("cannot go with a model; remove it", key=f"{entry_key}.costs")

    def own_or_common(name: str, section: str) -> str:
        return f"{section if getattr(entry, name) is None else entry_key}.{name}"

    split = _first_given(entry.layers_per_stage, parallel.layers_per_stage)
    if isinstance(counts := split, tuple):
        check_split(
            counts, model.layers, stages, own_or_common("layers_per_stage", "parallel"), entry_key
        )
    else:
        counts = even_counts(model.layers, parallel.pp, stages, entry_key)
    unstated: Recompute = "auto" if split == "balanced" else "none"
    recompute = _first_given(entry.recompute, _first_given(training.recompute, unstated))
    if isinstance(recompute, tuple):
        limits = (model.layers,) * stages if split == "balanced" else counts
        _check_recomputed(recompute, limits, own_or_common("recompute", "training"))
    settled: dict[str, Any] = {
        "model": model,
        "accelerator": accelerator,
        "devices_per_node": cluster.devices_per_node or accelerator.devices_per_node,
        "network_gbit": cluster.network_gbit or accelerator.network_gbit,
        "dp": replicas(document),
        "seq_len": required(training.seq_len, "training.seq_len", 8192),
        "sequence_parallel": _first_given(parallel.sequence_parallel, framework.sequence_parallel),
        "tp_overlap": _first_given(parallel.tp_overlap, framework.tp_overlap),
        "dp_overlap": _first_given(parallel.dp_overlap, framework.dp_overlap),
        "flash_attention": _first_given(training.flash_attention, framework.flash_attention),
        "vocab_parallel": _first_given(entry.vocab_parallel, parallel.vocab_parallel),
        "layers_per_stage": counts,
        "balance": split == "balanced",
        "recompute": recompute,
        "unexplained_gib": (document.measured and document.measured.unexplained_gib) or 0.0,
    }
    workload = Workload(**_as_written(parallel, training) | settled)
    _check_techniques(workload)
    check_divisions(workload)
    document.what_if.check_workload(workload.seq_len, workload.cp, workload.dtype == "fp8")
    return workload


_FIELDS = {field.name for field in fields(Workload)}


def _as_written(*sections: Section) -> dict[str, Any]:
    """The keys that a workload holds under their own names."""
    return {key: own[key] for own in map(vars, sections) for key in _FIELDS & own.keys()}


def check_divisions(work: Workload) -> None:
    """Raise ScenarioError unless every parallel size divides what it splits."""
    model = work.model
    _check_tp(work.tp, model)
    _require_divisor(work.cp, work.seq_len, "parallel.cp", f"seq_len {work.seq_len}")
    if work.ep > 1 and not model.experts:
        raise ScenarioError("the model has no experts; use 1", key="parallel.ep")
    if model.experts:
        devices = f"the {work.rank_devices} devices of a rank"
        _require_divisor(work.expert_tp, work.rank_devices, "parallel.etp", devices)
        groups = work.rank_devices // work.expert_tp
        both = f"both the {model.experts} experts and devices / (pp × etp) = {groups}"
        _require_divisor(work.ep, math.gcd(model.experts, groups), "parallel.ep", both)
    sharers = work.dp * work.cp
    _require_divisor(work.zero_group or 1, sharers, "parallel.zero_group", f"dp × cp = {sharers}")
    rule = f"interleave_num = {work.interleave_num}"
    _require_multiple(work.micro_batch, work.interleave_num, "training.micro_batch", rule)
    if work.dtype == "fp8" and not work.accelerator.fp8_tflops:
        raise ScenarioError(f"{work.accelerator.name} has no FP8; use bf16", key="training.dtype")
    if work.bucket_ends and work.bucket_mib:
        raise ScenarioError("give this or bucket_mib, not both", key="parallel.bucket_ends")
    if work.bucket_ends and list(work.bucket_ends) != (rising := sorted(set(work.bucket_ends))):
        raise ScenarioError(f"must increase, as {rising} does", key="parallel.bucket_ends")


def _check_techniques(work: Workload) -> None:
    if work.expert_padding and not work.expert_capacity:
        problem = "pads to a capacity; add training.expert_capacity, for example 1"
        raise ScenarioError(problem, key="training.expert_padding")
    if work.vocab_parallel and work.model.mtp_layers:
        problem = "the prediction layers need the whole head on the last stage"
        raise ScenarioError(
            f"{problem}; use false, or mtp_layers: 0", key="parallel.vocab_parallel"
        )
    if work.frozen_layers > (layers := work.model.layers):
        problem = f"the model has {layers} layers; use at most {layers}"
        raise ScenarioError(problem, key="training.frozen_layers")


def _check_tp(tp: int, model: Model) -> None:
    if all(part.takes_tp(tp) for part in model.spec.parts):
        return
    heads = model.divisible_heads
    what = f"the {heads} {'attention' if heads == model.heads else 'key-value'} heads"
    _require_divisor(tp, heads, "parallel.tp", what)


def check_split(split: tuple[int, ...], layers: int, stages: int, key: str, entry_key: str) -> None:
    if len(split) == stages and sum(split) == layers:
        return
    fix = f"use {list(even_split(layers, stages))} or even"
    if len(split) != stages and not key.startswith(entry_key):
        fix += f", or give {entry_key} a layers_per_stage of its own"
    raise ScenarioError(
        f"places {sum(split)} layers on {len(split)} stages, but the model has {layers} "
        f"and {entry_key} has {stages} stages (pp × chunks); {fix}",
        key=key,
    )


def even_counts(layers: int, ranks: int, stages: int, entry_key: str) -> tuple[int, ...]:
    if stages <= layers:
        return even_split(layers, stages)
    if stages <= layers + 2:  # the head, and then the embedding, get a stage to themselves
        return (0,) * (stages - layers - 1) + (1,) * layers + (0,)
    chunks = -(-stages // ranks)
    fix = f"use at most {max(1, layers // chunks)}"
    fix += f", or fewer than {chunks} chunks in {entry_key}" * (chunks > 1)
    problem = f"{layers} layers cannot fill {stages} stages (pp × chunks)"
    raise ScenarioError(f"{problem}; {fix}", key="parallel.pp")


def _check_recomputed(counts: tuple[int, ...], layers: tuple[int, ...], key: str) -> None:
    if len(counts) != len(layers) or any(map(int.__gt__, counts, layers)):
        raise ScenarioError(
            f"needs one count for each of the {len(layers)} stages, no larger than its layers; "
            f"use {[min(1, count) for count in layers]} or full",
            key=key,
        )


def _first_given(value: T | None, default: T) -> T:
    return default if value is None else value


def _require_multiple(value: int, factor: int, key: str, rule: str, or_else: str = "") -> None:
    if value % factor:
        below = value - value % factor
        fix = f"{below} or {below + factor}" if below else str(factor)
        raise ScenarioError(f"{value} is not a multiple of {rule}; use {fix}{or_else}", key=key)


def _require_divisor(value: int, total: int, key: str, what: str) -> None:
    if total % value:
        fix = nearest_divisor(total, value)
        raise ScenarioError(f"{value} does not divide {what}; use {fix}", key=key)


def divisors(total: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(total) + 1) if total % size == 0]
    return sorted({*small, *(total // size for size in small)})


def nearest_divisor(total: int, wanted: int) -> int:
    return min(divisors(total), key=lambda size: abs(size - wanted), default=1)
