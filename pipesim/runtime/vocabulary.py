"""The step of a device whose rank holds a share of the embedding and of the output head.

It is Yeung et al.'s `vocab-2` (arXiv:2411.05288). Pass S makes a softmax over the rank's share and
multiplies out its input gradient, so that the last stage need only weight and add the ranks'.
Pass T, which follows the next S, makes the weight gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from pipesim.graph.tasks import Task
from pipesim.runtime.blocks import Block, Pending
from pipesim.runtime.devices import cut, whole
from pipesim.runtime.messages.transport import Tag
from pipesim.runtime.outputs import Output
from pipesim.runtime.precision import Array, like, wide
from pipesim.runtime.worker import Worker

_INPUT, _SOFTMAX, _TO_LAST = range(3)  # the messages of a micro-batch


class HeadInput(NamedTuple):
    """What the last stage hands to all ranks."""

    hidden: Array
    labels: Array
    weights: Array  # of each token's term in the loss
    classes: int


class _Softmax(NamedTuple):
    """Of one rank's classes, for each token."""

    peak: Array
    total: Array  # of exp(logit − peak)
    picked: Array  # the label's logit, or 0 if another rank has that class


class _Local(NamedTuple):
    """What S leaves for T."""

    saved: Any
    probabilities: Array
    is_label: Array
    weights: Array


