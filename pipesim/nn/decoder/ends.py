"""The two ends of the transformer: the embedding, and the head with multi-token prediction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipesim.errors import InputError
from pipesim.model.layers import LayerSpec
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.decoder.layer import DecoderLayer
from pipesim.nn.decoder.maker import Maker
from pipesim.nn.layers.dense import Dense
from pipesim.nn.layers.embedding import TokenEmbedding
from pipesim.nn.layers.losses import CrossEntropyLoss, SplitCrossEntropy
from pipesim.runtime.blocks import Block, Chain, Labels, Pending, Sum
from pipesim.runtime.precision import Array, wide_dtype
from pipesim.runtime.sequence import AtPositions
from pipesim.runtime.site import Site
from pipesim.runtime.tensor_parallel import Enter, GatherColumns, Leave
from pipesim.runtime.vocabulary import HeadInput
from pipesim.runtime.weights import ALL_RANKS

PREDICTION_WEIGHT = 0.1  # of the mean of the depths' losses; Megatron's --mtp-loss-scaling-factor


class InputEmbedding(TokenEmbedding):
    def look_up(self, inside: Builder) -> Block:
        block = inside.leaf(self)
        if self.positions and inside.site.cuts_sequence:
            block = AtPositions(inside.site, block)
        return Chain(block, Leave(inside.group, self.sequence_parallel)) if self.tp > 1 else block

    def build(self, builder: Builder) -> Block:
        """Where all ranks share the vocabulary, the first stage's input is embedded already."""
        return Chain() if builder.site.mesh.vocabulary else self.look_up(builder.split())


class OutputHead(Dense):
    """Split by vocabulary. Cross-entropy takes the logits as they are; all else gathers them."""

    def _entering(self, builder: Builder, body: Block) -> Block:
        if self.tp == 1:
            return body
        return Enter(builder.group, self.sequence_parallel, body, self.regather_inputs)

    def build(self, builder: Builder) -> Block:
        if builder.site.mesh.vocabulary:
            problem = "gives no logits; put the network and a CrossEntropyLoss in a WithLossCell"
            raise InputError(problem, key="vocab_parallel")
        logits = self._entering(builder, builder.split().leaf(self))
        gathered = Chain(logits, GatherColumns(builder.group, self.out_channels))
        return gathered if self.tp > 1 else logits

    def build_with(self, following: Cell, builder: Builder) -> Block | None:
        if type(following) is not CrossEntropyLoss:
            return None
        if builder.site.mesh.vocabulary:
            if following.reduction == "none":
                raise InputError("gives one loss; use a mean or a sum", key="vocab_parallel")
            return self._entering(builder, _ToAllRanks(following, self.out_channels))
        loss = SplitCrossEntropy(following, builder.group, self.out_channels)
        return Chain(self._entering(builder, builder.split().leaf(self)), loss)


@dataclass(frozen=True)
class _ToAllRanks:
    """Stands where the head and the loss would."""

    loss: CrossEntropyLoss
    classes: int

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        self.loss.check(x, labels, self.classes)
        weights = self.loss.term_weights(labels).astype(wide_dtype(x.dtype))
        if self.loss.reduction != "sum":
            weights /= self.loss.count(labels) or 1
        return HeadInput(x, labels[0], weights, self.classes), None

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return dy


class VocabularyShare(Cell):
    """Gives a rank its rows of the embedding and the head, which the worker runs between passes."""

    def __init__(self, embedding: InputEmbedding, head: OutputHead) -> None:
        super().__init__(auto_prefix=False)
        self.ends = embedding, head

    def build(self, builder: Builder) -> Block:
        inside, (embedding, head) = builder.split_at(ALL_RANKS), self.ends
        builder.site.vocabulary = embedding.look_up(inside), inside.leaf(head)
        return Chain()


class Prediction(Cell):
    """One depth of multi-token prediction (DeepSeek-V3, arXiv:2412.19437, section 2.2)."""

    def __init__(self, layer: LayerSpec, make: Maker) -> None:
        super().__init__(auto_prefix=False)
        hidden = layer.norm.hidden
        self.hidden_norm, self.token_norm = make.norm(layer.norm), make.norm(layer.norm)
        self.hidden_in, self.token_in = (make.dense(hidden, hidden) for _ in range(2))
        self.layer = DecoderLayer(inner_layer(layer), make)
        self.norm = make.norm(layer.norm)


def inner_layer(prediction: LayerSpec) -> LayerSpec:
    """Without the product that joins its two inputs, and the norms before and after."""
    return replace(prediction, parts=prediction.parts[1:], norms=prediction.norms - 3)


class PredictingHead(Cell):
    """The head. Before a cross-entropy, each depth also predicts one token further ahead."""

    feature_axis = -1

    def __init__(
        self, embedding: InputEmbedding, head: OutputHead, depths: list[Prediction]
    ) -> None:
        super().__init__(auto_prefix=False)
        self.head, self.depths = head, depths
        self.embedding = [embedding]  # in a list, since it is another stage's cell

    def build(self, builder: Builder) -> Block:
        return builder.block(self.head)

    def build_with(self, following: Cell, builder: Builder) -> Block | None:
        if type(following) is not CrossEntropyLoss:
            return None
        site, weight = builder.site, PREDICTION_WEIGHT / len(self.depths)
        deeper: list[Block] = []
        for ahead, depth in reversed(list(enumerate(self.depths, 1))):
            embedded = builder.chain(*self.embedding, depth.token_norm, depth.token_in)
            joined = Sum(
                builder.chain(depth.hidden_norm, depth.hidden_in),
                _LaterTokens(site, following, ahead, embedded),
            )
            loss = _LaterLoss(site, following, ahead, builder.chain(self.head, following), weight)
            deeper = [Chain(joined, builder.chain(depth.layer, depth.norm), Sum(loss, *deeper))]
        return Sum(builder.chain(self.head, following), *deeper)


@dataclass(frozen=True)
class _Ahead:
    """Position t has the label of token t + 1, so later tokens are the labels shifted."""

    site: Site
    loss: CrossEntropyLoss
    ahead: int
    body: Block

    def shifted(self, labels: Labels, steps: int) -> Array:
        """Padding where any label from here to there is, or the sequence ends."""
        cut, padding = self.site.cut, self.loss.ignore_index
        whole = cut.whole_labels if cut else labels
        known = np.where(self.loss.term_weights(whole), whole[0], padding)
        padded = np.pad(known, ((0, 0), (0, steps)), constant_values=padding)
        windows = np.lib.stride_tricks.sliding_window_view(padded, steps + 1, axis=1)
        later = np.where((windows == padding).any(axis=-1), padding, windows[..., -1])
        return later[:, cut.tokens.own] if cut and cut.tokens else later


class _LaterTokens(_Ahead):
    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        tokens = self.shifted(labels, self.ahead - 1)
        return await self.body.forward(np.where(tokens == self.loss.ignore_index, 0, tokens), ())

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return await self.body.backward(saved, dy, pending)


@dataclass(frozen=True)
class _LaterLoss(_Ahead):
    """A mean is taken over the count of the main loss, which keeps the sum linear in the batch."""

    weight: float

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        later, weight = (self.shifted(labels, self.ahead),), self.weight
        if self.loss.reduction in ("mean", "token_mean"):
            weight *= self.loss.count(later) / (self.loss.count(labels) or 1)
        loss, saved = await self.body.forward(x, later)
        return loss * weight, (saved, weight)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return await self.body.backward(saved[0], dy * saved[1], pending)
