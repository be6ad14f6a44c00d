"""The twin of a job: its ranks, stages, micro-batches and schedule, on a model small enough to run.

It keeps the kind of everything that affects gradients, and shrinks only the sizes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipesim import nn
from pipesim.nn.decoder.assembly import MakeOptimizer, context_of, network_of, pipeline_of
from pipesim.schedule.actions import MICROBATCH, PAIRED, STAGE, Ints, Schedule
from pipesim.sim.result import Result
from pipesim.sim.timeline import Timeline
from pipesim.spec.job import Workload
from pipesim.spec.scenario import build_scenario
from pipesim.verification.coverage import not_executed
from pipesim.verification.halves import move_mlps_on
from pipesim.verification.shrinking import VOCAB, fewer_devices, fewer_layers, smaller_model

PADDING = -100
TOLERANCE = 1e-12  # in float64
MAX_PASSES = 4096  # stages × micro-batches × slices × devices of a rank: a few seconds
DROPOUT = 0.1


@dataclass(frozen=True, eq=False)
class Twin:
    work: Workload
    order: Timeline | Schedule  # a timeline also gives the order across ranks
    tokens: Ints  # the global batch
    labels: Ints
    dtype: DTypeLike = np.float64
    tolerance: float = TOLERANCE
    options: Mapping[str, Any] = field(default_factory=dict)  # of `nn.Transformer`
    cut: str | None = None  # what is missing from a schedule that is too large to run whole
    not_executed: tuple[str, ...] = ()
    shared: tuple[int, ...] = ()  # the stages whose MLP runs on the next stage

    def __str__(self) -> str:
        work = self.work
        sizes = [f"{n} {size}" for n in ("dp", "tp", "cp", "ep") if (size := getattr(work, n)) > 1]
        layers = f"{work.model.layers} layer{'s' * (work.model.layers > 1)}"
        return ", ".join(
            [f"{layers} of width {work.model.hidden}", np.dtype(self.dtype).name, *sizes]
        )

    @property
    def schedule(self) -> Schedule:
        return self.order.graph.schedule if isinstance(self.order, Timeline) else self.order

    def on_one_stage(self) -> Twin:
        """The same model, neither cut nor recomputed."""
        uncut: dict[str, Any] = {"layers_per_stage": (self.work.model.layers,), "recompute": "none"}
        work = replace(self.work, **uncut, recompute_modules=(), vocab_parallel=False)
        return replace(self, work=work, options={**self.options, "pieces": ()})

    def on_one_device(self) -> Twin:
        plain = self.on_one_stage()
        return replace(plain, work=replace(plain.work, dp=1, tp=1, cp=1, ep=1, etp=None))

    def network(self) -> nn.Transformer:
        network = network_of(self.work, dtype=self.dtype, **self.options)
        if self.shared and len(self.work.layers_per_stage) > 1:
            move_mlps_on(network, self.work, self.shared)
        return network.set_train() if self.options.get("dropout") else network

    def step(self, optimizer: MakeOptimizer = nn.SGD, **options: Any) -> nn.TrainOneStepCell:
        """A new stack with new weights. `options` go to the step cell."""
        network, schedule = self.network(), self.schedule
        piped = pipeline_of(network, self.work.interleave_num, schedule.microbatches, self.order)
        context = context_of(self.work, schedule.ranks)
        cell = nn.TrainOneStepWithLossScaleCell if "scale_sense" in options else nn.TrainOneStepCell
        return cell(piped, optimizer(network.trainable_params()), context=context, **options)


def twin_of(
    result: Result,
    *,
    hidden: int = 16,
    seq_len: int = 8,
    dtype: DTypeLike = np.float64,
    max_microbatches: int | None = None,
    full: bool = False,
    shares_layers: bool = False,
) -> Twin:
    """With `full`, the schedule is never cut, however long that takes."""
    schedule = result.schedule
    job = result.job
    given = result.workload or _stand_in(schedule.stages, schedule.vocab_slots is not None)
    work = fewer_devices(given)
    # Pieces of equal cost get shorter along the sequence.
    pieces = [2 if job.balanced_pieces and n == 0 else 1 for n in range(schedule.splits)]
    blocks = sum(pieces) * work.tp * (2 * work.cp if work.cp > 1 else 1)
    seq_len = blocks * math.ceil(seq_len / blocks)
    passes_per_visit = work.rank_devices * work.interleave_num * schedule.splits
    passes_per_visit *= 4 if {*(given.model.layer_pattern or "")} & {*"MG"} else 1  # their tape
    kept = schedule if full else _affordable(schedule, passes_per_visit, max_microbatches)
    layers, recomputed, shared = fewer_layers(given, kept.stages, shares_layers)
    work = replace(
        work,
        seq_len=seq_len,
        layers_per_stage=layers,
        recompute=recomputed if isinstance(given.recompute, tuple) else given.recompute,
        frozen_layers=given.frozen_layers and max(1, sum(layers) // 2),
    )
    work = replace(work, model=smaller_model(given.model, work, sum(layers), hidden, kept.ranks))
    options = {
        "regather_inputs": job.framework.regathers_inputs,
        "dropout": DROPOUT * given.has_dropout(job.framework),
        "pieces": tuple(pieces) if len(pieces) > 1 else (),
    }
    tokens, labels = ragged_batch(work.dp * kept.microbatches * work.micro_batch, seq_len)
    return Twin(
        work,
        result.timeline if kept is schedule else kept,
        tokens,
        labels,
        dtype,
        tolerance=TOLERANCE if np.dtype(dtype) == np.float64 else 1e-4,
        options=options,
        cut=_what_was_cut(schedule, kept),
        not_executed=not_executed(result, work.model),
        shared=shared,
    )


def quick_twin(result: Result, full: bool = False) -> Twin:
    """The one that `verify` runs. Its `work` does not show that stages share layers."""
    return twin_of(result, full=full, shares_layers=True)


def ragged_batch(rows: int, seq_len: int) -> tuple[Ints, Ints]:
    """Rows have unequal numbers of labels, so that a mean of means differs from the mean."""
    random = np.random.default_rng(0)
    text = random.integers(VOCAB, size=(rows, seq_len + 1))
    shortest = min(2, seq_len)  # a lone token attends only to itself
    lengths = shortest + random.permutation(rows) * 5 % (seq_len - shortest + 1)
    return text[:, :-1], np.where(np.arange(seq_len) < lengths[:, None], text[:, 1:], PADDING)


def _stand_in(stages: int, shares_head: bool) -> Workload:
    """Direct costs name no model, so each stage gets one Llama layer."""
    settings = {
        "model": {"layers": 1, "hidden": 16, "heads": 4, "kv_heads": 2, "vocab": VOCAB},
        "cluster": {"accelerator": "h100", "devices": 1},
        "parallel": {"pp": 1, "zero": 0},
        "training": {"seq_len": 8, "global_batch": 1},
        "schedules": "gpipe",
    }
    work = build_scenario(settings).changed({"model.gated_mlp": True}).jobs[0].work
    assert isinstance(work, Workload)
    return replace(work, layers_per_stage=(1,) * stages, vocab_parallel=shares_head)


def _affordable(schedule: Schedule, passes_per_visit: int, most: int | None) -> Schedule:
    """The actions of the first micro-batches and stages. A part of a valid order is valid.

    Stages go only once four micro-batches are too many, and every rank keeps one.
    """
    last_to_start = max(schedule.placement.index(rank) for rank in range(schedule.ranks))
    stages = min(schedule.stages, max(MAX_PASSES // (4 * passes_per_visit), last_to_start + 1))
    count = min(max(2, MAX_PASSES // (stages * passes_per_visit)), most or MAX_PASSES)
    if stages == schedule.stages and count >= schedule.microbatches:
        return schedule
    if len(schedule.routes) > 1:
        return _first_of_each_route(schedule, max(1, count // len(schedule.routes)))
    if stages == schedule.stages:
        return schedule.first(count)
    rows = [row[row[:, STAGE] < stages] for row in schedule.first(count).rows]
    for row in rows:
        row[:, PAIRED] = False
    return Schedule.of(rows)


def _first_of_each_route(schedule: Schedule, count: int) -> Schedule:
    """So that every copy of a stage still gets a gradient."""
    routes = list(map(tuple, schedule.homes.T.tolist()))
    stays = np.array([routes[:number].count(route) < count for number, route in enumerate(routes)])
    numbers = np.where(stays, stays.cumsum() - 1, len(routes))
    rows = [row.copy() for row in schedule.rows]
    for row in rows:
        row[:, MICROBATCH] = numbers[row[:, MICROBATCH]]
    return Schedule.of(rows).first(int(stays.sum()))


def _what_was_cut(whole: Schedule, kept: Schedule) -> str | None:
    sizes = {
        "micro-batches": (kept.microbatches, whole.microbatches),
        "stages": (kept.stages, whole.stages),
    }
    parts = [f"{some:,} of {all_:,} {name}" for name, (some, all_) in sizes.items() if some < all_]
    return f"the first {' and '.join(parts)}" if parts else None
