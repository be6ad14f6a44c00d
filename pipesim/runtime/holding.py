"""What one device holds from step to step, and the collectives that keep it in line."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from pipesim.graph.tasks import Task
from pipesim.runtime.blocks import Block
from pipesim.runtime.devices import Device
from pipesim.runtime.execution import DeviceReport, Traffic
from pipesim.runtime.messages import fusion
from pipesim.runtime.messages.lockstep import Group
from pipesim.runtime.messages.transport import Collective
from pipesim.runtime.plan import Plan
from pipesim.runtime.precision import Array
from pipesim.runtime.site import Groups, Site
from pipesim.runtime.weights import Weight

Key = TypeVar("Key", bound=Hashable)


class Holding:
    """Its owner fills `stages` and `weights`. `report`, `task` and `site` follow the step."""

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device, self.plan = device, plan
        self.site = Site.of(device, plan, self.join)
        self.groups = self.site.groups
        self.stages: dict[int, Block] = {}
        self.weights: dict[str, Weight] = {}
        self.report = DeviceReport()
        self.task: Task | None = None

    def join(self, members: Sequence[Device]) -> Group:
        index = members.index(self.device)
        return Group(tuple(members), index, self.plan.sums_in_fp32, self._record)

    def _record(self, call: Collective, size_bytes: int) -> None:
        moved = Traffic(self.device, self.task, call.operation, call.purpose, size_bytes)
        self.report.traffic.append(moved)

    def weights_of(self, stage: int) -> list[Weight]:
        return [weight for name, weight in self.weights.items() if stage in self.plan.users[name]]

    async def copy_from_first_replica(self, names: Iterable[str]) -> None:
        for weight in (self.weights[name] for name in names if name in self.weights):
            if not weight.sharded and not weight.spec.layerwise:
                replicas = self.site.groups_of(weight.spec.home).replicas
                weight.store(await replicas.broadcast(weight.master, "initial"))

    async def gather(self, weights: list[Weight]) -> None:
        """Make working copies of sharded weights, which travel in the type they compute in."""
        for groups, alike in self._by_groups(weights):
            shards = {w.name: w.master.astype(w.dtype, copy=False) for w in alike}
            for name, array in (await fusion.all_gather(groups.shard, shards, "gather")).items():
                self.weights[name].working = np.ascontiguousarray(array)

    async def scatter_gradients(self, weights: list[Weight]) -> None:
        """Add what has been accumulated to the shard of the replica that owns it."""
        for groups, alike in self._by_groups(weights):
            sums = {w.name: self._for_reduction(w.take_sum()) for w in alike}
            for name, shard in (await fusion.reduce_scatter(groups.shard, sums, "reduce")).items():
                weight = self.weights[name]
                shard = shard.astype(weight.spec.gradient_dtype)
                weight.gradient = shard if weight.gradient is None else weight.gradient + shard

    async def reduce(self, weights: list[Weight]) -> None:
        """Complete the gradients of one bucket."""
        for groups, alike in self._by_groups(weights):
            sharded = [weight for weight in alike if weight.sharded]
            unsharded = [weight for weight in alike if not weight.sharded]
            await self.scatter_gradients([w for w in sharded if w.has_sum or w.gradient is None])
            for weight in unsharded:
                weight.gradient = weight.take_sum()
            await self._sum_replicas(groups.across_shards, sharded)
            common = [weight for weight in unsharded if not weight.spec.layerwise]
            await self._sum_replicas(groups.replicas, common)
            partial = _gradients(weight for weight in alike if weight.spec.partial)
            self._keep(await fusion.all_reduce(groups.tensor, partial, "partial"))

    async def sum_copies(self) -> None:
        """Of tied weights and of stages held twice. All holders go by the same order."""
        held = (self.weights[name] for name in self.plan.users if name in self.weights)
        copies = [w for w in held if w.spec.trainable and not w.spec.is_spread]
        for ranks, alike in _grouped(copies, lambda weight: self.plan.holders(weight.name)).items():
            group = self.join([self.device.on_rank(rank) for rank in ranks])
            self._keep(await fusion.all_reduce(group, _gradients(alike), "tied"))

    def _by_groups(self, weights: list[Weight]) -> list[tuple[Groups, list[Weight]]]:
        by_kind = _grouped(weights, lambda weight: isinstance(weight.spec.home, int))
        return [
            (self.site.groups_of(alike[0].spec.home), alike) for _, alike in sorted(by_kind.items())
        ]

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
        spec, groups = weight.spec, self.site.groups_of(weight.spec.home)
        copies = groups.across_shards if weight.sharded else groups.replicas
        return (
            (self.device.rank == self.plan.holders(weight.name)[0] or spec.is_spread)
            and (copies.index == 0 or spec.layerwise)
            and (groups.tensor.index == 0 or spec.split_axis is not None)
        )


def _grouped(weights: list[Weight], key: Callable[[Weight], Key]) -> dict[Key, list[Weight]]:
    groups: dict[Key, list[Weight]] = {}
    for weight in weights:
        groups.setdefault(key(weight), []).append(weight)
    return groups


def _gradients(weights: Iterable[Weight]) -> dict[str, Array]:
    return {weight.name: weight.gradient for weight in weights if weight.gradient is not None}
