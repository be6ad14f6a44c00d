"""The few prices behind many estimates. Passes do not depend on pp, nor state on the batch."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pipesim.balance.rates import sync_seconds
from pipesim.cost.price import price
from pipesim.cost.table import StageCost
from pipesim.schedule.shape import Shape
from pipesim.search.space import Layout, Space
from pipesim.spec.document import Recompute


class Part(NamedTuple):
    """One micro-batch through a part of the model."""

    forward_s: float
    backward_s: float
    input_s: float
    weight_s: float
    hidden_s: float  # in a pair
    hideable_s: float
    held_bytes: float
    kept_bytes: float
    scratch_bytes: float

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


class State(NamedTuple):
    """Triples are what any rank has, what an end of the model adds, and what a layer adds."""

    static_bytes: tuple[float, float, float]
    sync_s: tuple[float, float, float]
    update_s: float  # with the exchange of tied gradients
    overlaps: bool
    gathering_s: float  # per layer under ZeRO-2 and 3, for one sequence; more sequences hide it
    send_s: float  # per sequence, as is the next
    message_bytes: float
    allocatable_bytes: float
    unfragmented_bytes: float

    def limit_bytes(self, memory_share: float) -> float:
        return max(self.allocatable_bytes - (1 - memory_share) * self.unfragmented_bytes, 1.0)

    def closing_s(self, layers: float, chunks: Any) -> Any:
        """What follows the last backward of a rank with this many layers."""
        _, end_s, layer_s = self.sync_s
        return self.update_s + end_s + layer_s * layers / (4 * chunks if self.overlaps else 1)


class Probes:
    def __init__(self, space: Space) -> None:
        self._space, self._layers = space, space.model.layers
        self.count = 0  # of the layouts priced, which is most of an estimate's work
        self._parts, self._state = cache(self._priced_parts), cache(self._priced_state)

    def parts(self, layout: Layout, recompute: Recompute) -> Parts:
        return self._parts(layout.tp, layout.cp, layout.ep, layout.micro_batch, recompute)

    def state(self, layout: Layout) -> State:
        return self._state(layout.pp, layout.tp, layout.cp, layout.ep, layout.zero)

    def _priced_parts(self, tp: int, cp: int, ep: int, batch: int, recompute: Recompute) -> Parts:
        """One rank, with a stage for each part."""
        self.count += 1
        job, work = self._space.probe(Layout(1, tp, cp, ep, 1, batch))
        work = replace(work, layers_per_stage=(0, self._layers, 0, 0), recompute=recompute)
        job = replace(job, work=work, shape=Shape(1, 4, 1), placement=(0,) * 4)
        embedding, layers, stage, head = np.array(list(map(_part, price(job).stages)))
        layer = (layers - stage) / self._layers
        layer[-1] = layers[-1]  # workspace does not add up
        rows = (
            embedding - stage,
            layer,
            head - stage,
            stage,
            embedding + layers + head - 3 * stage,
        )
        return Parts(*(Part(*row.tolist()) for row in rows))

    def _priced_state(self, pp: int, tp: int, cp: int, ep: int, zero: int) -> State:
        self.count += 1
        batch = self._space.document.parallel.interleave_num
        job, work = self._space.probe(Layout(pp, tp, cp, ep, zero, batch))
        full = price(job)
        empty = price(replace(job, work=replace(work, layers_per_stage=(0,) * pp)))
        static = [[sum(r.static_bytes.values()) for r in costs.ranks] for costs in (empty, full)]
        send = max((cost.send_activation for cost in full.stages), key=lambda send: send.seconds)
        gathering_s = sum(time.data_s for cost in full.stages for time in cost.times[:2])
        rank = full.ranks[0]
        return State(
            static_bytes=self._triple(*static),
            sync_s=self._triple(sync_seconds(empty), sync_seconds(full)),
            update_s=rank.update_s + full.tied_exchange_s,
            overlaps=full.overlap_reduce,
            gathering_s=gathering_s / self._layers * batch,
            send_s=send.seconds / batch,
            message_bytes=send.message_bytes / batch,
            allocatable_bytes=rank.allocatable_bytes or 0.0,
            unfragmented_bytes=(rank.capacity_bytes or 0.0) / (1 + rank.fragmentation),
        )

    def _triple(self, empty: list[float], full: list[float]) -> tuple[float, float, float]:
        bare = min(empty) if len(empty) > 2 else 0.0
        return bare, (sum(empty) - bare * len(empty)) / 2, (sum(full) - sum(empty)) / self._layers


def _part(cost: StageCost) -> Part:
    forward, backward, input_grad, weight_grad = cost.times
    return Part(
        forward_s=forward.total_s,
        backward_s=backward.total_s,
        input_s=input_grad.total_s,
        weight_s=weight_grad.total_s,
        hidden_s=sum(cost.hidden_in_pair_s),
        hideable_s=forward.expert_s + backward.expert_s,
        held_bytes=sum(cost.held),
        kept_bytes=sum(cost.kept_for_weight),
        scratch_bytes=max(map(sum, cost.scratch[:2])),
    )
