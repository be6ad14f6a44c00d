"""The embedding, and the head with its loss."""

from __future__ import annotations

import math
from typing import NamedTuple

from pipesim.cost.operators import FORWARD, INPUT, WEIGHT, Exchange, Tally, Tensor
from pipesim.cost.parts.mlp import add_projections
from pipesim.cost.setup import FP32_BYTES, Setup
from pipesim.model.parts import EmbeddingSpec, HeadSpec

LOSS_REDUCTIONS = 3  # per token, over the split vocabulary: maximum, target logit and sum


class Loss(NamedTuple):
    """A cross-entropy, in bytes a logit. Pairs are of the forward and the backward."""

    moved: tuple[int, int]
    saved: int
    beside_saved: tuple[int, int]
    launches: int


IN_PLACE = Loss((6, 4), 2, (0, 0), 2)  # it overwrites the logits with their gradient
# Megatron casts to float32, and makes a pass each for the maximum, the shift, the exponential, the
# sum and the division. Its native fusion compiles them into three, and keeps the same softmax.
IN_PASSES = Loss((38, 14), 4, (2, 2), 8)
NATIVE = Loss((22, 10), 4, (2, 2), 4)
# Autograd makes a new float32 tensor for the cast, the log-softmax and the gradient of each.
AUTOGRAD = Loss((18, 26), 4, (6, 8), 4)
COMPILED = Loss((6, 4), 2, (0, 2), 2)  # the gradient stands beside the logits
LOSSES = {True: IN_PLACE, "native": NATIVE, False: IN_PASSES}  # by fused_loss
TORCH_LOSSES = LOSSES | {True: COMPILED, False: AUTOGRAD}


def tally_embedding(setup: Setup, part: EmbeddingSpec) -> Tally:
    """The lookup's gradient is a dense table, cleared and added once per micro-batch."""
    tally = Tally(setup, trains=setup.work.trains_embedding)
    tables = [setup.vocab * part.hidden, part.positions * part.hidden]
    tally.tensors += [Tensor(tables[0])] + [Tensor(tables[1], partial=True)] * bool(tables[1])
    mask = setup.dropout * setup.own_tokens * part.hidden
    tally.elementwise(4 * setup.hidden_bytes, 2 * setup.hidden_bytes, saved=mask)
    tally.tensor_traffic("rows", setup.hidden_bytes)
    if part.norm:
        tally.norm(part.norm)
    tally.tensors += [Tensor(part.vectors, partial=True)] * bool(part.vectors)
    cleared = sum(tables) * setup.value_bytes
    tally.spend(WEIGHT, setup.kernels.stream_s(cleared + 2 * setup.hidden_bytes))
    tally.accumulate(sum(tables))
    tally.kept_bytes += setup.hidden_bytes
    return tally


def tally_head(setup: Setup, part: HeadSpec) -> Tally:
    """The last of its tensors is the output matrix. It stays in 16 bits under FP8."""
    tally = Tally(setup)
    if part.merge:
        add_projections(tally, part.merge)
    if part.norm:
        tally.norm(part.norm)
    if setup.work.lora or (part.tied and setup.work.frozen_layers):
        tally.trains = False
    if not setup.work.lora and not tally.trains:  # only the matrix that it shares is frozen
        tally.tuned, tally.tensors = tally.tensors, []
    chunks = min(setup.work.loss_chunks, math.ceil(setup.tokens))
    tally.linear(part.hidden, [setup.vocab], "columns", quantised=False, chunks=chunks)
    _add_loss(tally, chunks)
    # Whether or not the product accumulates in place, autograd is handed a whole weight gradient.
    tally.scratch_bytes[WEIGHT] = part.hidden * setup.vocab * setup.value_bytes * tally.trains
    if chunks > 1:  # the weight gradient cannot wait, or all the logits' gradients would
        tally.kept_bytes = 0.0
        for by_phase in (tally.seconds, tally.launches, tally.scratch_bytes):
            by_phase[INPUT:] = sum(by_phase[INPUT:]), 0.0
    return tally


def _add_loss(tally: Tally, chunks: int) -> None:
    """A chunk's gradient is taken at once, so its logits are gone before the next chunk's."""
    setup, logits = tally.setup, tally.setup.tokens * tally.setup.vocab / chunks
    loss = (TORCH_LOSSES if setup.framework.family == "torch" else LOSSES)[setup.fused_loss]
    saved = logits * max(loss.saved, setup.value_bytes)
    for phase, moved, beside in zip((FORWARD, INPUT), loss.moved, loss.beside_saved, strict=True):
        seconds = setup.kernels.stream_s(logits * moved, loss.launches)
        tally.spend(phase, chunks * seconds, chunks * loss.launches)
        tally.scratch_bytes[phase] = logits * beside + saved * (chunks > 1)
    tally.scratch_bytes[INPUT] += 2 * setup.hidden_bytes
    tally.saved_bytes += saved if chunks == 1 else setup.hidden_bytes
    if setup.work.tp > 1:
        size = setup.tokens * FP32_BYTES / chunks
        sums = Exchange("tensor", FORWARD, "all_reduce", size, setup.tensor_group)
        tally.exchanges.append(sums._replace(repeats=LOSS_REDUCTIONS * chunks))
