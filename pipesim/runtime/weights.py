"""One device's share of a parameter: master copy, working copy, gradient and optimizer state."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Final, Literal

import numpy as np

from pipesim.runtime.devices import Device, Piece, cut, shape_of, whole
from pipesim.runtime.precision import Array, Dtype, wide_dtype

ALL_RANKS: Final = "all ranks"
# Which devices hold a weight: all of its stage's, those of one slot of experts, or every rank's.
Home = int | Literal["all ranks"] | None


@dataclass(frozen=True)
class WeightSpec:
    name: str
    shape: tuple[int, ...]
    dtype: Dtype  # as the user sees it; the master copy is at least float32
    compute_dtype: Dtype
    gradient_dtype: Dtype  # in which micro-batches are added up
    trainable: bool = True
    split_axis: int | None = None  # the one that tensor parallelism divides
    partial: bool = False  # held whole by a tensor-parallel group that shares out its gradient
    layerwise: bool = False  # every replica has its own values
    shardable: bool = True
    home: Home = None

    @property
    def is_spread(self) -> bool:
        """Whether each rank has another part of it."""
        return self.home == ALL_RANKS and self.split_axis is not None


@dataclass(frozen=True)
class Sharding:
    """ZeRO: `size` replicas divide axis 0. Small or indivisible weights stay whole."""

    level: int = 0
    size: int = 1
    threshold_bytes: float = 0

    def applies_to(self, spec: WeightSpec, shape: tuple[int, ...]) -> bool:
        if not (self.level and self.size > 1 and spec.shardable and shape):
            return False
        is_large = math.prod(shape) * spec.compute_dtype.itemsize >= self.threshold_bytes
        return is_large and shape[0] % self.size == 0


class Weight:
    """Stands in for a `Parameter` in a device's copy of a layer.

    The layer computes with `data`, which is `region` of the parameter. The device updates `owned`,
    which is smaller if the weight is sharded.
    """

    master: Array

    def __init__(self, spec: WeightSpec, device: Device, tp: int, sharding: Sharding) -> None:
        self.spec, self.name, self.dtype = spec, spec.name, spec.compute_dtype
        self.region = whole(spec.shape)
        if spec.split_axis is not None:
            self.region = cut(self.region, spec.split_axis, device.tensor, tp)
        self.shape = shape_of(self.region)
        self.sharded = sharding.applies_to(spec, self.shape)
        self.owned = self.region
        if self.sharded:
            self.owned = cut(self.region, 0, device.replica % sharding.size, sharding.size)
        self.gathered_per_pass = self.sharded and sharding.level == 3
        self.working: Array | None = None
        self.state: dict[str, Array] = {}
        self.gradient: Array | None = None  # of `owned`, as far as it has been reduced
        self._sums: dict[object, Array] = {}

    @classmethod
    def alone(cls, spec: WeightSpec) -> Weight:
        return cls(spec, Device(), 1, Sharding())

    @property
    def data(self) -> Array:
        if self.working is None:
            raise RuntimeError(
                f"{self.name} is not gathered for backward_weight under ZeRO-3; "
                "compute what needs it in backward_input"
            )
        return self.working

    def load(self, value: Array) -> None:
        """Take this device's part of the whole tensor."""
        self.store(np.array(value[self.owned], wide_dtype(self.spec.dtype)))
        if self.sharded and not self.gathered_per_pass:
            self.working = value[self.region].astype(self.dtype)

    def store(self, master: Array) -> None:
        """A sharded weight has no working copy from now until it is gathered."""
        self.master = master
        self.working = None if self.sharded else master.astype(self.dtype, copy=False)

    def piece(self, array: Array) -> Piece:
        return Piece(self.spec.shape, self.owned, array)

    def accumulate(self, user: object, gradient: Array) -> None:
        """Each layer that uses a tied weight has its own sum, so no schedule changes a bit."""
        gradient = gradient.astype(self.spec.gradient_dtype, copy=False)
        if (total := self._sums.get(user)) is None:
            self._sums[user] = np.array(gradient, order="C")
        else:
            total += gradient

    @property
    def has_sum(self) -> bool:
        return bool(self._sums)

    def take_sum(self) -> Array:
        """What has been accumulated. The buffers are dropped, so an inf cannot linger."""
        total, *others = self._sums.values() or [np.zeros(self.shape, self.spec.gradient_dtype)]
        self._sums = {}
        for other in others:
            total += other
        return total

    def clear_gradients(self) -> None:
        self.gradient, self._sums = None, {}
