"""What all devices agree on: the plan, which is fixed, and the rule of the step at hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from pipesim.errors import InputError
from pipesim.runtime.batch import Batching
from pipesim.runtime.blocks import Labels
from pipesim.runtime.devices import Device, Grid, Mesh, Numbering
from pipesim.runtime.precision import Array, Dtype, wide_dtype
from pipesim.runtime.weights import ALL_RANKS, Home, Sharding, Weight, WeightSpec
from pipesim.schedule.actions import Schedule

Bucket = tuple[str, ...]  # the names of the weights whose gradients travel as one message


@dataclass(frozen=True)
class Plan:
    grid: Grid
    schedule: Schedule
    slices: int  # of each micro-batch
    full_batch: bool  # cut the batch into micro-batches first, and among the replicas second
    sharding: Sharding
    users: Mapping[str, tuple[int, ...]]  # for each weight, the stages that use it
    buckets: tuple[tuple[Bucket, ...], ...]  # by stage, in the order of the backward pass
    reduce_dtype: Dtype | None = None  # None: that of the gradients
    reduces_in_fp32: bool = True  # gradients, where `reduce_dtype` is None
    sums_in_fp32: bool = False  # everything
    count_tokens: Callable[[Labels], float] | None = None  # weights each slice's mean loss
    count_terms: Callable[[Labels], float] | None = None  # of any loss that is a mean
    mesh: Mesh = field(default_factory=Mesh)

    def __post_init__(self) -> None:
        self.mesh.check(self.grid)
        if len(self.mesh.pieces) not in (0, splits := self.schedule.splits):
            raise InputError(f"the schedule has {splits} pieces; list that many", key="pieces")
        if self.mesh.vocabulary != (self.schedule.vocab_slots is not None):
            problem = "a Transformer with vocab_parallel and a schedule with vocabulary passes"
            raise InputError(f"{problem} need each other; give both or neither", key="schedule")

    @property
    def placement(self) -> tuple[int, ...]:
        """The rank of each stage, for the first micro-batch."""
        return self.schedule.placement

    @property
    def microbatches(self) -> int:
        return self.schedule.microbatches

    @cached_property
    def batching(self) -> Batching:
        cp, pieces = self.mesh.cp, self.mesh.pieces or (1,) * self.schedule.splits
        return Batching(
            self.grid.dp // cp, self.microbatches, self.slices, self.full_batch, cp, pieces
        )

    @cached_property
    def ranks_of(self) -> list[list[int]]:
        """By stage and micro-batch, the rank that runs it."""
        return self.schedule.homes.tolist()  # type: ignore[no-any-return]

    def holders(self, name: str) -> tuple[int, ...]:
        """The ranks that hold a copy of the weight."""
        return self._holders[name]

    @cached_property
    def _holders(self) -> dict[str, tuple[int, ...]]:
        of_stage = [dict.fromkeys(ranks) for ranks in self.ranks_of]
        return {
            name: tuple(dict.fromkeys(rank for stage in stages for rank in of_stage[stage]))
            for name, stages in self.users.items()
        }

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        return self.grid.devices

    def numbering(self, home: Home) -> Numbering:
        return self.mesh.numbering(self.grid, of_experts=isinstance(home, int))

    def sharding_of(self, home: Home) -> Sharding:
        """Experts have fewer replicas to shard over."""
        size = math.gcd(self.sharding.size, self.numbering(home).replicas)
        return replace(self.sharding, size=size)

    def weight(self, spec: WeightSpec, device: Device) -> Weight:
        """The device's share, still without values."""
        if spec.home is None:
            return Weight(spec, device, self.grid.tp, self.sharding)
        pp, _, tp = self.grid
        if spec.home == ALL_RANKS:
            place = device._replace(tensor=device.rank * tp + device.tensor)
            return Weight(spec, place, pp * tp, self.sharding)
        folded = self.numbering(spec.home)
        replica, _, tensor = folded.of(device)
        place = Device(device.rank, replica, tensor)
        return Weight(spec, place, folded.tp, self.sharding_of(spec.home))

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
