"""Quick opinions of layouts and options, which only decide what is simulated first."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pipesim.balance.search import Limit
from pipesim.cost.state import least_bytes
from pipesim.search.habits import Habits, Outlines, habits_of, idle_microbatches, outlines_of
from pipesim.search.options import Option
from pipesim.search.probes import KEEP, REDO, Probes
from pipesim.search.space import Layout, Space
from pipesim.sim.durations import Floats
from pipesim.spec.job import Job, Workload
from pipesim.units import GIB

MEMORY_DOUBT = 1.02  # an estimate this far over the limit is still worth a simulation


class _Loads(NamedTuple):
    """Of a rank without layers, of each layer, and of recomputing one. Arrays have a row a rank."""

    fixed_bytes: Floats
    layer_bytes: Floats
    saved_bytes: Floats
    fixed_s: Floats
    layer_s: float
    redoing_s: float


class Estimator:
    """A fullness is 1 for whatever is expected to fit, and the rest has no finite time."""

    def __init__(self, space: Space) -> None:
        self.space, self.layers = space, space.model.layers
        self.probes = Probes(space)
        others = (change.accelerator for change in space.document.what_if.ranks)
        devices = filter(None, (space.cluster.accelerator, *others))
        scale = (space.document.measured and space.document.measured.memory_scale) or 1
        self._capacity_bytes = max(device.memory_gib for device in devices) * GIB / scale
        self._routed = space.model.spec.routed_parameters
        self._dense = space.model.parameters - self._routed
        self._least_bytes = least_bytes(space.document.training)
        self._counts = np.arange(self.layers + 1.0)
        # Each search under another memory limit asks for these again.
        self._kept, self._redone = cache(self._with_all_kept), cache(self._with_all_redone)
        self._loads, self._habits = cache(self._loads_of), cache(_habits_and_ends)
        self.least_fullness = cache(self._least_fullness)
        self._outlines: dict[int, Outlines] = {}

    @property
    def fewest_devices(self) -> int:
        """With fewer, the model's state cannot fit however it is sharded."""
        return int((self._dense + self._routed) * sum(self._least_bytes) / self._capacity_bytes)

    def _least_fullness(self, layout: Layout) -> float:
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
        held_bytes, work_s, rounds = self._kept(layout)
        excess = held_bytes - room_bytes
        if excess.max() <= 0:  # the other modes need not be priced
            return np.ones(len(excess)), rounds * work_s
        saved, least_share, redoing_s = self._redone(layout)
        share = np.maximum(np.minimum(excess / saved, 1), least_share)
        fullness = 1 + np.maximum(excess - saved, 0) / self._capacity_bytes
        return fullness, np.where(fullness > 1, math.inf, rounds * (work_s + share * redoing_s))

    def _with_all_kept(self, layout: Layout) -> tuple[Floats, Floats, Floats]:
        """By option: a rank's bytes, its seconds for a micro-batch, and how many of those pass."""
        each, parts = self.outlines(layout), self.probes.parts(layout)
        layer, count = parts.layer, self.layers / layout.pp
        in_pass = layer.scratch_bytes + each.splits / each.chunks * layer.kept_bytes * count
        return (
            each.in_flight * (count * layer.held_bytes) + in_pass / each.pieces,
            parts.whole.seconds(each.splits, each.pairs) / layout.pp,
            self.space.microbatches(layout) + each.idle,
        )

    def _with_all_redone(self, layout: Layout) -> tuple[Floats, Floats, Floats]:
        """By option: the bytes saved, the share of layers that has to, and the seconds added."""
        each, layer = self.outlines(layout), self.probes.parts(layout).layer
        held_bytes, backward_s = self.probes.leaner(layout, each.modes).take(each.mode, axis=1)
        count = self.layers / layout.pp
        saved = np.maximum(each.in_flight * (count * (layer.held_bytes - held_bytes)), 1)
        return saved, 1 - each.counted, count * (backward_s - layer.backward_s)

    def _buffers(self, layout: Layout, chunks: Any) -> Any:
        """The bytes in receive buffers, where the framework keeps one for every micro-batch."""
        is_kept = self.space.document.training.framework.keeps_receive_buffers and layout.pp > 1
        sequences = self.space.microbatches(layout) * layout.micro_batch * is_kept
        return (2 * chunks - 1) * sequences * self.probes.state(layout).message_bytes

    def of_option(self, layout: Layout, option: Option, limit: Limit) -> tuple[float, float]:
        """The fullness and the step time, with layers dealt to the ranks by time and memory."""
        job, state = option.job, self.probes.state(layout)
        loads = self._loads(layout, option)
        seconds, fullness = self._by_rank_and_layers(option, loads, state.limit_bytes(limit))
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
        self, option: Option, loads: _Loads, most_bytes: float
    ) -> tuple[Floats, Floats]:
        """Seconds per micro-batch and fullness, by recomputation policy, rank and layer count."""
        job, mode, count = option.job, option.mode, self._counts
        size = loads.fixed_bytes + count * loads.layer_bytes
        seconds = loads.fixed_s + count * loads.layer_s
        if not mode.is_counted:
            return seconds[None], size[None] / most_bytes
        if isinstance(mode.recompute, tuple):
            wanted = np.bincount(job.placement, mode.recompute)[None, :, None]
        elif option.uniform:
            wanted = job.shape.chunks * np.arange(self.layers // job.shape.stages + 3)
            wanted = wanted[:, None, None]
        else:
            excess = np.maximum(size / MEMORY_DOUBT - most_bytes, 0)
            wanted = np.ceil(excess / loads.saved_bytes)[None]
        redone = np.minimum(wanted, count)
        return seconds + redone * loads.redoing_s, (size - redone * loads.saved_bytes) / most_bytes

    def _loads_of(self, layout: Layout, option: Option) -> _Loads:
        job, mode, state = option.job, option.mode, self.probes.state(layout)
        habits, first, last = self._habits(option)
        embedding, layer, head, stage = self.probes.parts(
            layout, KEEP if mode.is_counted else mode
        )[:4]
        redone = self.probes.parts(layout, REDO).layer if mode.is_counted else layer
        chunks, pieces, copies = job.shape.chunks, job.shape.splits, len(job.routes)
        sizes = [[part.held_bytes, part.kept_bytes] for part in (layer, redone)]
        held, held_redone = (habits.peaks @ np.array(sizes).T).max(axis=1).T[..., None]
        rank_bytes, end_bytes, layer_bytes = state.static_bytes
        rank_bytes += self._buffers(layout, chunks) + layer.scratch_bytes / pieces
        last_bytes = end_bytes + habits.last_stage_in_flight * head.held_bytes
        stage_s, first_s, last_s, layer_s, redone_s = (
            part.seconds(habits.splits, habits.pairs)
            for part in (stage, embedding, head, layer, redone)
        )
        return _Loads(
            fixed_bytes=rank_bytes + first * (copies * end_bytes) + last * (copies * last_bytes),
            layer_bytes=copies * layer_bytes + held,
            saved_bytes=np.maximum(held - held_redone, 1.0),
            fixed_s=chunks * pieces * stage_s + first * first_s + last * last_s,
            layer_s=layer_s + state.gathering_s / layout.micro_batch * pieces,
            redoing_s=redone_s - layer_s,
        )


def _habits_and_ends(option: Option) -> tuple[Habits, Floats, Floats]:
    """With each rank's share of the embedding and of the head, as columns."""
    job = option.job
    ends = np.zeros((2, job.shape.ranks, 1))
    for route in job.routes:
        ends[[0, 1], [route[0], route[-1]]] += 1 / len(job.routes)
    if job.shape.vocab_parallel:
        ends[:] = 1 / job.shape.ranks
    return habits_of(job), ends[0], ends[1]
