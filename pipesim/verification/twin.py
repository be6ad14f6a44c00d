"""The twin of a job: its ranks, stages, micro-batches and schedule, on a model small enough to run.

It keeps the kind of everything that affects gradients, and shrinks only the sizes.
"""

from __future__ import annotations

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
from pipesim.spec.model import Model
from pipesim.spec.model_keys import LatentAttention
from pipesim.spec.scenario import build_scenario
from pipesim.verification.coverage import not_executed
from pipesim.verification.halves import move_mlps_on, shared_stages

PADDING = -100
TOLERANCE = 1e-12  # in float64
MAX_PASSES = 4096  # stages × micro-batches × slices × devices of a rank: a few seconds
_HEADS = 4
_VOCAB = 32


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
        sizes = [f"{name} {size}" for name, size in (("dp", work.dp), ("tp", work.tp)) if size > 1]
        layers = f"{work.model.layers} layer{'s' * (work.model.layers > 1)}"
        return ", ".join(
            [f"{layers} of width {work.model.hidden}", np.dtype(self.dtype).name, *sizes]
        )

    @property
    def schedule(self) -> Schedule:
        return self.order.graph.schedule if isinstance(self.order, Timeline) else self.order

    def on_one_stage(self, tp: int) -> Twin:
        """The same model, neither cut nor recomputed."""
        layers = (self.work.model.layers,)
        work = replace(self.work, tp=tp, layers_per_stage=layers, recompute="none")
        return replace(self, work=work)

    def network(self) -> nn.Transformer:
        network = network_of(self.work, dtype=self.dtype, **self.options)
        if self.shared and len(self.work.layers_per_stage) > 1:
            move_mlps_on(network, self.work, self.shared)
        return network

    def step(self, optimizer: MakeOptimizer = nn.SGD, **options: Any) -> nn.TrainOneStepCell:
        """A new stack with new weights. `options` go to the step cell."""
        network, schedule = self.network(), self.schedule
        piped = pipeline_of(network, self.work.interleave_num, schedule.microbatches, self.order)
        context = context_of(self.work, schedule.ranks)
        update = optimizer(network.trainable_params())
        return nn.TrainOneStepCell(piped, update, context=context, **options)


def twin_of(
    result: Result,
    *,
    hidden: int = 16,
    seq_len: int = 8,
    dtype: DTypeLike = np.float64,
    seed: int = 0,
    max_microbatches: int | None = None,
    full: bool = False,
    shares_layers: bool = False,
) -> Twin:
    """With `full`, the schedule is never cut, however long that takes."""
    schedule = result.schedule
    given = result.workload or _stand_in(schedule.stages)
    work = replace(_fewer_devices(given), seq_len=seq_len)
    passes_per_visit = work.dp * work.tp * work.interleave_num
    kept = schedule if full else _affordable(schedule, passes_per_visit, max_microbatches)
    layers, recomputed, shared = _fewer_layers(given, kept.stages, shares_layers)
    work = replace(
        work,
        model=_smaller_model(given.model, sum(layers), hidden, seq_len),
        layers_per_stage=layers,
        recompute=recomputed if isinstance(given.recompute, tuple) else given.recompute,
    )
    tokens, labels = ragged_batch(work.dp * kept.microbatches * work.micro_batch, seq_len, seed)
    return Twin(
        work,
        result.timeline if kept is schedule else kept,
        tokens,
        labels,
        dtype,
        tolerance=TOLERANCE if np.dtype(dtype) == np.float64 else 1e-4,
        options={"seed": seed, "regather_inputs": result.job.framework.regathers_inputs},
        cut=_what_was_cut(schedule, kept),
        not_executed=not_executed(result) + _lacking(given.model, work.model),
        shared=shared,
    )


def quick_twin(result: Result, full: bool = False) -> Twin:
    """The one that `verify` runs. Its `work` does not show that stages share layers."""
    return twin_of(result, full=full, shares_layers=True)


def ragged_batch(rows: int, seq_len: int, seed: int) -> tuple[Ints, Ints]:
    """Rows have unequal numbers of labels, so that a mean of means differs from the mean."""
    random = np.random.default_rng(seed)
    text = random.integers(_VOCAB, size=(rows, seq_len + 1))
    shortest = min(2, seq_len)  # a lone token attends only to itself
    lengths = shortest + random.permutation(rows) * 5 % (seq_len - shortest + 1)
    return text[:, :-1], np.where(np.arange(seq_len) < lengths[:, None], text[:, 1:], PADDING)


