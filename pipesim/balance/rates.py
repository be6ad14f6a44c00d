"""What one more layer costs on each stage, read off the price list.

Passes, activations and weights add up over a stage's layers. So pricing the job with no layer on
any stage, and then with one of each kind, gives a linear model of every split, what-ifs included.

A split is described to that model by its *contents*: for each stage a 1, whether it has layers,
its kept layers of each kind, and its recomputed layers of each kind.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from pipesim.cost.price import price
from pipesim.cost.table import Costs, RankCost, StageCost
from pipesim.schedule.actions import Ints
from pipesim.sim.durations import Floats
from pipesim.spec.document import Recompute
from pipesim.spec.job import Job, Workload
from pipesim.spec.model import Model

FIXED, OCCUPIED, LAYERS = range(3)  # the contents of a stage; LAYERS is the first of several
# The columns of `Rates.passes`. The first six are numbered as the kinds of task are. What a pair
# hides of a forward and of a backward does not quite add up, but the most that it can hide does.
HIDDEN, HIDEABLE, HELD, KEPT, SCRATCH, COLUMNS = 6, 8, 10, 11, 12, 16
STATIC, BUFFERS, UPDATE, SYNC = range(4)  # the columns of `Rates.steps`


@dataclass(frozen=True, eq=False)
class Rates:
    """A rank's static bytes and update time are shared equally among its stages."""

    passes: Floats  # by stage, content, variant and column: per micro-batch
    steps: Floats  # by stage, content and column: per step
    kinds_before: Floats  # by layer and kind: how many earlier layers have that kind
    variant_of_microbatch: Ints
    empty: Costs  # of the job without layers

    @property
    def layers(self) -> int:
        return len(self.kinds_before) - 1

    def contents(self, splits: Ints, recomputed: Ints) -> Floats:
        """By split, stage and content. A stage recomputes its first layers."""
        kinds = self.kinds_before.shape[1]
        contents = np.empty((*splits.shape, self.steps.shape[1]))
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
    models, kinds_before = _layer_kinds(work.model)
    stages = len(job.placement)
    counted = work.recompute == "auto" or isinstance(work.recompute, tuple)
    modes: list[Recompute] = ["none", "full"] if counted else [work.recompute]

    def priced(model: Model, layers: int, recompute: Recompute) -> Costs:
        probe = replace(work, model=model, layers_per_stage=(layers,) * stages, recompute=recompute)
        return price(replace(job, work=probe))

    empty = priced(models[0], 0, modes[0])
    probes = [empty, empty, *(priced(model, 1, mode) for mode in modes for model in models)]
    passes, steps = _pass_columns(probes), _step_columns(probes, job.placement)
    passes[:, OCCUPIED:] -= passes[:, :OCCUPIED]
    steps[:, OCCUPIED:] -= steps[:, :OCCUPIED]
    # Layers use their workspace and buffers in turn, so these count once, at their smallest.
    steps[:, LAYERS:, STATIC] -= steps[:, LAYERS:, BUFFERS]
    steps[:, OCCUPIED, STATIC] = steps[:, LAYERS:, BUFFERS].min(axis=1)
    passes[:, OCCUPIED, :, SCRATCH:] = passes[:, LAYERS:, :, SCRATCH:].min(axis=1)
    passes[:, LAYERS:, :, SCRATCH:] = 0
    # The embedding's backward comes last, when more layers have freed more.
    passes[0, OCCUPIED, :, SCRATCH + 1 :] = -passes[0, FIXED, :, SCRATCH + 1 :]
    variants = np.array(empty.variant_of_microbatch or (0,) * job.shape.microbatches)
    return Rates(passes, steps, kinds_before, variants, empty)


@lru_cache(maxsize=16)
def _layer_kinds(model: Model) -> tuple[list[Model], Floats]:
    """For each kind of layer a model that has no other, and the running count of the kinds."""
    of_layer = [(model.has_experts(layer), model.window(layer)) for layer in range(model.layers)]
    kinds = list(dict.fromkeys(of_layer))
    models = [
        model.model_copy(
            update={
                "dense_layers": 0 if routed or not model.experts else 10**9,
                "sliding_window": window,
                "full_attention_every": None,
            }
        )
        for routed, window in kinds
    ]
    is_kind = np.array([[own == kind for kind in kinds] for own in [None, *of_layer]], np.float64)
    return models, is_kind.cumsum(axis=0)


def _pass_columns(probes: list[Costs]) -> Floats:
    rows: dict[int, list[float]] = {}  # most stages share one object, so convert it once
    costs = [cost for probe in probes for stages in probe.variants for cost in stages]
    for cost in costs:
        if id(cost) not in rows:
            rows[id(cost)] = _pass_row(cost)
    number = {key: position for position, key in enumerate(rows)}
    table = np.array(list(rows.values()))[[number[id(cost)] for cost in costs]]
    by_probe = table.reshape(len(probes), len(probes[0].variants), -1, COLUMNS)
    return by_probe.transpose(2, 0, 1, 3).copy()


def _pass_row(cost: StageCost) -> list[float]:
    return [
        *map(sum, cost.times),
        cost.send_activation.seconds,
        cost.send_gradient.seconds,
        *cost.hidden_in_pair_s,
        cost.times[0].expert_s,
        cost.times[1].expert_s,
        sum(cost.held),
        sum(cost.kept_for_weight),
        *map(sum, cost.scratch),
    ]


def _step_columns(probes: list[Costs], placement: tuple[int, ...]) -> Floats:
    rank_of = np.array(placement)
    by_rank = np.array([list(map(_rank_row, probe.ranks)) for probe in probes])
    steps = np.empty((len(placement), len(probes), SYNC + 1))
    steps[..., :SYNC] = (by_rank / np.bincount(rank_of)[:, None])[:, rank_of].transpose(1, 0, 2)
    steps[..., SYNC] = np.transpose([sync_seconds(probe) for probe in probes])
    return steps


def _rank_row(cost: RankCost) -> tuple[float, float, float]:
    return sum(cost.static_bytes.values()), cost.static_bytes.get("buffers", 0.0), cost.update_s


def sync_seconds(costs: Costs) -> list[float]:
    """Each stage's data-parallel traffic in a step."""
    return [sync.gather_s + sum(bucket.seconds for bucket in sync.buckets) for sync in costs.syncs]
