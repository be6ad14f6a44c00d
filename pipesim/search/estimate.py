"""Quick opinions of layouts and schedules, from a few prices that many of them share.

An estimate only decides what is simulated first. A bound is never above the simulated time, and
only bounds rule anything out for certain.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from pipesim.balance.search import with_stand_in
from pipesim.cost.price import price
from pipesim.cost.table import StageCost
from pipesim.schedule.actions import KIND, PAIRED, STAGE, Pass, Schedule
from pipesim.schedule.catalog import AUTO, generate
from pipesim.schedule.shape import Shape
from pipesim.search.space import Layout, Option, Space
from pipesim.sim.durations import Floats
from pipesim.spec.document import Recompute
from pipesim.spec.job import Job, Workload
from pipesim.units import GIB

# No framework keeps less per parameter: weights, gradients, and Adam's moments with what a master
# copy adds. ZeRO level n shards the last n of them.
LEAST_STATE_BYTES = (2, 2, 10)
MEMORY_DOUBT = 1.02  # an estimate this far over the limit is still worth a simulation
_IN_FLIGHT = np.array([[1, -1, -1, 0], [1, -1, 0, -1]])  # by Pass: until I, and until W


class Opinion(NamedTuple):
    """Sorts what is expected to fit by its time, and the rest after it by how full it is."""

    fullness: float  # 1 for whatever is expected to fit
    estimate_s: float
    bound_s: float  # infinite if it certainly does not fit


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

    def seconds(self, habits: Habits) -> float:
        backward_s = self.input_s + self.weight_s if habits.splits else self.backward_s
        return self.forward_s + backward_s - habits.pairs * self.hidden_s


class Parts(NamedTuple):
    """`layer` is the mean of the model's. `stage` is what any stage costs, and not in the others."""

    embedding: Part
    layer: Part
    head: Part
    stage: Part


class State(NamedTuple):
    """What does not depend on the micro-batch. Triples are: any rank, an end's extra, a layer."""

    static_bytes: tuple[float, float, float]
    sync_s: tuple[float, float, float]
    update_s: float
    overlaps: bool
    tied_s: float
    gathering_s: float  # per layer and micro-batch, under ZeRO-2 and 3
    send_s: float
    message_bytes: float
    usable_bytes: tuple[float, float]  # allocatable at full memory, and lost per share of it


class Habits(NamedTuple):
    """Of a schedule. In flight is by rank, in micro-batches of the rank's whole share."""

    until_input: Floats
    until_weight: Floats
    last_stage_in_flight: int
    splits: bool
    pairs: bool


