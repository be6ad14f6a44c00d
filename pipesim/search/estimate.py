"""Quick opinions of layouts and schedules, from a few prices that many of them share.

An estimate only decides what is simulated first. A bound is never above the simulated time, and
only bounds rule anything out for certain.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pipesim.cost.state import least_bytes
from pipesim.search.habits import Outlines, habits_of, idle_microbatches, outlines_of
from pipesim.search.probes import Part, Probes, State
from pipesim.search.space import Layout, Option, Space
from pipesim.sim.durations import Floats
from pipesim.spec.job import Job, Workload
from pipesim.units import GIB

MEMORY_DOUBT = 1.02  # an estimate this far over the limit is still worth a simulation


class Opinion(NamedTuple):
    """Sorts what is expected to fit by its time, and the rest after it by how full it is."""

    fullness: float  # 1 for whatever is expected to fit
    estimate_s: float
    bound_s: float  # infinite if it certainly does not fit


class Estimator:
    def __init__(self, space: Space) -> None:
        self.space, self.layers = space, space.model.layers
        self.probes = Probes(space)
        self._capacity_bytes = space.cluster.accelerator.memory_gib * GIB
        what_if = space.document.what_if
        self._is_plain = not (what_if.ranks or what_if.seq_lens)  # else it may run faster
        self._routed = space.model.spec.routed_parameters
        self._dense = space.model.parameters - self._routed
        self._least_bytes = least_bytes(space.document.training)
        self._habits = cache(lambda option: habits_of(option.job))
        self._outlines_of: dict[tuple[int, int], Outlines] = {}

    @property
    def fewest_devices(self) -> int:
        """With fewer, the model's state cannot fit however it is sharded."""
        size = (self._dense + self._routed) * sum(self._least_bytes)
        return int(size / self._capacity_bytes) * self._is_plain

    def unpriced(self, layout: Layout, memory_share: float) -> Opinion:
        """From the parameter count alone."""
        fullness = self._least_state_bytes(layout) / (memory_share * self._capacity_bytes)
        return Opinion(max(1.0, fullness), 0.0, math.inf if fullness > 1 and self._is_plain else 0)

    def _least_state_bytes(self, layout: Layout) -> float:
        own = (self._dense + self._routed / layout.ep) / (layout.pp * layout.tp)
        shard = (self._dense + self._routed) / self.space.cluster.devices
        whole = len(self._least_bytes) - layout.zero
        return own * sum(self._least_bytes[:whole]) + shard * sum(self._least_bytes[whole:])

    def of_layout(self, layout: Layout, memory_share: float) -> Opinion:
        """Whatever the schedule. The bound is the work spread perfectly, or one round trip."""
        whole, microbatches = (
            self.probes.parts(layout, "none").whole,
            self.space.microbatches(layout),
        )
        outlines = self._outlines(layout)
        forward_s = whole.forward_s - outlines.pairs.max() * whole.hideable_s
        backward_s = min(whole.backward_s, whole.input_s + whole.weight_s)
        bound_s = microbatches * (forward_s + backward_s) / layout.pp
        if self.space.document.training.sync_optimizer:
            bound_s = max(bound_s, forward_s + whole.input_s)
        room_bytes = memory_share * self._capacity_bytes - self._least_state_bytes(layout)
        fullness, estimates_s = self._spread_evenly(layout, room_bytes, memory_share)
        return Opinion(float(fullness.min()), float(estimates_s.min()), bound_s * self._is_plain)

    def work_s(self, layout: Layout) -> float:
        """Without idle time and recomputation, and so the same for every pp."""
        whole = self.probes.parts(layout, "none").whole
        return float(self.space.microbatches(layout) * whole.seconds(False, True) / layout.pp)

    def roughly(self, layout: Layout, memory_share: float) -> tuple[Floats, Floats]:
        """As `of_option` for each option, with layers that divide at will: hopeful, and quick."""
        state, chunks = self.probes.state(layout), self._outlines(layout).chunks
        rank_bytes, end_bytes, layer_bytes = state.static_bytes
        static = rank_bytes + (2 * end_bytes + self.layers * layer_bytes) / layout.pp
        room_bytes = state.limit_bytes(memory_share) - static - self._buffers(layout, chunks)
        fullness, estimates_s = self._spread_evenly(layout, room_bytes, memory_share)
        gathering_s = state.gathering_s / layout.micro_batch * self.layers / layout.pp
        per_microbatch_s = gathering_s + chunks * self.probes.parts(layout, "none").stage.forward_s
        estimates_s += self.space.microbatches(layout) * per_microbatch_s
        return fullness, estimates_s + state.closing_s(self.layers / layout.pp, chunks)

    def _spread_evenly(
        self, layout: Layout, room_bytes: Floats | float, memory_share: float
    ) -> tuple[Floats, Floats]:
        each, parts = self._outlines(layout), self.probes.parts(layout, "none")
        layer, full = parts.layer, self.probes.parts(layout, "full").layer
        some = self.probes.parts(layout, "selective").layer if each.selective.any() else layer
        visits = each.in_flight * (self.layers / layout.pp)
        excess = visits * layer.held_bytes + (layer.scratch_bytes - room_bytes)
        excess += each.splits / each.chunks * (layer.kept_bytes * self.layers / layout.pp)
        least_held = np.where(each.selective, some.held_bytes, full.held_bytes)
        saved = visits * (layer.held_bytes - least_held)
        share = np.maximum(np.minimum(excess / np.maximum(saved, 1), 1), each.recomputes_all)
        redone_s = np.where(
            each.selective,
            some.backward_s - layer.backward_s,
            share * (full.backward_s - layer.backward_s),
        )
        work_s = parts.whole.seconds(each.splits, each.pairs) + self.layers * redone_s
        seconds = (self.space.microbatches(layout) + each.idle) * work_s / layout.pp
        fullness = 1 + np.maximum(excess - saved, 0) / (memory_share * self._capacity_bytes)
        return fullness, np.where(fullness > 1, math.inf, seconds)

    def _outlines(self, layout: Layout) -> Outlines:
        shape = (layout.pp, self.space.microbatches(layout))
        if shape not in self._outlines_of:
            self._outlines_of[shape] = outlines_of([o.job for o in self.space.options(layout)])
        return self._outlines_of[shape]

    def _buffers(self, layout: Layout, chunks: Any) -> Any:
        """The bytes in receive buffers, where the framework keeps one for every micro-batch."""
        is_kept = self.space.document.training.framework.keeps_receive_buffers
        sequences = self.space.microbatches(layout) * layout.micro_batch * is_kept
        return (2 * chunks - 1) * sequences * self.probes.state(layout).message_bytes

    def of_option(self, layout: Layout, option: Option, memory_share: float) -> tuple[float, float]:
        """The fullness and the step time, with layers dealt to the ranks by time and memory."""
        job, habits, state = option.job, self._habits(option), self.probes.state(layout)
        seconds, fullness = self._by_rank_and_layers(layout, option, state, memory_share)
        seconds = np.where(fullness <= MEMORY_DOUBT, seconds, math.inf)
        load_s, full = (self._least_peak(table, job) for table in (seconds, fullness))
        if math.isinf(load_s):
            return max(full, MEMORY_DOUBT), math.inf
        ranks, chunks, microbatches = job.shape.ranks, job.shape.chunks, job.shape.microbatches
        send_s = state.send_s * layout.micro_batch
        load_s = max(load_s + 2 * send_s * chunks * job.blocking, send_s * chunks)
        idle_s = idle_microbatches(job, habits) * (load_s + 2 * send_s * chunks)
        return 1.0, microbatches * load_s + idle_s + state.closing_s(self.layers / ranks, chunks)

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
        job, habits, work = option.job, self._habits(option), option.job.work
        assert isinstance(work, Workload)
        counted = work.recompute == "auto" or isinstance(work.recompute, tuple)
        embedding, layer, head, stage, _ = self.probes.parts(
            layout, "none" if counted else work.recompute
        )
        redone = self.probes.parts(layout, "full").layer if counted else layer
        ranks, chunks = job.shape.ranks, job.shape.chunks
        first, last = np.eye(ranks)[[job.placement[0], job.placement[-1]], :, None]
        count = np.arange(self.layers + 1)

        def held(part: Part) -> Floats:
            sizes = habits.peaks @ (part.held_bytes, part.kept_bytes)
            return np.asarray(sizes.max(axis=1, keepdims=True))

        rank_bytes, end_bytes, layer_bytes = state.static_bytes
        rank_bytes += self._buffers(layout, chunks)
        logits = habits.last_stage_in_flight * head.held_bytes
        size = rank_bytes + layer.scratch_bytes + (first + last) * end_bytes + last * logits
        size = size + count * (layer_bytes + held(layer))
        saved = np.maximum(held(layer) - held(redone), 1.0)
        limit = state.limit_bytes(memory_share)
        if isinstance(work.recompute, tuple):
            wanted = np.bincount(job.placement, work.recompute)[None, :, None]
        elif option.uniform and counted:
            levels = np.arange(self.layers // job.shape.stages + 3)
            wanted = chunks * levels[:, None, None]
        else:
            wanted = np.ceil(np.maximum(size / MEMORY_DOUBT - limit, 0) / saved)[None] * counted
        recomputed = np.minimum(wanted, count)
        gathering_s = state.gathering_s / layout.micro_batch
        seconds = (
            chunks * stage.seconds(*habits[:2])
            + first * embedding.seconds(*habits[:2])
            + last * head.seconds(*habits[:2])
            + count * (layer.seconds(*habits[:2]) + gathering_s)
            + recomputed * (redone.seconds(*habits[:2]) - layer.seconds(*habits[:2]))
        )
        return seconds, (size - recomputed * saved) / limit
