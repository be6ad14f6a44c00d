"""One device's step, with a handler for each kind of task.

A message leaves with the pass that made it. A closing task does what is ready, and the next one
first completes what was left, so the graph of a job with other buckets still gives the same step.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from pipesim.graph.tasks import IS_PASS, Kind, Task
from pipesim.runtime.batch import row_numbers, rows_of
from pipesim.runtime.blocks import Pending
from pipesim.runtime.execution import DeviceReport, Traffic
from pipesim.runtime.holding import Holding
from pipesim.runtime.ledger import Ledger
from pipesim.runtime.plan import StepRule
from pipesim.runtime.precision import Array, squared_norm, wide
from pipesim.runtime.transport import Purpose, Tag, Transport


class Worker:
    """Without a `rule` there is no backward pass, and nothing is saved for one."""

    def __init__(
        self, holding: Holding, transport: Transport, inputs: Sequence[Array], rule: StepRule | None
    ) -> None:
        self.holding, self.transport, self.inputs = holding, transport, inputs
        self.trains, self.rule = rule is not None, rule or StepRule()
        self.device, self.plan = holding.device, holding.plan
        self.last_stage = len(self.plan.placement) - 1
        self.report = holding.report = DeviceReport()
        self.rows = row_numbers(inputs[0], self.plan, self.device.replica)
        self.ledger = Ledger()
        self.handed_over: dict[Tag, Array] = {}  # between two stages of this rank
        self.outputs: dict[int, list[tuple[Array, float]]] = {}  # each slice's, with its weight
        self.tokens: float | None = None
        self.weight_passes: Counter[int] = Counter()  # those done, by stage
        self.unreduced = {
            (stage, index): bucket
            for stage in holding.stages
            for index, bucket in enumerate(self.plan.buckets[stage])
        }
        self.tied_exchanged = False
        self.sharded = {stage: holding.sharded_weights(stage) for stage in holding.stages}
        holding.task = None
        for weight in holding.weights.values():
            weight.clear_gradients()

    async def run(self, task: Task) -> None:
        self.holding.task = task
        with self.transport.running(self.device, task):
            await HANDLERS[task.kind](self, task)
        self.holding.task = None
        if IS_PASS[task.kind]:
            self.report.live_bytes.append((task, self.ledger.live_bytes))

    async def forward(self, task: Task) -> None:
        stage, microbatch, is_last = task.stage, task.index, task.stage == self.last_stage
        xs = self._receive("activation", stage - 1, task) if stage else self._load(0, microbatch)
        labels = [self._load(i, microbatch) for i in range(1, len(self.inputs)) if is_last]
        await self._fetch_weights(stage)
        ys, saved = [], []
        for x, *own_labels in self._by_slice(microbatch, xs, *labels):
            y, kept = await self.holding.stages[stage].forward(x, tuple(own_labels))
            ys.append((np.asarray(y), await self._share_of_batch(own_labels)) if is_last else y)
            saved.append(kept)
        self._drop_weights(stage)
        if self.trains:
            self.ledger.hold(stage, microbatch, saved)
        if is_last:
            self.outputs[microbatch] = ys
        else:
            self._send("activation", stage + 1, task, ys)

    async def backward(self, task: Task) -> None:
        dxs, pending = await self._input_gradient(task)
        await self._add_weight_gradients(task.stage, pending)
        self._hand_back(task, dxs)  # only now, as in the task graph and in the frameworks

    async def input_gradient(self, task: Task) -> None:
        dxs, pending = await self._input_gradient(task)
        self.ledger.hold(task.stage, task.index, pending)
        self._hand_back(task, dxs)

    async def weight_gradient(self, task: Task) -> None:
        await self._add_weight_gradients(task.stage, self.ledger.release(task.stage, task.index))

    async def reduce(self, task: Task) -> None:
        bucket = self.unreduced.get((task.stage, task.index), ())
        stages = {s for name in bucket for s in self.plan.users[name] if s in self.holding.stages}
        if bucket and all(self.weight_passes[s] == self.plan.microbatches for s in stages):
            await self._reduce_bucket(task.stage, task.index)

    async def exchange_tied(self, task: Task) -> None:
        for stage, index in list(self.unreduced):
            await self._reduce_bucket(stage, index)
        if not self.tied_exchanged:
            self.tied_exchanged = True
            await self.holding.exchange_tied()

    async def update(self, task: Task) -> None:
        await self.exchange_tied(task)
        weights, rule = self.holding.weights, self.rule
        for name, weight in weights.items():
            if weight.gradient is not None:
                factor = rule.factor * (1 if weight.spec.layerwise else rule.replica_factor)
                gradient = wide(weight.gradient)
                self.report.gradients[name] = weight.piece(
                    gradient if factor == 1 else gradient * factor
                )
                weight.clear_gradients()
        if rule.measures_norm:
            await self._measure_norm()
        if rule.update and not (rule.skips_overflow and self.report.overflow):
            for name, piece in self.report.gradients.items():
                rule.update(weights[name], piece.array, self.report.norm)

    async def gather(self, task: Task) -> None:
        for bucket in reversed(self.plan.buckets[task.stage]) if task.index == 0 else ():
            weights = [self.holding.weights[name] for name in bucket]
            await self.holding.gather([w for w in weights if w.sharded and not w.gathered_per_pass])

    async def report_result(self, to_all_ranks: bool) -> None:
        """The last rank adds up the outputs. It must be called before the others."""
        source, tag = self.device.on_rank(self.plan.placement[-1]), Tag("result")
        if self.device != source:
            if to_all_ranks:
                self.report.loss = self.transport.receive(source, self.device, tag)
            return
        sums = (
            reduce(np.add, (y if share == 1 else y * share for y, share in self.outputs[index]))
            for index in range(self.plan.microbatches)
        )
        total = np.asarray(reduce(np.add, sums))
        if self.plan.count_tokens:
            total = await self.holding.groups.replicas.all_reduce(total, "tokens")
        self.report.loss = total
        for rank in range(self.plan.grid.pp) if to_all_ranks else ():
            if rank != source.rank:
                self._transmit(rank, tag, total)

    async def _input_gradient(self, task: Task) -> tuple[list[Any], list[Pending]]:
        stage, microbatch = task.stage, task.index
        if stage == self.last_stage:
            seed = self.rule.seed
            dys = [np.full_like(y, seed * share) for y, share in self.outputs[microbatch]]
        else:
            dys = self._receive("gradient", stage + 1, task)
        await self._fetch_weights(stage)
        block, saved = self.holding.stages[stage], self.ledger.release(stage, microbatch)
        pending: list[Pending] = []
        slices = self._by_slice(microbatch, saved, dys)
        return [await block.backward(kept, dy, pending) for kept, dy in slices], pending

    def _hand_back(self, task: Task, dxs: list[Any]) -> None:
        self._drop_weights(task.stage)
        if task.stage:  # a stage that takes token ids has no gradient for them
            dxs = [np.empty(0) if dx is None else dx for dx in dxs]
            self._send("gradient", task.stage - 1, task, dxs)

    async def _add_weight_gradients(self, stage: int, pending: list[Pending]) -> None:
        for leaf, arrays in pending:
            leaf.add_weight_gradients(arrays)
        self.weight_passes[stage] += 1
        if self.plan.sharding.level >= 2:
            await self.holding.scatter_gradients(self.sharded[stage])

    async def _reduce_bucket(self, stage: int, index: int) -> None:
        names = self.unreduced.pop((stage, index))
        await self.holding.reduce([self.holding.weights[name] for name in names])

    async def _fetch_weights(self, stage: int) -> None:
        if missing := [weight for weight in self.sharded[stage] if weight.working is None]:
            await self.holding.gather(missing)

    def _drop_weights(self, stage: int) -> None:
        if self.plan.sharding.level == 3:
            for weight in self.sharded[stage]:
                weight.working = None

    async def _measure_norm(self) -> None:
        """In float64, so the norm is infinite or NaN only if some gradient is."""
        squares = np.zeros(self.plan.grid.pp)
        for name, piece in self.report.gradients.items():
            if self.holding.counts_in_norm(self.holding.weights[name]):
                squares[self.device.rank] += squared_norm(piece.array)
        squares = await self.holding.groups.world.all_reduce(squares, "norm")
        self.report.local_norms = tuple(np.sqrt(squares).tolist())
        self.report.norm = math.sqrt(squares.sum())
        self.report.overflow = not math.isfinite(self.report.norm)

    async def _share_of_batch(self, labels: Sequence[Array]) -> float:
        """The weight of one slice's loss."""
        count = self.plan.count_tokens
        if count is None:
            return 1.0
        if self.tokens is None:
            inputs = self.inputs[1:]
            own = count(tuple(rows_of(x, self.plan, self.device.replica) for x in inputs))
            replicas = self.holding.groups.replicas
            self.tokens = float(await replicas.all_reduce(np.array(own, np.float64), "tokens"))
        return count(tuple(labels)) / self.tokens if self.tokens else 0.0

    def _by_slice(self, microbatch: int, *lists: list[Any]) -> Iterator[list[Any]]:
        for rows, *items in zip(self.rows[microbatch], *lists, strict=True):
            self.holding.rows = rows
            yield items

    def _load(self, position: int, microbatch: int) -> list[Array]:
        rows = rows_of(self.inputs[position], self.plan, self.device.replica, microbatch)
        return self._slices(rows.copy())

    def _slices(self, array: Array) -> list[Array]:
        return np.split(array, self.plan.slices) if self.plan.slices > 1 else [array]

    def _send(self, purpose: Purpose, stage: int, task: Task, slices: list[Any]) -> None:
        if not isinstance(slices[0], (np.ndarray, np.generic)):
            kind = type(slices[0]).__name__
            raise TypeError(f"stage {task.stage} must hand on one array, not a {kind}")
        array = np.concatenate(slices) if len(slices) > 1 else np.asarray(slices[0])
        tag, rank = Tag(purpose, stage, task.index), self.plan.placement[stage]
        if rank == self.device.rank:
            self.handed_over[tag] = array.copy()
        else:
            self._transmit(rank, tag, array)

    def _transmit(self, rank: int, tag: Tag, array: Array) -> None:
        self.transport.send(self.device, self.device.on_rank(rank), tag, array)
        moved = Traffic(self.device, self.holding.task, "send", tag.purpose, array.nbytes)
        self.report.traffic.append(moved)

    def _receive(self, purpose: Purpose, sender: int, task: Task) -> list[Array]:
        tag = Tag(purpose, task.stage, task.index)
        source = self.device.on_rank(self.plan.placement[sender])
        if source == self.device:
            return self._slices(self.handed_over.pop(tag))
        return self._slices(self.transport.receive(source, self.device, tag))


HANDLERS: dict[Kind, Callable[[Worker, Task], Awaitable[None]]] = {
    Kind.FORWARD: Worker.forward,
    Kind.BACKWARD: Worker.backward,
    Kind.INPUT_GRAD: Worker.input_gradient,
    Kind.WEIGHT_GRAD: Worker.weight_gradient,
    Kind.REDUCE: Worker.reduce,
    Kind.EXCHANGE_TIED: Worker.exchange_tied,
    Kind.UPDATE: Worker.update,
    Kind.GATHER: Worker.gather,
}