class Estimator:
    def __init__(self, space: Space) -> None:
        self.space, self.layers = space, space.model.layers
        self.prices = 0  # how many layouts were priced, which is most of the work
        what_if = space.document.what_if
        self._is_plain = not (what_if.ranks or what_if.seq_lens)  # else it may run faster
        self._routed = sum(map(space.model.routed_parameters, range(self.layers)))
        self._dense = space.model.parameters - self._routed
        self._parts, self._state = cache(self._priced_parts), cache(self._priced_state)
        self._states_batch = space.document.parallel.interleave_num

    @property
    def fewest_devices(self) -> int:
        """With fewer, the model's state cannot fit however it is sharded."""
        size = (self._dense + self._routed) * sum(LEAST_STATE_BYTES)
        return int(size / (self.space.cluster.accelerator.memory_gib * GIB)) * self._is_plain

    def unpriced(self, layout: Layout, memory_share: float) -> Opinion:
        """From the parameter count alone."""
        own = (self._dense + self._routed / layout.ep) / (layout.pp * layout.tp)
        shard = (self._dense + self._routed) / self.space.cluster.devices
        whole = len(LEAST_STATE_BYTES) - layout.zero
        size = own * sum(LEAST_STATE_BYTES[:whole]) + shard * sum(LEAST_STATE_BYTES[whole:])
        fullness = size / (memory_share * self.space.cluster.accelerator.memory_gib * GIB)
        return Opinion(max(1.0, fullness), 0.0, math.inf if fullness > 1 and self._is_plain else 0)

    def of_layout(self, layout: Layout) -> Opinion:
        """Whatever the schedule: the work spread perfectly, or one micro-batch there and back."""
        embedding, layer, head, _ = self.parts(layout, "none")
        whole = Part(
            *(e + self.layers * n + h for e, n, h in zip(embedding, layer, head, strict=True))
        )
        microbatches, options = self.space.microbatches(layout), self.space.options(layout)
        work_s = whole.forward_s + min(whole.backward_s, whole.input_s + whole.weight_s)
        may_pair = (
            any(
                habits_of(option.job).pairs
                for option in options
                if option.job.shape.chunks == 2 or not option.entry.name
            )
            if whole.hideable_s
            else False
        )
        bound_s = microbatches * (work_s - may_pair * whole.hideable_s) / layout.pp
        estimate_s = microbatches * (work_s - may_pair * whole.hidden_s) / layout.pp
        if self.space.document.training.sync_optimizer:
            round_trip_s = whole.forward_s + whole.input_s - may_pair * whole.hideable_s
            bound_s = max(bound_s, round_trip_s)
            most_stages = max(option.job.shape.stages for option in options)
            estimate_s = max(estimate_s + work_s * (layout.pp - 1) / most_stages / 3, round_trip_s)
        return Opinion(1.0, estimate_s, bound_s * self._is_plain)

    def of_option(self, layout: Layout, option: Option, memory_share: float) -> tuple[float, float]:
        """The fullness and the step time, with layers dealt to the ranks by time and memory."""
        job, habits = option.job, habits_of(option.job)
        state = self._state(layout._replace(micro_batch=self._states_batch))
        seconds, fullness = self._by_rank_and_layers(layout, option, state, memory_share)
        seconds = np.where(fullness <= MEMORY_DOUBT, seconds, math.inf)
        load_s, full = (self._least_peak(table, job) for table in (seconds, fullness))
        if math.isinf(load_s):
            return max(full, MEMORY_DOUBT), math.inf
        ranks, chunks, microbatches = job.shape.ranks, job.shape.chunks, job.shape.microbatches
        send_s = state.send_s * layout.micro_batch / self._states_batch
        load_s = max(load_s + 2 * send_s * chunks * job.blocking, send_s * chunks)
        idle_stages = (ranks - 1) / (3 if habits.splits else 1)
        idle_stages += (chunks - 1) * max(0, ranks - microbatches)
        idle_s = idle_stages * (load_s / chunks + 2 * send_s)
        _, end_s, layer_s = state.sync_s
        exposed_s = layer_s * self.layers / ranks / (2 * chunks if state.overlaps else 1)
        closing_s = state.update_s + state.tied_s + end_s + exposed_s
        return 1.0, microbatches * load_s + idle_s + closing_s

    def _least_peak(self, table: Floats, job: Job) -> float:
        """The least that the highest rank can have, from a table by policy, rank and layers."""
        assert isinstance(job.work, Workload)
        if not job.work.balance:
            layers = np.bincount(job.placement, job.work.layers_per_stage).astype(np.int64)
            return float(table[:, np.arange(len(layers)), layers].max(axis=1).min())
        rising = table[..., 1:].reshape(len(table), -1)
        last_dealt = np.partition(rising, self.layers - 1, axis=1)[:, self.layers - 1]
        return float(np.maximum(last_dealt, table[..., 0].max(axis=1)).min())

    def _by_rank_and_layers(
        self, layout: Layout, option: Option, state: State, memory_share: float
    ) -> tuple[Floats, Floats]:
        """Seconds per micro-batch and fullness, by recomputation policy, rank and layer count."""
        job, habits, work = option.job, habits_of(option.job), option.job.work
        assert isinstance(work, Workload)
        counted = work.recompute == "auto" or isinstance(work.recompute, tuple)
        embedding, layer, head, stage = self.parts(layout, "none" if counted else work.recompute)
        redone = self.parts(layout, "full").layer if counted else layer
        ranks, chunks = job.shape.ranks, job.shape.chunks
        first, last = np.eye(ranks)[[job.placement[0], job.placement[-1]], :, None]
        count = np.arange(self.layers + 1)

        def held(part: Part) -> Floats:
            waiting = habits.until_weight - habits.until_input
            return (habits.until_input * part.held_bytes + waiting * part.kept_bytes)[:, None]

        rank_bytes, end_bytes, layer_bytes = state.static_bytes
        if job.framework.keeps_receive_buffers:
            sequences = job.shape.microbatches * layout.micro_batch / self._states_batch
            rank_bytes += 2 * chunks * sequences * state.message_bytes
        logits = habits.last_stage_in_flight * head.held_bytes
        size = rank_bytes + layer.scratch_bytes + (first + last) * end_bytes + last * logits
        size = size + count * (layer_bytes + held(layer))
        saved = np.maximum(held(layer) - held(redone), 1.0)
        limit = max(state.usable_bytes[0] - (1 - memory_share) * state.usable_bytes[1], 1.0)
        if isinstance(work.recompute, tuple):
            wanted = np.bincount(job.placement, work.recompute)[None, :, None]
        elif option.uniform and counted:
            levels = np.arange(self.layers // job.shape.stages + 3)
            wanted = chunks * levels[:, None, None]
        else:
            wanted = np.ceil(np.maximum(size / MEMORY_DOUBT - limit, 0) / saved)[None] * counted
        recomputed = np.minimum(wanted, count)
        gathering_s = state.gathering_s * self._states_batch / layout.micro_batch
        seconds = (
            chunks * stage.seconds(habits)
            + first * embedding.seconds(habits)
            + last * head.seconds(habits)
            + count * (layer.seconds(habits) + gathering_s)
            + recomputed * (redone.seconds(habits) - layer.seconds(habits))
        )
        return seconds, (size - recomputed * saved) / limit

    def parts(self, layout: Layout, recompute: Recompute) -> Parts:
        return self._parts(layout._replace(pp=1, zero=1), recompute)

    def _priced_parts(self, layout: Layout, recompute: Recompute) -> Parts:
        """Passes take the same time at any pp, so one rank with a stage for each part will do."""
        job, work = self._plain(layout)
        work = replace(work, layers_per_stage=(0, self.layers, 0, 0), recompute=recompute)
        job = replace(job, work=work, shape=Shape(1, 4, 1), placement=(0,) * 4)
        embedding, layers, stage, head = np.array(list(map(_part, price(job).stages)))
        layer = (layers - stage) / self.layers
        layer[-1] = layers[-1]  # workspace does not add up
        rows = (embedding - stage, layer, head - stage, stage)
        return Parts(*(Part(*row.tolist()) for row in rows))

    def _priced_state(self, layout: Layout) -> State:
        job, work = self._plain(layout)
        full = price(job)
        empty = price(replace(job, work=replace(work, layers_per_stage=(0,) * layout.pp)))
        static = [[sum(r.static_bytes.values()) for r in costs.ranks] for costs in (empty, full)]
        sync = [
            [s.gather_s + sum(b.seconds for b in s.buckets) for s in c.syncs] for c in (empty, full)
        ]
        send, rank = (
            max((c.send_activation for c in full.stages), key=lambda s: s.seconds),
            full.ranks[0],
        )
        return State(
            static_bytes=self._triple(*static),
            sync_s=self._triple(*sync),
            update_s=rank.update_s,
            overlaps=full.overlap_reduce,
            tied_s=full.tied_exchange_s,
            gathering_s=sum(t.data_s for c in full.stages for t in c.times[:2]) / self.layers,
            send_s=send.seconds,
            message_bytes=send.message_bytes,
            usable_bytes=(
                rank.allocatable_bytes or 0.0,
                (rank.capacity_bytes or 0.0) / (1 + rank.fragmentation),
            ),
        )

    def _triple(self, empty: list[float], full: list[float]) -> tuple[float, float, float]:
        bare = min(empty) if len(empty) > 2 else 0.0
        return bare, (sum(empty) - bare * len(empty)) / 2, (sum(full) - sum(empty)) / self.layers

    def _plain(self, layout: Layout) -> tuple[Job, Workload]:
        self.prices += 1
        return self.space.probe(layout)


def _part(cost: StageCost) -> Part:
    forward, backward, input_grad, weight_grad = cost.times
    return Part(
        *(forward.total_s, backward.total_s, input_grad.total_s, weight_grad.total_s),
        hidden_s=sum(cost.hidden_in_pair_s),
        hideable_s=forward.expert_s + backward.expert_s,
        held_bytes=sum(cost.held),
        kept_bytes=sum(cost.kept_for_weight),
        scratch_bytes=max(map(sum, cost.scratch)),
    )


def habits_of(job: Job) -> Habits:
    if isinstance(job.schedule, Schedule):
        return _habits(job.schedule, job.shape)
    return _habits(with_stand_in(job).schedule if job.schedule == AUTO else job.schedule, job.shape)


@lru_cache(maxsize=4096)
def _habits(schedule: str | Schedule, shape: Shape) -> Habits:
    """A named schedule repeats itself, so a short one shows the habits of a long one."""
    rounds = 3 * max(shape.ranks, shape.group or 0)
    if isinstance(schedule, str) and shape.microbatches > rounds:
        short = _habits(schedule, replace(shape, microbatches=rounds))
        if short.last_stage_in_flight < rounds:
            return short
        scale = shape.microbatches / rounds  # it holds every micro-batch at once
        in_flight = (short.until_input * scale, short.until_weight * scale, shape.microbatches)
        return Habits(*in_flight, short.splits, short.pairs)
    built = generate(schedule, shape) if isinstance(schedule, str) else schedule
    peaks = np.array([_IN_FLIGHT[:, row[:, KIND]].cumsum(axis=1).max(axis=1) for row in built.rows])
    row = built.rows[built.placement[-1]]
    at_head = _IN_FLIGHT[0, row[row[:, STAGE] == built.stages - 1, KIND]]
    until_input, until_weight = peaks.T / np.bincount(built.placement)
    splits = (row[:, KIND] == Pass.INPUT_GRAD).sum() > (row[:, KIND] == Pass.BACKWARD).sum()
    pairs = any(row[:, PAIRED].any() for row in built.rows)
    return Habits(until_input, until_weight, int(at_head.cumsum().max()), bool(splits), pairs)
