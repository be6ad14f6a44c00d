"""What ends a device's step: reducing the gradients, their norm, the update and the gather.

A closing task does what is ready, and the next one first completes what was left, so the graph of
a job with other buckets still gives the same step.
"""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from pipesim.graph.tasks import Task
from pipesim.runtime.holding import Holding
from pipesim.runtime.plan import StepRule
from pipesim.runtime.precision import squared_norm, wide


class Closing:
    """`due` counts, by stage, the passes that have yet to add their weight gradients."""

    def __init__(self, holding: Holding, rule: StepRule) -> None:
        self.holding, self.plan, self.report = holding, holding.plan, holding.report
        self.rule = rule
        rank, pieces = holding.device.rank, len(self.plan.batching.pieces)
        self.due = Counter({s: self.plan.ranks_of[s].count(rank) * pieces for s in holding.stages})
        self._unreduced = {
            n: weight for n, weight in holding.weights.items() if weight.spec.trainable
        }
        self._is_complete = False

    async def reduce(self, task: Task) -> None:
        buckets = self.plan.buckets[task.stage]
        bucket = buckets[task.index] if task.index < len(buckets) else ()
        if not any(self.due[stage] for name in bucket for stage in self.plan.users[name]):
            await self._reduce(bucket)

    async def complete_gradients(self) -> None:
        if not self._is_complete:
            self._is_complete = True
            for stage in self.holding.stages:
                for bucket in self.plan.buckets[stage]:
                    await self._reduce(bucket)
            await self.holding.sum_copies()

    async def update(self) -> None:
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
        held = self.holding.weights
        for bucket in reversed(self.plan.buckets[task.stage]) if task.index == 0 else ():
            sharded = (held[name] for name in bucket if name in held and held[name].sharded)
            await self.holding.gather(
                [weight for weight in sharded if not weight.gathered_per_pass]
            )

    async def _reduce(self, bucket: tuple[str, ...]) -> None:
        await self.holding.reduce([self._unreduced.pop(n) for n in bucket if n in self._unreduced])

    async def _measure_norm(self) -> None:
        """In float64, so the norm is infinite or NaN only if some gradient is."""
        squares = np.zeros(self.plan.grid.pp)
        for name, piece in self.report.gradients.items():
            if self.holding.counts_in_norm(self.holding.weights[name]):
                squares[self.holding.device.rank] += squared_norm(piece.array)
        squares = await self.holding.site.world.all_reduce(squares, "norm")
        self.report.local_norms = tuple(np.sqrt(squares).tolist())
        self.report.norm = math.sqrt(squares.sum())
        self.report.overflow = not math.isfinite(self.report.norm)
