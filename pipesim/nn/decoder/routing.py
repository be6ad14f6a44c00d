"""How tokens choose their experts and reach them.

A token has `top_k` slots. The experts' block maps (tokens, each slot's choice) to each slot's
output. A choice past the last expert leaves the token as it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.model.parts import MoeSpec
from pipesim.nn.layers.dense import rows
from pipesim.runtime.blocks import Block, Each, Labels, Pending
from pipesim.runtime.precision import Array, like, wide
from pipesim.runtime.site import Site


@dataclass(frozen=True)
class Routed:
    """From (logits, tokens) to the slots' outputs, weighted by a softmax over their logits.

    A lone slot's weight would always be 1, so it takes its share of all the logits instead.

    The balancing loss is Hugging Face's: experts × Σ (slots chosen per token × mean probability),
    over the tokens that the device routes at once. It adds to the gradient, not to the loss shown.
    """

    part: MoeSpec
    experts: Block
    site: Site
    balancing_loss: float

    def _choose(self, logits: Array) -> Array:
        part = self.part
        if part.top_groups < part.groups:
            best = logits[:, : part.experts].reshape(len(logits), part.groups, -1).max(axis=-1)
            is_shut = (-best).argsort(axis=1, kind="stable").argsort(axis=1) >= part.top_groups
            logits = logits.copy()
            logits[:, : part.experts][is_shut.repeat(part.experts // part.groups, 1)] = -np.inf
        return np.argsort(-logits, axis=1, kind="stable")[:, : part.top_k].copy()

    def _shares(self, logits: Array, chosen: Array) -> Array:
        if self.part.top_k == 1:
            return _softmax(logits)
        return _softmax(np.where(_counts(chosen, self.part.outputs), logits, -np.inf))

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        logits, tokens = wide(rows(x[0])), rows(x[1])
        chosen = self._choose(logits)
        outputs, saved = await self.experts.forward((tokens, chosen), ())
        gates = np.take_along_axis(self._shares(logits, chosen), chosen, axis=1)
        y = like(np.einsum("tk,tkh->th", gates, wide(outputs)), outputs)
        return y.reshape(x[1].shape), (saved, logits, chosen, outputs)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        experts_saved, logits, chosen, outputs = saved
        d_slots, shares = wide(rows(dy))[:, None], self._shares(logits, chosen)
        d_shares = np.zeros_like(shares)
        np.put_along_axis(d_shares, chosen, np.vecdot(wide(outputs), d_slots), axis=1)
        d_logits = _through_softmax(shares, d_shares)
        if self.balancing_loss:
            load = _counts(chosen, self.part.outputs).mean(axis=0) * self.part.outputs
            seed = self.balancing_loss * self.site.seed / len(self.site.groups.tensor)
            d_logits += _through_softmax(_softmax(logits), load * seed / len(logits))
        d_outputs = like(d_slots * np.take_along_axis(shares, chosen, axis=1)[..., None], dy)
        dx = await self.experts.backward(experts_saved, d_outputs, pending)
        return like(d_logits, dy).reshape(*dy.shape[:-1], -1), like(dx, dy).reshape(dy.shape)


def _counts(chosen: Array, choices: int) -> Array:
    counts: Array = (chosen[..., None] == np.arange(choices)).sum(axis=1)
    return counts


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares: Array = powers / powers.sum(axis=1, keepdims=True)
    return shares


def _through_softmax(shares: Array, d_shares: Array) -> Array:
    d_logits: Array = shares * (d_shares - np.vecdot(shares, d_shares)[:, None])
    return d_logits


@dataclass(frozen=True)
class InPlace:
    """The device has its part of every expert. Of the terms of their sum, one `keeps_tokens`."""

    experts: list[Block]
    keeps_tokens: bool

    def _is_kept(self, chosen: Array) -> Array:
        return ((chosen >= len(self.experts)) & self.keeps_tokens)[..., None]

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        tokens, chosen = x
        outputs, saved = tokens[:, None] * self._is_kept(chosen), []
        for number, expert in enumerate(self.experts):
            slots = np.nonzero(chosen == number)
            outputs[slots], kept = await expert.forward(tokens[slots[0]], ())
            saved.append(kept)
        return outputs, (chosen, saved)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        chosen, by_expert = saved
        dx = (wide(dy) * self._is_kept(chosen)).sum(axis=1)
        for number, (expert, kept) in enumerate(zip(self.experts, by_expert, strict=True)):
            slots = np.nonzero(chosen == number)
            dx[slots[0]] += wide(await expert.backward(kept, dy[slots], pending))
        return dx


class Dispatched:
    """Sends tokens to the devices that have their experts, and gets the outputs back.

    Each expert gets a row for every token, which is zero unless the token chose it. So no token is
    dropped, and neither messages nor saved arrays change their size with the routing.
    """

    def __init__(self, own: list[Block], site: Site) -> None:
        self.own, self.slots, self.tensor = Each(*own), site.experts, site.expert_groups.tensor
        self.count = len(own) * len(self.slots)

    async def _dispatch(self, by_expert: Array) -> Array:
        """From (experts, tokens, width) to the rows of all senders for each expert held here."""
        received = await self.slots.all_to_all(by_expert, "experts")
        by_sender = np.split(received, len(self.slots))
        return await self.tensor.all_gather(np.concatenate(by_sender, axis=1), "experts", axis=1)

    async def _combine(self, by_expert: list[Array]) -> Array:
        """The transpose of `_dispatch`."""
        summed = await self.tensor.reduce_scatter(np.stack(by_expert), "experts", axis=1)
        by_sender = np.split(summed, len(self.slots), axis=1)
        return await self.slots.all_to_all(np.concatenate(by_sender), "experts")

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        tokens, chosen = x
        is_sent = _counts(chosen, self.count).T[..., None] > 0
        outputs, saved = await self.own.forward(await self._dispatch(tokens * is_sent), ())
        by_choice = np.concatenate([await self._combine(outputs), tokens[None]])
        slots = np.minimum(chosen, self.count), np.arange(len(tokens))[:, None]
        return by_choice[slots], (slots, saved)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        slots, by_expert = saved
        by_choice = np.zeros((self.count + 1, len(dy), dy.shape[-1]), dy.dtype)
        np.add.at(by_choice, slots, dy)
        dxs = await self.own.backward(by_expert, await self._dispatch(by_choice[:-1]), pending)
        return wide(await self._combine(dxs)).sum(axis=0) + wide(by_choice[-1])