def _stand_in(stages: int) -> Workload:
    """Direct costs name no model, so each stage gets one Llama layer."""
    settings = {
        "model": {"layers": 1, "hidden": 16, "heads": 4, "kv_heads": 2, "vocab": _VOCAB},
        "cluster": {"accelerator": "h100", "devices": 1},
        "parallel": {"pp": 1, "zero": 0},
        "training": {"seq_len": 8, "global_batch": 1},
        "schedules": "gpipe",
    }
    work = build_scenario(settings).changed({"model.gated_mlp": True}).jobs[0].work
    assert isinstance(work, Workload)
    return replace(work, layers_per_stage=(1,) * stages)


def _fewer_devices(work: Workload) -> Workload:
    """Two of each, but four replicas where they shard in several groups."""
    is_grouped = work.zero and work.zero_group and 1 < work.zero_group < work.dp
    slices = min(work.interleave_num, 2)
    return replace(
        work,
        dp=4 if is_grouped else min(work.dp, 2),
        tp=min(work.tp, 2),
        cp=1,
        ep=1,
        zero_group=work.zero_group and min(work.zero_group, work.dp, 2),
        zero_threshold_kib=min(work.zero_threshold_kib, 1),  # the norms then stay whole
        bucket_mib=work.bucket_mib and 2**-8,  # so that a layer fills several buckets
        interleave_num=slices,
        micro_batch=slices,
    )


def _fewer_layers(work: Workload, stages: int, shares: bool) -> tuple[tuple[int, ...], ...]:
    """Per stage, one recomputed layer if it has any, and one stored layer if it has any."""
    counts = [(work.layers_per_stage[s], work.recomputed_layers(s)) for s in range(stages)]
    recomputed = [int(redone > 0) for _, redone in counts]
    layers = [(redone > 0) + (count > redone) for count, redone in counts]
    shared = shared_stages(layers, recomputed) if shares and work.model.norms_per_layer > 1 else ()
    for stage in shared:
        layers[stage + 1] = recomputed[stage + 1] = 0
    is_mixed = work.model.dense_layers or work.model.full_attention_every
    layers[layers.index(max(layers))] += max(0, (2 if is_mixed else 1) - sum(layers))
    return tuple(layers), tuple(recomputed), shared


def _smaller_model(model: Model, layers: int, hidden: int, seq_len: int) -> Model:
    latent = model.latent_attention
    sizes = {
        "name": "twin",
        "source": None,
        "layers": layers,
        "hidden": hidden,
        "heads": _HEADS,
        "kv_heads": _HEADS if model.kv_heads == model.heads else _HEADS // 2,
        "head_dim": hidden // _HEADS,
        "vocab": _VOCAB,
        "ffn_hidden": 2 * hidden,
        "expert_ffn_hidden": hidden,
        "experts": min(model.experts, 4),
        "top_k": min(model.top_k, 2),
        "shared_experts": min(model.shared_experts, 1),
        "dense_layers": min(model.dense_layers, 1),
        "latent_attention": latent
        and LatentAttention(
            query_rank=min(latent.query_rank, 8), kv_rank=8, rope_dim=2, value_dim=4
        ),
        "sliding_window": model.sliding_window and max(2, seq_len // 2),
        "full_attention_every": model.full_attention_every and 2,
        "learned_positions": model.learned_positions and seq_len,
    }
    return model.model_copy(update=sizes)


def _lacking(model: Model, small: Model) -> tuple[str, ...]:
    real, run = ({p.title for kind in m.spec.kinds for p in kind.parts} for m in (model, small))
    return tuple(sorted(real - run))


def _affordable(schedule: Schedule, passes_per_visit: int, most: int | None) -> Schedule:
    """The actions of the first micro-batches and stages. A part of a valid order is valid.

    Stages go only once four micro-batches are too many, and every rank keeps one.
    """
    last_to_start = max(schedule.placement.index(rank) for rank in range(schedule.ranks))
    stages = min(schedule.stages, max(MAX_PASSES // (4 * passes_per_visit), last_to_start + 1))
    microbatches = min(max(2, MAX_PASSES // (stages * passes_per_visit)), most or MAX_PASSES)
    if stages == schedule.stages and microbatches >= schedule.microbatches:
        return schedule
    rows = [
        row[(row[:, STAGE] < stages) & (row[:, MICROBATCH] < microbatches)] for row in schedule.rows
    ]
    for row in rows:
        row[:, PAIRED] = False
    return Schedule.of(rows)


def _what_was_cut(whole: Schedule, kept: Schedule) -> str | None:
    sizes = {
        "micro-batches": (kept.microbatches, whole.microbatches),
        "stages": (kept.stages, whole.stages),
    }
    parts = [f"{some:,} of {all_:,} {name}" for name, (some, all_) in sizes.items() if some < all_]
    return f"the first {' and '.join(parts)}" if parts else None
