"""What all devices agree on: the plan, which is fixed, and the rule of the step at hand."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pipesim.runtime.blocks import Labels
from pipesim.runtime.devices import Device, Grid
from pipesim.runtime.lockstep import Group
from pipesim.runtime.precision import Array, Dtype, wide_dtype
from pipesim.runtime.weights import Sharding, Weight

Bucket = tuple[str, ...]  # the names of the weights whose gradients travel as one message


@dataclass(frozen=True)
class Plan:
    grid: Grid
    placement: tuple[int, ...]  # the rank of each stage
    microbatches: int
    slices: int  # of each micro-batch
    full_batch: bool  # cut the batch into micro-batches first, and among the replicas second
    sharding: Sharding
    users: Mapping[str, tuple[int, ...]]  # for each weight, the stages that use it
    buckets: tuple[tuple[Bucket, ...], ...]  # by stage, in the order of the backward pass
    reduce_dtype: Dtype | None = None  # None: that of the gradients
    reduces_in_fp32: bool = True  # gradients, where `reduce_dtype` is None
    sums_in_fp32: bool = False  # everything
    count_tokens: Callable[[Labels], float] | None = None  # weights each slice's mean loss

    def holders(self, name: str) -> tuple[int, ...]:
        """The ranks that hold a copy of the weight."""
        return tuple(dict.fromkeys(self.placement[stage] for stage in self.users[name]))

    @cached_property
    def tied(self) -> tuple[str, ...]:
        """The weights that several ranks hold."""
        return tuple(name for name in self.users if len(self.holders(name)) > 1)

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        return self.grid.devices

    def message_dtype(self, gradient_dtype: Dtype) -> Dtype:
        """The type in which replicas exchange gradients."""
        if self.reduce_dtype is not None:
            return self.reduce_dtype
        return wide_dtype(gradient_dtype) if self.reduces_in_fp32 else gradient_dtype


@dataclass(frozen=True)
class StepRule:
    """`update` gets a weight, its gradient and the global norm, if that is measured."""

    seed: float = 1.0  # the gradient of the loss with respect to itself
    factor: float = 1.0  # on every gradient, once it is reduced
    replica_factor: float = 1.0  # on those that were summed over the replicas
    measures_norm: bool = False
    skips_overflow: bool = False
    update: Callable[[Weight, Array, float | None], None] | None = None


@dataclass(frozen=True)
class Groups:
    """The groups of one device. `shard` × `across_shards` = `replicas`."""

    tensor: Group
    replicas: Group
    shard: Group
    across_shards: Group
    world: Group

    @classmethod
    def of(cls, device: Device, plan: Plan, join: Callable[[Sequence[Device]], Group]) -> Groups:
        replicas = [device._replace(replica=replica) for replica in range(plan.grid.dp)]
        size = plan.sharding.size
        within = device.replica % size
        return cls(
            tensor=join([device._replace(tensor=tensor) for tensor in range(plan.grid.tp)]),
            replicas=join(replicas),
            shard=join(replicas[device.replica - within :][:size]),
            across_shards=join(replicas[within::size]),
            world=join(plan.devices),
        )
