"""The last stage's outputs: how much each counts, the gradient that it starts, and their sum."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from pipesim.runtime.batch import Cut, Tokens
from pipesim.runtime.holding import Holding
from pipesim.runtime.messages.transport import Tag
from pipesim.runtime.post import Post
from pipesim.runtime.precision import Array


class Output(NamedTuple):
    """Of one slice."""

    value: Array
    share: float = 1.0
    tokens: Tokens | None = None

    @property
    def term(self) -> Array:
        """Its part in the sum. An output with a token axis takes its place in the sequence."""
        value = self.value if self.share == 1 else self.value * self.share
        return self.tokens.spread(value) if self.tokens and value.ndim > 1 else value


class Outputs:
    def __init__(self, holding: Holding, post: Post, inputs: Sequence[Array]) -> None:
        self._holding, self._plan, self._post = holding, holding.plan, post
        self._labels = inputs[1:]
        self._tokens: float | None = None
        self._kept: dict[tuple[int, int], list[Output]] = {}

    async def share(self, cut: Cut) -> float:
        """The weight of one cut's loss."""
        plan = self._plan
        if plan.count_tokens:
            total = await self._count_batch()
            return plan.count_tokens(cut.labels) / total if total else 0.0
        if cut.tokens and plan.count_terms:
            return plan.count_terms(cut.labels) / (plan.count_terms(cut.whole_labels) or 1)
        return 1.0

    async def _count_batch(self) -> float:
        if self._tokens is None:
            plan, replica = self._plan, self._holding.device.replica
            assert plan.count_tokens
            own = plan.count_tokens(tuple(plan.batching.rows_of(x, replica) for x in self._labels))
            replicas = self._holding.groups.replicas
            total = await replicas.all_reduce(np.array(own, np.float64), "tokens")
            self._tokens = float(total) / plan.mesh.cp
        return self._tokens

    def keep(self, microbatch: int, piece: int, slices: list[Output]) -> None:
        self._kept[microbatch, piece] = slices

    def gradients(self, microbatch: int, piece: int, seed: float) -> list[Array]:
        return [np.full_like(y, seed * share) for y, share, _ in self._kept[microbatch, piece]]

    async def report(self, to_all_ranks: bool) -> None:
        """The ranks that hold the last stage add up its outputs. They must be called first."""
        plan, holding, tag = self._plan, self._holding, Tag("result")
        sources = list(dict.fromkeys(plan.ranks_of[-1]))
        if holding.device.rank not in sources:
            if to_all_ranks:
                (holding.report.loss,) = self._post.receive(sources[0], tag)
            return
        sums = (reduce(np.add, (y.term for y in self._kept[key])) for key in sorted(self._kept))
        total = np.asarray(reduce(np.add, sums))
        peers = holding.groups.replicas if plan.count_tokens else holding.site.context
        for group in (peers, holding.join([holding.device.on_rank(rank) for rank in sources])):
            total = await group.all_reduce(total, "tokens")
        holding.report.loss = total
        if to_all_ranks and holding.device.rank == sources[0]:
            for rank in (rank for rank in range(plan.grid.pp) if rank not in sources):
                self._post.send(rank, tag, [total])
