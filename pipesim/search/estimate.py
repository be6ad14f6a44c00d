"""Quick opinions of layouts and options, which only decide what is simulated first."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from pipesim.balance.search import Limit
from pipesim.cost.state import least_bytes
from pipesim.search.habits import Outlines, habits_of, idle_microbatches, outlines_of
from pipesim.search.options import Option
from pipesim.search.probes import KEEP, REDO, Part, Probes, State
from pipesim.search.space import Layout, Space
from pipesim.sim.durations import Floats
from pipesim.spec.job import Job, Workload
from pipesim.units import GIB

MEMORY_DOUBT = 1.02  # an estimate this far over the limit is still worth a simulation


class Estimator:
    """A fullness is 1 for whatever is expected to fit, and the rest has no finite time."""

    def __init__(self, space: Space) -> None:
        self.space, self.layers = space, space.model.layers
        self.probes = Probes(space)
        others = (change.accelerator for change in space.document.what_if.ranks)
        devices = filter(None, (space.cluster.accelerator, *others))
        self._capacity_bytes = max(device.memory_gib for device in devices) * GIB
        self._routed = space.model.spec.routed_parameters
        self._dense = space.model.parameters - self._routed
        self._least_bytes = least_bytes(space.document.training)
        self._habits = cache(lambda option: habits_of(option.job))
        self._outlines: dict[int, Outlines] = {}

    @property
    def fewest_devices(self) -> int:
        """With fewer, the model's state cannot fit however it is sharded."""
        return int((self._dense + self._routed) * sum(self._least_bytes) / self._capacity_bytes)

    def least_fullness(self, layout: Layout) -> float:
        """Certain, and from the parameter count alone."""
        own = (self._dense / layout.tp + self._routed / layout.ep / layout.etp) / layout.pp
        shard = (self._dense + self._routed) / self.space.cluster.devices
        whole = len(self._least_bytes) - layout.zero
        size = own * sum(self._least_bytes[:whole]) + shard * sum(self._least_bytes[whole:])
        return size / self._capacity_bytes

    def outlines(self, layout: Layout) -> Outlines:
        options = self.space.options(layout)  # layouts of one shape share their list
        if id(options) not in self._outlines:
            self._outlines[id(options)] = outlines_of(options)
        return self._outlines[id(options)]

    def of_layout(self, layout: Layout, limit: Limit) -> tuple[float, float]:
        """The fullness and the step time under its best option, before its state is priced."""
        room_bytes = (limit.share - self.least_fullness(layout)) * self._capacity_bytes
        fullness, estimates_s = self._spread_evenly(layout, room_bytes)
        return float(fullness.min()), float(estimates_s.min())

    def roughly(self, layout: Layout, limit: Limit) -> tuple[Floats, Floats]:
        """As `of_option` for each option, with layers that divide at will: hopeful, and quick."""
        state, each = self.probes.state(layout), self.outlines(layout)
        rank_bytes, end_bytes, layer_bytes = state.static_bytes
        static = rank_bytes + each.copies * (2 * end_bytes + self.layers * layer_bytes) / layout.pp
        room_bytes = state.limit_bytes(limit) - static - self._buffers(layout, each.chunks)
        fullness, estimates_s = self._spread_evenly(layout, room_bytes)
        gathering_s = state.gathering_s / layout.micro_batch * self.layers / layout.pp
        per_microbatch_s = gathering_s + each.chunks * self.probes.parts(layout).stage.forward_s
        estimates_s += self.space.microbatches(layout) * each.pieces * per_microbatch_s
        return fullness, estimates_s + state.closing_s(self.layers / layout.pp, each.chunks)

    def _spread_evenly(self, layout: Layout, room_bytes: Floats | float) -> tuple[Floats, Floats]:
        each, parts = self.outlines(layout), self.probes.parts(layout)
        layer, count = parts.layer, self.layers / layout.pp
        excess = each.in_flight * (count * layer.held_bytes) - room_bytes
        excess += (layer.scratch_bytes + each.splits / each.chunks * layer.kept_bytes * count) / (
            each.pieces
        )
        work_s = parts.whole.seconds(each.splits, each.pairs)
        if excess.max() > 0:  # else the other modes need not be priced
            held_bytes, backward_s = self.probes.leaner(layout, each.modes).take(each.mode, axis=1)
            saved = each.in_flight * (count * (layer.held_bytes - held_bytes))
            share = np.maximum(np.minimum(excess / np.maximum(saved, 1), 1), 1 - each.counted)
            work_s += self.layers * share * (backward_s - layer.backward_s)
            excess -= saved
        seconds = (self.space.microbatches(layout) + each.idle) * work_s / layout.pp
        fullness = 1 + np.maximum(excess, 0) / self._capacity_bytes
        return fullness, np.where(fullness > 1, math.inf, seconds)

    def _buffers(self, layout: Layout, chunks: Any) -> Any:
        """The bytes in receive buffers, where the framework keeps one for every micro-batch."""
        is_kept = self.space.document.training.framework.keeps_receive_buffers and layout.pp > 1
        sequences = self.space.microbatches(layout) * layout.micro_batch * is_kept
        return (2 * chunks - 1) * sequences * self.probes.state(layout).message_bytes

    def of_option(self, layout: Layout, option: Option, limit: Limit) -> tuple[float, float]:
        """The fullness and the step time, with layers dealt to the ranks by time and memory."""
        job, state = option.job, self.probes.state(layout)
        seconds, fullness = self._by_rank_and_layers(layout, option, state, limit)
        load_s = self._least_peak(np.where(fullness <= MEMORY_DOUBT, seconds, math.inf), job)
        if math.isinf(load_s):
            return max(self._least_peak(fullness, job), MEMORY_DOUBT), math.inf
        ranks, chunks, microbatches = job.shape.ranks, job.shape.chunks, job.shape.microbatches
        send_s = state.send_s * layout.micro_batch
        load_s = max(load_s + 2 * send_s * chunks * job.blocking, send_s * chunks)
        idle_s = idle_microbatches(job) * (load_s + 2 * send_s * chunks)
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
        self, layout: Layout, option: Option, state: State, limit: Limit
    ) -> tuple[Floats, Floats]:
        """Seconds per micro-batch and fullness, by recomputation policy, rank and layer count."""
        job, habits, mode = option.job, self._habits(option), option.mode
        parts = self.probes.parts(layout, KEEP if mode.is_counted else mode)
        embedding, layer, head, stage = parts[:4]
        redone = self.probes.parts(layout, REDO).layer if mode.is_counted else layer
        ranks, chunks, copies = job.shape.ranks, job.shape.chunks, len(job.routes)
        first, last = np.zeros((2, ranks, 1))
        for route in job.routes:
            first[route[0]] += 1 / copies
            last[route[-1]] += 1 / copies
        if job.shape.vocab_parallel:
            first[:] = last[:] = 1 / ranks
        count = np.arange(self.layers + 1)

        def held(part: Part) -> Floats:
            sizes = habits.peaks @ (part.held_bytes, part.kept_bytes)
            return np.asarray(sizes.max(axis=1, keepdims=True))

        rank_bytes, end_bytes, layer_bytes = state.static_bytes
        rank_bytes += self._buffers(layout, chunks) + layer.scratch_bytes / job.shape.splits
        logits = habits.last_stage_in_flight * head.held_bytes
        size = rank_bytes + copies * ((first + last) * end_bytes + last * logits)
        layer_held = held(layer)
        size = size + count * (copies * layer_bytes + layer_held)
        saved = np.maximum(layer_held - held(redone), 1.0)
        most_bytes = state.limit_bytes(limit)
        if isinstance(mode.recompute, tuple):
            wanted = np.bincount(job.placement, mode.recompute)[None, :, None]
        elif option.uniform and mode.is_counted:
            wanted = chunks * np.arange(self.layers // job.shape.stages + 3)[:, None, None]
        else:
            wanted = np.ceil(np.maximum(size / MEMORY_DOUBT - most_bytes, 0) / saved)[None]
        recomputed = np.minimum(wanted * mode.is_counted, count)
        gathering_s = state.gathering_s / layout.micro_batch * job.shape.splits
        seconds = (
            chunks * job.shape.splits * stage.seconds(*habits[:2])
            + first * embedding.seconds(*habits[:2])
            + last * head.seconds(*habits[:2])
            + count * (layer.seconds(*habits[:2]) + gathering_s)
            + recomputed * (redone.seconds(*habits[:2]) - layer.seconds(*habits[:2]))
        )
        return seconds, (size - recomputed * saved) / most_bytes
