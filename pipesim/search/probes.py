"""The few prices behind many estimates. Passes do not depend on pp, nor state on the batch."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pipesim.balance.rates import sync_seconds
from pipesim.balance.search import Limit
from pipesim.cost.price import price
from pipesim.cost.table import Costs, ErrorBars, RankCost, StageCost
from pipesim.cost.workload import price_passes
from pipesim.search.options import Mode
from pipesim.search.space import Layout, Space
from pipesim.sim.durations import Floats
from pipesim.spec.job import Job, Workload

KEEP, REDO = Mode("none"), Mode("full")


class Part(NamedTuple):
    """One micro-batch through a part of the model. The fields may be arrays."""

    forward_s: Any
    backward_s: Any
    input_s: Any
    weight_s: Any
    hidden_s: Any  # in a pair
    held_bytes: Any
    kept_bytes: Any
    scratch_bytes: Any

    def seconds(self, splits: Any, pairs: Any) -> Any:
        """Forward and backward, for one schedule's habits or for arrays of them."""
        splitting_s = self.input_s + self.weight_s - self.backward_s
        return self.forward_s + self.backward_s + splits * splitting_s - pairs * self.hidden_s


class Parts(NamedTuple):
    """`layer` is the model's mean. `stage` is what any stage costs, and is not in the others."""

    embedding: Part
    layer: Part
    head: Part
    stage: Part
    whole: Part
    kinds: Floats  # by kind of layer and field of Part
    kind_of_layer: bytes


class State(NamedTuple):
    """Triples are what any rank has, what an end of the model adds, and what a layer adds."""

    static_bytes: tuple[float, float, float]
    sync_s: tuple[float, float, float]
    update_s: float  # with the exchange of tied gradients
    overlaps: bool
    gathering_s: float  # per layer under ZeRO-2 and 3, for one sequence; more sequences hide it
    send_s: float  # per sequence, as is the next
    message_bytes: float
    least_bytes: float  # the mean over the ranks under any split, as is the next
    least_update_s: float
    rank: RankCost
    error_bars: ErrorBars | None

    def limit_bytes(self, limit: Limit) -> float:
        return limit.allocatable_bytes(self.rank, self.error_bars)

    def closing_s(self, layers: float, chunks: Any) -> Any:
        """What follows the last backward of a rank with this many layers."""
        _, end_s, layer_s = self.sync_s
        return self.update_s + end_s + layer_s * layers / (4 * chunks if self.overlaps else 1)


class Probes:
    def __init__(self, space: Space) -> None:
        self._space, self._layers = space, space.model.layers
        self.count = 0  # of the layouts priced, which is most of an estimate's work
        self._parts, self._state = cache(self._priced_parts), cache(self._priced_state)
        self._leaner = cache(self._priced_leaner)

    def parts(self, layout: Layout, mode: Mode = KEEP) -> Parts:
        return self._parts(layout[1:5], layout[6:], mode)

    def leaner(self, layout: Layout, modes: tuple[Mode, ...]) -> Floats:
        """The bytes that a layer holds, and the seconds of its backward, by mode."""
        return self._leaner(layout[1:5], layout[6:], modes)

    def state(self, layout: Layout) -> State:
        return self._state(layout[:6], layout.dispatcher)

    def _priced_parts(self, sizes: Any, rest: Any, mode: Mode) -> Parts:
        """One rank, with a stage for the embedding, each kind of layer, nothing, and the head."""
        self.count += 1
        layout = Layout._make((1, *sizes, 1, *rest))
        job = self._space.probe(layout, layout.micro_batch)
        work = job.work
        assert isinstance(work, Workload)
        spec, modules = work.spec, mode.modules or work.recompute_modules
        split = (0, *(1,) * len(spec.kinds), 0, 0)
        work = replace(
            work, layers_per_stage=split, recompute=mode.recompute, recompute_modules=modules
        )
        shape = replace(job.shape, chunks=len(split))
        job = replace(job, work=work, shape=shape, placement=(0,) * len(split))
        rows = np.array(list(map(_part, price_passes(job, work, spec.kinds))))
        stage = rows[-2].copy()
        rows[:, :-1] -= stage[:-1]  # workspace does not add up
        kinds = rows[1:-2]
        kinds[[kind.frozen for kind in spec.kinds], 1:-1] = 0  # as on the first stage: no backward
        layers = np.bincount(list(spec.kind_of_layer)) @ kinds
        layer = np.append(layers[:-1] / self._layers, kinds[:, -1].max())
        found = (rows[0], layer, rows[-1], stage, rows[0] + layers + rows[-1])
        embedding, mean, head, empty, whole = (Part(*row.tolist()) for row in found)
        return Parts(embedding, mean, head, empty, whole, kinds, spec.kind_of_layer)

    def _priced_leaner(self, sizes: Any, rest: Any, modes: tuple[Mode, ...]) -> Floats:
        layers = [self._parts(sizes, rest, mode).layer for mode in modes]
        return np.array([(layer.held_bytes, layer.backward_s) for layer in layers]).T

    def _priced_state(self, sizes: Any, dispatcher: Any) -> State:
        self.count += 1
        batch = self._space.document.parallel.interleave_num
        job = self._space.probe(Layout._make((*sizes, batch, dispatcher)), batch)
        full, empty = price(job), price(_without_layers(job))
        static = [[sum(r.static_bytes.values()) for r in costs.ranks] for costs in (empty, full)]
        send = max((cost.send_activation for cost in full.stages), key=lambda send: send.seconds)
        gathering_s = sum(time.data_s for cost in full.stages for time in cost.times[:2])
        least_bytes, least_update_s = _least_state(full, empty)
        return State(
            static_bytes=self._triple(*static),
            sync_s=self._triple(sync_seconds(empty), sync_seconds(full)),
            update_s=full.ranks[0].update_s + full.tied_exchange_s,
            overlaps=full.overlap_reduce,
            gathering_s=gathering_s / self._layers * batch,
            send_s=send.seconds / batch,
            message_bytes=send.message_bytes / batch,
            least_bytes=least_bytes,
            least_update_s=least_update_s,
            rank=full.ranks[0],
            error_bars=full.error_bars,
        )

    def _triple(self, empty: list[float], full: list[float]) -> tuple[float, float, float]:
        bare = min(empty) if len(empty) > 2 else 0.0
        return bare, (sum(empty) - bare * len(empty)) / 2, (sum(full) - sum(empty)) / self._layers


def _without_layers(job: Job) -> Job:
    assert isinstance(job.work, Workload)
    return replace(job, work=replace(job.work, layers_per_stage=(0,) * job.shape.ranks))


def _least_state(full: Costs, empty: Costs) -> tuple[float, float]:
    """Without buffers, which vary with the split, and without a tied table's second copy."""

    def own(rank: RankCost) -> tuple[float, float]:
        return sum(rank.static_bytes.values()) - rank.static_bytes["buffers"], rank.update_s

    total = np.sum(list(map(own, full.ranks)), axis=0)
    size, seconds = total - np.multiply(own(empty.ranks[0]), full.tied_exchange_s > 0)
    return size / len(full.ranks), seconds / len(full.ranks)


def _part(cost: StageCost) -> Part:
    forward, backward, input_grad, weight_grad = cost.times
    return Part(
        forward_s=forward.total_s,
        backward_s=backward.total_s,
        input_s=input_grad.total_s,
        weight_s=weight_grad.total_s,
        hidden_s=sum(cost.hidden_in_pair_s),
        held_bytes=sum(cost.held),
        kept_bytes=sum(cost.kept_for_weight),
        scratch_bytes=max(map(sum, cost.scratch[:2])),
    )