class VocabularyWorker(Worker):
    async def start(self, broadcast_weights: Sequence[str]) -> None:
        """All ranks look up the tokens of every micro-batch, and add up what they found."""
        await super().start(broadcast_weights)
        self._stage = next(iter(self.holding.stages))
        self._awaiting: tuple[int, list[_Local]] | None = None
        self._looked_up: list[Any] = []
        self._embedding_gradients: dict[int, list[Array]] = {}
        self._weights: dict[int, list[Array]] = {}  # of the loss's terms
        await self._fetch_weights(self._stage)
        rows = []
        for microbatch in range(self.plan.microbatches):
            for (part,) in self._by_slice(microbatch, 0):
                y, saved = await self._blocks[0].forward(part.x, ())
                rows.append(y)
                self._looked_up.append(saved)
        embedded = await self.site.pipeline.all_reduce(np.stack(rows), "vocabulary")
        self._embedded = embedded.reshape(self.plan.microbatches, -1, *embedded.shape[1:])

    @property
    def _blocks(self) -> tuple[Block, Block]:
        assert self.site.vocabulary
        return self.site.vocabulary

    async def vocabulary(self, task: Task) -> None:
        await self._fetch_weights(self._stage)
        await self._weight_pass()
        if task.index < self.plan.microbatches:
            await self._softmax_pass(task.index)
        self._drop_weights(self._stage)

    async def _softmax_pass(self, microbatch: int) -> None:
        last, head, tensor = self.plan.placement[-1], self._blocks[1], self.site.groups.tensor
        softmaxes, to_last, kept = [], [], []
        for given in self.post.receive(last, Tag("vocabulary", _INPUT, microbatch)):
            narrow, saved = await head.forward(given.hidden, ())
            logits, shard = wide(narrow), self.device.rank * len(tensor) + tensor.index
            (own,) = cut(whole((given.classes,)), 0, shard, self.plan.grid.pp * len(tensor))
            is_label = (given.labels[..., None] == np.arange(own.start, own.stop)).astype(
                narrow.dtype
            )
            peak = await tensor.all_max(logits.max(axis=-1, initial=-np.inf), "tensor")
            powers = np.exp(logits - peak[..., None])
            total = await tensor.all_reduce(powers.sum(axis=-1), "tensor")
            picked = await tensor.all_reduce((logits * wide(is_label)).sum(axis=-1), "tensor")
            local = _Local(saved, powers / total[..., None], is_label, given.weights)
            terms = (like(local.probabilities, narrow), is_label)
            gradients = [await head.backward(copy(saved), term, []) for term in terms]
            softmaxes.append(_Softmax(peak, total, picked))
            to_last.append((softmaxes[-1], *gradients))
            kept.append(local)
        for rank in range(self.plan.grid.pp) if self.trains else ():
            self.post.send(rank, Tag("vocabulary", _SOFTMAX, microbatch), softmaxes)
        self.post.send(last, Tag("vocabulary", _TO_LAST, microbatch), to_last)
        self._awaiting = (microbatch, kept) if self.trains else None

    async def _weight_pass(self) -> None:
        if self._awaiting:
            (microbatch, kept), self._awaiting = self._awaiting, None
            pending: list[Pending] = []
            for local, softmaxes in zip(kept, self._from_all(_SOFTMAX, microbatch), strict=True):
                share = _shares_of(softmaxes)[0][self.device.rank]
                slopes = local.probabilities * share[..., None] - wide(local.is_label)
                slopes *= self.rule.seed * local.weights[..., None]
                await self._blocks[1].backward(local.saved, like(slopes, local.is_label), pending)
            for leaf, arrays in pending:
                leaf.add_weight_gradients(arrays)

    def _from_all(self, message: int, microbatch: int) -> list[Any]:
        """By slice, what each rank sent."""
        tag = Tag("vocabulary", message, microbatch)
        by_rank = [self.post.receive(rank, tag) for rank in range(self.plan.grid.pp)]
        return list(zip(*by_rank, strict=True))

    def _first_inputs(self, task: Task) -> list[Any]:
        return [rows.copy() for rows in self._embedded[task.index]]

    async def _take_outputs(self, task: Task, ys: list[Any]) -> None:
        cuts = zip(self.cuts[task.index, 0], ys, strict=True)
        inputs = [y._replace(weights=y.weights * await self.outputs.share(c)) for c, y in cuts]
        self._weights[task.index] = [given.weights for given in inputs]
        for rank in range(self.plan.grid.pp):
            self.post.send(rank, Tag("vocabulary", _INPUT, task.index), inputs)

    async def _output_gradients(self, task: Task) -> list[Any]:
        return self._combine(task.index)

    def _combine(self, microbatch: int) -> list[Array]:
        """Note the loss, and return each slice's gradient of the head's input."""
        losses, gradients = [], []
        slices = zip(
            self._weights.pop(microbatch), self._from_all(_TO_LAST, microbatch), strict=True
        )
        for weights, by_rank in slices:
            softmaxes, of_softmax, of_label = zip(*by_rank, strict=True)
            shares, terms = _shares_of(softmaxes)
            losses.append(Output(np.asarray((terms * weights).sum())))
            dx = (wide(np.stack(of_softmax)) * shares[..., None] - wide(np.stack(of_label))).sum(0)
            gradients.append(like(dx * (self.rule.seed * weights[..., None]), of_label[0]))
        self.outputs.keep(microbatch, 0, losses)
        return gradients

    def _hand_back(self, task: Task, dxs: list[Any]) -> None:
        super()._hand_back(task, dxs)
        if task.stage == 0:
            self._embedding_gradients[task.index] = dxs

    async def reduce(self, task: Task) -> None:
        """No bucket is sure to be complete before the ranks have met."""

    async def exchange_tied(self, task: Task) -> None:
        if self._looked_up:
            await self._add_embedding_gradients()
        await super().exchange_tied(task)

    async def _add_embedding_gradients(self) -> None:
        """All ranks get the embedding's gradient from the first."""
        gradients = np.zeros_like(self._embedded)
        for microbatch, slices in self._embedding_gradients.items():
            gradients[microbatch] = slices
        gradients = await self.site.pipeline.all_reduce(gradients, "vocabulary")
        await self._fetch_weights(self._stage)
        pending: list[Pending] = []
        for microbatch, slices in enumerate(gradients):
            for _, dy in self._by_slice(microbatch, 0, list(slices)):
                await self._blocks[0].backward(self._looked_up.pop(0), dy, pending)
        await self._add_weight_gradients(self._stage, pending)

    async def finish(self, broadcast_result: bool) -> None:
        for microbatch in list(self._weights):  # those that had no backward
            self._combine(microbatch)
        await super().finish(broadcast_result)


def _shares_of(softmaxes: Sequence[_Softmax]) -> tuple[Array, Array]:
    """Each rank's share of each token's probability, and the token's loss."""
    peaks, totals, picked = map(np.stack, zip(*softmaxes, strict=True))
    peak = peaks.max(axis=0)
    masses = totals * np.exp(peaks - peak)
    return masses / masses.sum(axis=0), np.log(masses.sum(axis=0)) + peak - picked.sum(axis=0)
