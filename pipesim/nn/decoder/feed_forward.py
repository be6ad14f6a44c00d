"""The second half of a transformer layer: one MLP, or a mixture of them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pipesim.model.parts import MlpSpec, MoeSpec
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.decoder.maker import Maker
from pipesim.nn.decoder.routing import Dispatched, InPlace, Routed
from pipesim.nn.layers.activations import Gated, Sigmoid
from pipesim.nn.layers.containers import SequentialCell
from pipesim.nn.layers.dense import split_region
from pipesim.runtime.blocks import Block, Branches, Chain, Sum
from pipesim.runtime.precision import Array, like, wide
from pipesim.runtime.tensor_parallel import OnOwnTokens


class MLP(Cell):
    def __init__(self, part: MlpSpec, make: Maker) -> None:
        super().__init__(auto_prefix=False)
        sizes = (part.hidden, part.width, part.bias)
        self.gate = make.dense(*sizes, "fc1").split_columns() if part.gated else None
        self.up = make.dense(*sizes, "fc1").split_columns()
        self.activation = Gated(make.activation()) if part.gated else make.activation()
        self.down = make.dense(part.width, part.hidden, part.bias, "fc2").split_rows()

    def build(self, builder: Builder) -> Block:
        """Inside a mixture, the region is the mixture's."""
        inside = builder.split()
        widen = inside.block(self.up)
        if self.gate:
            widen = Branches(inside.block(self.gate), widen)
        body = Chain(widen, inside.chain(self.activation, self.down))
        return body if builder.in_split_region else split_region(builder, self, body)


class _TokenGate(Gated):
    """Its gate is one number for each token."""

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Any, None]:
        (d_gate, d_value), _ = super().backward_input(saved, dy)
        return (like(wide(d_gate).sum(axis=-1, keepdims=True), dy), d_value), None


class MixtureOfExperts(Cell):
    """No token is dropped, so the result does not depend on how the batch is cut."""

    def __init__(self, part: MoeSpec, make: Maker) -> None:
        super().__init__(auto_prefix=False)
        hidden, narrow = part.hidden, part.expert.hidden
        shared = replace(part.expert, hidden=hidden, width=part.shared_width)
        self.part, self.balancing_loss = part, make.balancing_loss
        self.router = make.dense(hidden, part.outputs, part.router_bias)
        self.to_latent = make.dense(hidden, narrow) if narrow != hidden else None
        self.experts = SequentialCell([MLP(part.expert, make) for _ in range(part.experts)])
        self.from_latent = make.dense(narrow, hidden) if narrow != hidden else None
        self.shared_experts = SequentialCell([MLP(shared, make) for _ in range(part.shared)])
        self.shared_gate = make.dense(hidden, 1) if part.shared_gate else None

    def build(self, builder: Builder) -> Block:
        inside, site = builder.split(), builder.site
        inputs = Branches(inside.block(self.router), inside.chain(self.to_latent))
        experts = self._dispatched(builder) if site.mesh.dispatches else self._in_place(inside)
        mixing = Routed(self.part, experts, site, self.balancing_loss)
        routed: Block = Chain(inputs, mixing, inside.chain(self.from_latent))
        shared = self._shared(inside)
        if not site.mesh.dispatches:
            return split_region(builder, self, Sum(routed, *shared))
        if not self.sequence_parallel:
            routed = OnOwnTokens(builder.group, routed)
        return Sum(routed, *(split_region(builder, self, block) for block in shared))

    def _in_place(self, inside: Builder) -> Block:
        experts = [inside.block(expert) for expert in self.experts]
        return InPlace(experts, keeps_tokens=inside.group.index == 0)

    def _dispatched(self, builder: Builder) -> Block:
        """A device that is alone in its group, as in a survey of the weights, has all slots."""
        group, each = builder.site.experts, len(self.experts) // builder.site.mesh.ep
        own = [
            builder.split_at(number // each).block(expert)
            for number, expert in enumerate(self.experts)
            if len(group) == 1 or number // each == group.index
        ]
        return Dispatched(own, builder.site)

    def _shared(self, inside: Builder) -> list[Block]:
        if not len(self.shared_experts):
            return []
        total = Sum(*map(inside.block, self.shared_experts))
        if not self.shared_gate:
            return [total]
        gated = inside.block(_TokenGate(Sigmoid()))
        return [Chain(Branches(inside.block(self.shared_gate), total), gated)]
