"""What one more layer costs on each stage, read off the price list.

Passes, activations and weights add up over a stage's layers. So pricing the job with no layer on
any stage, and then with one of each kind, gives a linear model of every split, what-ifs included.

A split is described to that model by its *contents*: for each stage a 1, whether it has layers,
its kept layers of each kind, and its recomputed layers of each kind.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipesim.cost.price import price
from pipesim.cost.table import Costs, RankCost, StageCost
from pipesim.model.layers import LayerSpec
from pipesim.schedule.actions import Ints
from pipesim.sim.durations import Floats
from pipesim.spec.document import Recompute
from pipesim.spec.job import Job, Workload

FIXED, OCCUPIED, LAYERS = range(3)  # the contents of a stage; LAYERS is the first of several


@dataclass(frozen=True, eq=False)
class Rates:
    """Arrays by stage and content. A *holding* is a stage on a rank; some stages are held twice."""

    # Per micro-batch, and also by variant:
    seconds: Floats  # and by kind of task, from the forward to the sent gradient
    hidden_s: Floats  # what a pair hides of a forward and of a backward
    held_bytes: Floats
    kept_bytes: Floats
    scratch_bytes: Floats  # and by pass
    # Per step:
    sync_s: Floats
    static_bytes: Floats  # by holding, as is the next: a rank's holdings share its own equally
    update_s: Floats

    holdings: Ints  # the stage of each, and its rank
    kinds_before: Floats  # by layer and kind: how many earlier layers have that kind
    variant_of_microbatch: Ints
    empty: Costs  # of the job without layers

    @property
    def layers(self) -> int:
        return len(self.kinds_before) - 1

    def variants(self, microbatches: Any, pieces: Any) -> Any:
        return self.variant_of_microbatch[microbatches] + pieces

    def contents(self, splits: Ints, recomputed: Ints) -> Floats:
        """By split, stage and content. A stage recomputes its first layers."""
        kinds = self.kinds_before.shape[1]
        contents = np.empty((*splits.shape, self.sync_s.shape[1]))
        contents[..., FIXED] = 1
        contents[..., OCCUPIED] = splits > 0
        if kinds == 1:
            kept, again = (splits - recomputed)[..., None], recomputed[..., None]
        else:
            ends = splits.cumsum(axis=-1)
            first, middle, last = (
                self.kinds_before.take(layer, axis=0, mode="clip")
                for layer in (ends - splits, ends - splits + recomputed, ends)
            )
            kept, again = last - middle, middle - first  # type: ignore[assignment]
        if contents.shape[-1] == LAYERS + kinds:
            contents[..., LAYERS:] = kept + again
        else:
            contents[..., LAYERS:-kinds], contents[..., -kinds:] = kept, again
        return contents


def rates_of(job: Job) -> Rates:
    """Kept and recomputed layers are told apart only if the job can have both."""
    work = job.work
    assert isinstance(work, Workload)
    spec, stages = work.spec, len(job.placement)
    counted = work.recompute == "auto" or isinstance(work.recompute, tuple)
    modes: list[Recompute] = ["none", "full"] if counted else [work.recompute]

    def priced(layers: tuple[LayerSpec, ...], recompute: Recompute) -> Costs:
        probe = replace(work, layers_per_stage=(len(layers),) * stages, recompute=recompute)
        return price(replace(job, work=probe), layers * stages)

    empty = priced((), modes[0])
    probes = [empty, empty, *(priced((kind,), mode) for mode in modes for kind in spec.kinds)]
    holdings = np.array(sorted({held for route in job.routes for held in enumerate(route)})).T
    passes, steps = _pass_columns(probes), _step_columns(probes, holdings[1])
    sync = np.transpose([sync_seconds(probe) for probe in probes])
    for table in (passes, steps, sync):
        table[:, OCCUPIED:] -= table[:, :OCCUPIED]
    seconds, hidden, held, kept, scratch = np.split(passes, _PASS_FIELD_ENDS, axis=-1)
    static, buffers, update = np.moveaxis(steps, -1, 0)
    # Layers use their workspace and buffers in turn, so these count once, at their smallest.
    static[:, LAYERS:] -= buffers[:, LAYERS:]
    static[:, OCCUPIED] = buffers[:, LAYERS:].min(axis=1)
    scratch[:, OCCUPIED] = scratch[:, LAYERS:].min(axis=1)
    scratch[:, LAYERS:] = 0
    # The embedding's backward comes last, when more layers have freed more.
    scratch[0, OCCUPIED, :, 1:] = -scratch[0, FIXED, :, 1:]
    is_kind = np.array([-1, *spec.kind_of_layer])[:, None] == np.arange(len(spec.kinds))
    variants = np.array(empty.variant_of_microbatch or (0,) * job.shape.microbatches)
    per_pass, per_step = (
        (seconds, hidden, held[..., 0], kept[..., 0], scratch),
        (sync, static, update),
    )
    return Rates(*per_pass, *per_step, holdings, is_kind.cumsum(0, np.float64), variants, empty)


def _pass_columns(probes: list[Costs]) -> Floats:
    rows: dict[int, list[float]] = {}  # most stages share one object, so convert it once
    costs = [cost for probe in probes for stages in probe.variants for cost in stages]
    for cost in costs:
        if id(cost) not in rows:
            rows[id(cost)] = _pass_row(cost)
    number = {key: position for position, key in enumerate(rows)}
    table = np.array(list(rows.values()))[[number[id(cost)] for cost in costs]]
    by_probe = table.reshape(len(probes), len(probes[0].variants), -1, table.shape[1])
    return by_probe.transpose(2, 0, 1, 3).copy()


_PASS_FIELD_ENDS = [6, 8, 9, 10]  # in `_pass_row`


def _pass_row(cost: StageCost) -> list[float]:
    return [
        *map(sum, cost.times),
        cost.send_activation.seconds,
        cost.send_gradient.seconds,
        *cost.hidden_in_pair_s,
        sum(cost.held),
        sum(cost.kept_for_weight),
        *map(sum, cost.scratch),
    ]


def _step_columns(probes: list[Costs], rank_of: Ints) -> Floats:
    by_rank = np.array([list(map(_rank_row, probe.ranks)) for probe in probes])
    steps: Floats = (by_rank / np.bincount(rank_of)[:, None])[:, rank_of].transpose(1, 0, 2)
    return steps


def _rank_row(cost: RankCost) -> tuple[float, float, float]:
    return sum(cost.static_bytes.values()), cost.static_bytes.get("buffers", 0.0), cost.update_s


def sync_seconds(costs: Costs) -> list[float]:
    """Each stage's data-parallel traffic in a step."""
    return [sync.gather_s + sum(bucket.seconds for bucket in sync.buckets) for sync in costs.syncs]
