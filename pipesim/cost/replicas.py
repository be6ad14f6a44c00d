"""Data parallelism: what ZeRO shards, and the traffic between replicas that follows from it.

Level 1 reduce-scatters gradients and gathers weights once a step. Level 2 reduce-scatters after
every micro-batch. Level 3 also gathers weights for every forward and every backward.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from pipesim.cost.network import Collective, Group
from pipesim.cost.operators import FORWARD, INPUT, WEIGHT, Exchange, Tensor
from pipesim.cost.setup import Setup
from pipesim.cost.table import Port
from pipesim.units import KIB

Message = tuple[Collective, float, Group]  # with its payload in bytes


class Share(NamedTuple):
    """A device's parameters before sharding. Those under the threshold stay whole."""

    sharded: float = 0.0
    whole: float = 0.0
    routed_sharded: float = 0.0
    routed_whole: float = 0.0

    @property
    def shardable(self) -> float:
        return self.sharded + self.routed_sharded

    @staticmethod
    def total(counted: Iterable[tuple[Share, float]]) -> Share:
        sharded = whole = routed_sharded = routed_whole = 0.0
        for share, count in counted:  # spelled out, since a plan adds up millions
            sharded += count * share.sharded
            whole += count * share.whole
            routed_sharded += count * share.routed_sharded
            routed_whole += count * share.routed_whole
        return Share(sharded, whole, routed_sharded, routed_whole)


class Sharers(NamedTuple):
    everyone: Group  # all that hold the same parameters
    shards: Group  # those that divide them among themselves
    copies: Group  # those that hold the same shard


class Replicas:
    def __init__(self, setup: Setup) -> None:
        work = setup.work
        self.setup, self.count = setup, work.dp * work.cp
        self._dense = self._sharers(self.count, work.tp)
        self._routed = self._sharers(work.expert_replicas, work.expert_tp * work.ep)
        in_fp8 = work.stores_fp8_weights(setup.framework) and work.fp8_recipe != "mxfp8"
        self._gathered_bytes = 1 if in_fp8 else setup.value_bytes
        self.port: Port = self._dense.everyone.port
        self.stays_gathered = setup.framework.pipeline_stays_gathered and setup.ranks > 1
        self.traffic_level = min(work.zero, 1) if self.stays_gathered else work.zero
        # FSDP in a pipeline reduces a stage's gradients in one action, which compute waits for.
        self.overlaps_reduction = work.dp_overlap and self.traffic_level == work.zero

    def _sharers(self, count: int, stride: int) -> Sharers:
        work, group = self.setup.work, self.setup.network.group
        shards = math.gcd(work.zero_group or count, count) if work.zero else 1
        copies = group(count // shards, stride * shards)
        return Sharers(group(count, stride), group(shards, stride), copies)

    def share(self, tensors: Iterable[Tensor]) -> Share:
        parts = [0.0] * len(Share._fields)
        smallest = self.setup.work.zero_threshold_kib * KIB / self.setup.value_bytes
        for tensor in tensors:
            sharers = self._routed if tensor.routed else self._dense
            whole = tensor.elements < smallest or sharers.shards.size == 1
            parts[2 * tensor.routed + whole] += tensor.elements
        return Share(*parts)

    def own_elements(self, share: Share) -> float:
        """What is left to one device after sharding."""
        return sum(sharded / of.shards.size + whole for sharded, whole, of in self._parts(share))

    def step_reductions(self, share: Share) -> list[Message]:
        size, messages = self.setup.reduce_bytes, list[Message]()
        for sharded, whole, of in self._parts(share):
            if self.setup.work.zero == 1 and not self.setup.framework.scatters_gradients:
                sharded, whole = 0.0, sharded + whole
            if self.traffic_level == 1:
                messages.append(("reduce_scatter", sharded * size, of.shards))
            messages.append(("all_reduce", sharded * size / of.shards.size, of.copies))
            messages.append(("all_reduce", whole * size, of.everyone))
        return _real(messages)

    def step_gathers(self, share: Share, frozen: Share) -> list[Message]:
        """Frozen weights are sharded only at level 3."""
        gathered = Share.total([(share, 1), (frozen, self.setup.work.zero == 3)])
        return self._on_shards("all_gather", gathered) if self.traffic_level < 3 else []

    def pass_exchanges(
        self, share: Share, frozen: Share, phases: tuple[int, ...], compute_s: float
    ) -> list[Exchange]:
        """A block's traffic is prefetched or trails, so a block's worth of compute can hide it."""
        messages = []
        if self.traffic_level == 3 and (FORWARD in phases or INPUT in phases):
            messages += self._on_shards("all_gather", Share.total([(share, 1), (frozen, 1)]))
        if self.traffic_level >= 2 and WEIGHT in phases:
            messages += self._on_shards("reduce_scatter", share)
        overlap = self.setup.framework.prefetch_overlap * self.setup.work.dp_overlap
        total_s = self.seconds(messages)
        return [
            Exchange(
                "data", phases[0], *message, compute_s * self.seconds([message]) / total_s, overlap
            )
            for message in messages
        ]

    def seconds(self, messages: Iterable[Message], pieces: int = 1) -> float:
        """Each message is sent as `pieces` equal collectives."""
        seconds = self.setup.network.seconds
        return pieces * sum(seconds(kind, size / pieces, group) for kind, size, group in messages)

    def _on_shards(self, collective: Collective, share: Share) -> list[Message]:
        size = self._gathered_bytes if collective == "all_gather" else self.setup.reduce_bytes
        return _real((collective, part * size, of.shards) for part, _, of in self._parts(share))

    def _parts(self, share: Share) -> tuple[tuple[float, float, Sharers], ...]:
        return (
            (share.sharded, share.whole, self._dense),
            (share.routed_sharded, share.routed_whole, self._routed),
        )


def _real(messages: Iterable[Message]) -> list[Message]:
    return [(kind, size, group) for kind, size, group in messages if size and group.size > 1]
