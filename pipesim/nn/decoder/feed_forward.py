"""The second half of a transformer layer: one MLP, or a mixture of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipesim.model.parts import MlpSpec, MoeSpec
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.decoder.attention import MakeDense
from pipesim.nn.layers.activations import Activation, Gated
from pipesim.nn.layers.containers import SequentialCell
from pipesim.nn.layers.dense import rows, split_region
from pipesim.runtime.blocks import Block, Branches, Chain, Labels, Pending, Sum
from pipesim.runtime.precision import Array, like, wide


class MLP(Cell):
    def __init__(self, part: MlpSpec, activation: Activation, dense: MakeDense) -> None:
        super().__init__(auto_prefix=False)
        sizes = (part.hidden, part.width, part.bias)
        self.gate = dense(*sizes).split_columns() if part.gated else None
        self.up = dense(*sizes).split_columns()
        self.activation = Gated(activation) if part.gated else activation
        self.down = dense(part.width, part.hidden, part.bias).split_rows()

    def build(self, builder: Builder) -> Block:
        """Inside a mixture, the region is the mixture's."""
        inside = builder.split()
        widen = inside.block(self.up)
        if self.gate:
            widen = Branches(inside.block(self.gate), widen)
        body = Chain(widen, inside.chain(self.activation, self.down))
        return body if builder.in_split_region else split_region(builder, self, body)


class MixtureOfExperts(Cell):
    """Each token goes to its `top_k` experts, weighted by a softmax over their scores (Mixtral).

    No token is dropped, so the result does not depend on how the batch is cut.
    """

    def __init__(self, part: MoeSpec, activation: Activation, dense: MakeDense) -> None:
        super().__init__(auto_prefix=False)

        def experts(count: int) -> SequentialCell:
            return SequentialCell([MLP(part.expert, activation, dense) for _ in range(count)])

        self.top_k = part.top_k
        self.router = dense(part.hidden, part.experts, False)
        self.experts = experts(part.experts)
        self.shared_experts = experts(part.shared)

    def build(self, builder: Builder) -> Block:
        inside = builder.split()
        experts = [inside.block(expert) for expert in self.experts]
        routed = _Routed(inside.block(self.router), experts, self.top_k)
        return split_region(builder, self, Sum(routed, *map(inside.block, self.shared_experts)))


class _Routed:
    """A token has `top_k` slots. Each expert fills the slots that chose it, which may be none."""

    def __init__(self, router: Block, experts: list[Block], top_k: int) -> None:
        self.router, self.experts, self.top_k = router, experts, top_k

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        logits, router_saved = await self.router.forward(x, ())
        tokens, logits = rows(x), rows(logits)
        chosen = np.argsort(-wide(logits), axis=1, kind="stable")[:, : self.top_k].copy()
        scores = np.take_along_axis(wide(logits), chosen, axis=1)
        gates = np.exp(scores - scores[:, :1])
        gates /= gates.sum(axis=1, keepdims=True)
        outputs = np.empty((*chosen.shape, tokens.shape[1]), logits.dtype)
        experts_saved = []
        for number, expert in enumerate(self.experts):
            slots = np.nonzero(chosen == number)
            outputs[slots], kept = await expert.forward(tokens[slots[0]], ())
            experts_saved.append(kept)
        y = like(np.einsum("tk,tkh->th", gates, wide(outputs)), outputs)
        return y.reshape(x.shape), (router_saved, experts_saved, chosen, gates, outputs)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Array:
        router_saved, experts_saved, chosen, gates, outputs = saved
        d_slots = wide(rows(dy))[:, None]
        d_gates = np.vecdot(wide(outputs), d_slots)
        d_scores = gates * (d_gates - np.vecdot(gates, d_gates)[:, None])
        d_logits = np.zeros((len(chosen), len(self.experts)), d_scores.dtype)
        np.put_along_axis(d_logits, chosen, d_scores, axis=1)
        d_logits = like(d_logits, dy).reshape(*dy.shape[:-1], -1)
        dx = rows(wide(await self.router.backward(router_saved, d_logits, pending)))
        d_outputs = like(d_slots * gates[..., None], dy)
        for number, (expert, kept) in enumerate(zip(self.experts, experts_saved, strict=True)):
            slots = np.nonzero(chosen == number)
            dx[slots[0]] += wide(await expert.backward(kept, d_outputs[slots], pending))
        return like(dx, dy).reshape(dy.shape)
