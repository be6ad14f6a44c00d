"""What one device holds from step to step, and the collectives that keep it in line."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from pipesim.graph.tasks import Task
from pipesim.runtime import fusion
from pipesim.runtime.blocks import Block
from pipesim.runtime.devices import Device
from pipesim.runtime.execution import DeviceReport, Traffic
from pipesim.runtime.lockstep import Group
from pipesim.runtime.plan import Groups, Plan
from pipesim.runtime.precision import Array
from pipesim.runtime.transport import Collective
from pipesim.runtime.weights import Weight


class Holding:
    """Its owner fills `stages` and `weights`. `report`, `task` and `rows` follow the step."""

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device, self.plan = device, plan
        self.groups = Groups.of(device, plan, self._join)
        self.stages: dict[int, Block] = {}
        self.weights: dict[str, Weight] = {}
        self.report = DeviceReport()
        self.task: Task | None = None
        self.rows: Array | None = None  # the slice at hand, as row numbers of the global batch

    def _join(self, members: Sequence[Device]) -> Group:
        index = members.index(self.device)
        return Group(tuple(members), index, self.plan.sums_in_fp32, self._record)

    def _record(self, call: Collective, size_bytes: int) -> None:
        moved = Traffic(self.device, self.task, call.operation, call.purpose, size_bytes)
        self.report.traffic.append(moved)

    def sharded_weights(self, stage: int) -> list[Weight]:
        users = self.plan.users
        return [w for name, w in self.weights.items() if w.sharded and stage in users[name]]

    async def copy_from_first_replica(self, names: Iterable[str]) -> None:
        for weight in (self.weights[name] for name in names if name in self.weights):
            if not weight.sharded and not weight.spec.layerwise:
                weight.store(await self.groups.replicas.broadcast(weight.master, "initial"))

    async def gather(self, weights: list[Weight]) -> None:
        """Make working copies of sharded weights, which travel in the type they compute in."""
        shards = {w.name: w.master.astype(w.dtype, copy=False) for w in weights}
        for name, array in (await fusion.all_gather(self.groups.shard, shards, "gather")).items():
            self.weights[name].working = np.ascontiguousarray(array)

    async def scatter_gradients(self, weights: list[Weight]) -> None:
        """Add what has been accumulated to the shard of the replica that owns it."""
        sums = {w.name: self._for_reduction(w.take_sum()) for w in weights if w.has_sum}
        for name, shard in (await fusion.reduce_scatter(self.groups.shard, sums, "reduce")).items():
            weight = self.weights[name]
            shard = shard.astype(weight.spec.gradient_dtype)
            weight.gradient = shard if weight.gradient is None else weight.gradient + shard

    async def reduce(self, weights: list[Weight]) -> None:
        """Complete the gradients of one bucket."""
        sharded = [weight for weight in weights if weight.sharded]
        unsharded = [weight for weight in weights if not weight.sharded]
        await self.scatter_gradients(sharded)
        for weight in unsharded:
            weight.gradient = weight.take_sum()
        await self._sum_replicas(self.groups.across_shards, sharded)
        common = [weight for weight in unsharded if not weight.spec.layerwise]
        await self._sum_replicas(self.groups.replicas, common)
        partial = _gradients(weight for weight in weights if weight.spec.partial)
        self._keep(await fusion.all_reduce(self.groups.tensor, partial, "partial"))

    async def exchange_tied(self) -> None:
        """Sum the gradients of the copies of a weight. All holders go by the same order."""
        for name in self.plan.tied:
            if (weight := self.weights.get(name)) and weight.spec.trainable:
                ranks = self.plan.holders(name)
                group = self._join([self.device.on_rank(rank) for rank in ranks])
                self._keep(await fusion.all_reduce(group, _gradients([weight]), "tied"))

    async def _sum_replicas(self, group: Group, weights: list[Weight]) -> None:
        if len(group) > 1:
            arrays = {name: self._for_reduction(g) for name, g in _gradients(weights).items()}
            self._keep(await fusion.all_reduce(group, arrays, "reduce"))

    def _for_reduction(self, gradient: Array) -> Array:
        return gradient.astype(self.plan.message_dtype(gradient.dtype), copy=False)

    def _keep(self, gradients: fusion.Arrays) -> None:
        for name, gradient in gradients.items():
            weight = self.weights[name]
            weight.gradient = gradient.astype(weight.spec.gradient_dtype, copy=False)

    def counts_in_norm(self, weight: Weight) -> bool:
        """True on exactly one of the devices that hold the same part of a gradient."""
        copies = self.groups.across_shards if weight.sharded else self.groups.replicas
        return (
            self.device.rank == self.plan.holders(weight.name)[0]
            and (copies.index == 0 or weight.spec.layerwise)
            and (self.device.tensor == 0 or weight.spec.split_axis is not None)
        )


def _gradients(weights: Iterable[Weight]) -> dict[str, Array]:
    return {weight.name: weight.gradient for weight in weights if weight.gradient is not None}
