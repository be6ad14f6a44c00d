"""The price list of one job: all that the engines know about models and hardware.

Every figure is for one device of the rank. Traffic that a pass waits for (tensor, context and
expert parallelism, ZeRO-2 and ZeRO-3) is part of the pass; the rest has tasks of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipesim.graph.tasks import StepOptions
from pipesim.schedule.vocabulary import head_lags

Port = Literal["node", "network"]  # a rank's transfers and collectives on one port share its rate


class PassTime(NamedTuple):
    """Seconds by cause. Traffic counts only as far as compute does not hide it."""

    compute_s: float = 0.0
    recompute_s: float = 0.0  # with the waits of offloading, which serves the same end
    tensor_s: float = 0.0
    context_s: float = 0.0
    expert_s: float = 0.0
    data_s: float = 0.0
    host_s: float = 0.0  # the device has run out of launched kernels

    @property
    def total_s(self) -> float:
        return sum(self)


class Bytes(NamedTuple):
    """Memory that comes and goes with micro-batches, by part."""

    activations: float = 0.0
    logits: float = 0.0
    workspace: float = 0.0


class Send(NamedTuple):
    seconds: float = 0.0
    port: Port | None = None
    message_bytes: float = 0.0


class Bucket(NamedTuple):
    """One fused gradient reduction, complete after `ready_share` of the stage's last backward."""

    seconds: float
    ready_share: float = 1.0
    message_bytes: float = 0.0


class SharedHead(NamedTuple):
    """Under `vocab_parallel`: a rank's part in the head, and the collectives before and after."""

    times: tuple[PassTime, ...] = (PassTime(),) * 3  # of its first pass, a middle one, its last
    broadcast: Send = Send()
    total: Send = Send()


@dataclass(frozen=True)
class StageCost:
    """One micro-batch through one stage. Tuples of four are indexed by `Pass`: F, B, I, W."""

    times: tuple[PassTime, PassTime, PassTime, PassTime]
    held: Bytes  # from the start of the forward to the end of the backward or input gradient
    kept_for_weight: Bytes  # from the end of the input gradient to the end of the weight gradient
    scratch: tuple[Bytes, Bytes, Bytes, Bytes] = (Bytes(),) * 4  # more, at the pass's own peak
    hidden_in_pair_s: tuple[float, float] = (0.0, 0.0)  # of the forward's and backward's expert_s
    freed_in_pair: float = 0.0  # activations that come or go before its last layer in a pair
    send_activation: Send = Send()  # noqa: RUF009
    send_gradient: Send = Send()  # noqa: RUF009
    shared_head: SharedHead = SharedHead()  # noqa: RUF009


@dataclass(frozen=True)
class StageSync:
    """A stage's data-parallel traffic, once a step."""

    buckets: tuple[Bucket, ...] = ()
    gather_s: float = 0.0
    gather_lead_s: float = 0.0  # the part that the first forward waits for, if it is overlapped
    port: Port | None = None
    copies: Send = Send()  # noqa: RUF009  # the sum of its gradients, if several ranks hold it


@dataclass(frozen=True)
class RankCost:
    """Without `capacity_bytes` the costs know no bytes, and `Bytes` counts stage activations."""

    static_bytes: Mapping[str, float] = field(default_factory=dict)  # weights, gradients, ...
    update_s: float = 0.0
    update_scratch_bytes: float = 0.0
    capacity_bytes: float | None = None
    overhead_bytes: float = 0.0  # context and communication library
    fragmentation: float = 0.0  # a share of the allocated peak

    def device_bytes(self, allocated_bytes: float) -> float:
        return allocated_bytes * (1 + self.fragmentation) + self.overhead_bytes

    @property
    def allocatable_bytes(self) -> float | None:
        """The largest allocated peak that fits."""
        if self.capacity_bytes is None:
            return None
        return (self.capacity_bytes - self.overhead_bytes) / (1 + self.fragmentation)


class ErrorBars(NamedTuple):
    """Between which 80% of measurements are expected."""

    time: tuple[float, float]  # factors on the prediction
    memory: tuple[float, float]  # added to it, as shares of the device's memory


@dataclass(frozen=True)
class Costs:
    """`variants[v][stage]`: micro-batches of different lengths each have their own variant.

    So do those of different routes. The variants of a sequence's pieces follow that of its first.
    """

    variants: tuple[tuple[StageCost, ...], ...]
    syncs: tuple[StageSync, ...]
    ranks: tuple[RankCost, ...]
    variant_of_microbatch: tuple[int, ...] | None = None  # None: all are variant 0
    overlap_reduce: bool = False
    overlap_gather: bool = False
    tied_exchange_s: float = 0.0
    tied_exchange_bytes: float = 0.0
    tokens: int | None = None  # per step, over all replicas
    ideal_s: float | None = None  # the step's model FLOPs at the peak rate: MFU's numerator
    error_bars: ErrorBars | None = None
    notes: tuple[str, ...] = ()  # what has no measured run behind it

    @property
    def stages(self) -> tuple[StageCost, ...]:
        return self.variants[0]

    def variants_of(self, microbatches: int) -> NDArray[np.int64]:
        return np.array(self.variant_of_microbatch or [0] * microbatches)

    def table(self, read: Callable[[StageCost], object]) -> NDArray[np.float64]:
        """What `read` takes from each stage's cost, by variant and stage."""
        return np.array([list(map(read, stages)) for stages in self.variants], np.float64)

    def step_options(self, sync_optimizer: bool) -> StepOptions:
        """The tasks that these costs call for."""
        sends = (s for v in self.variants for c in v for s in (c.send_activation, c.send_gradient))
        gathers = any(sync.gather_s for sync in self.syncs)
        return StepOptions(
            free_transfers=not any(send.seconds for send in sends),
            buckets=tuple(len(sync.buckets) for sync in self.syncs),
            overlap_reduce=self.overlap_reduce,
            gather=("overlapped" if self.overlap_gather else "after_update") if gathers else "none",
            tied_embeddings=self.tied_exchange_s > 0,
            sync_optimizer=sync_optimizer,
            head_lags=self._head_lags() if self.stages[0].shared_head != SharedHead() else (),
        )

    def _head_lags(self) -> tuple[int, ...]:
        times = self.table(lambda c: (*map(sum, c.times[:2]), c.shared_head.broadcast.seconds))
        return head_lags(len(self.ranks), *times.mean(axis=(0, 1)))
