"""The embedding, and the head with its loss."""

from __future__ import annotations

from pipesim.cost.operators import FORWARD, INPUT, WEIGHT, Exchange, Tally, Tensor
from pipesim.cost.parts.mlp import add_projections
from pipesim.cost.setup import FP32_BYTES, Setup
from pipesim.model.parts import EmbeddingSpec, HeadSpec

# Bytes moved per logit, forward and backward. Unfused, Megatron's loss casts to float32 and then
# makes a pass each for the maximum, the shift, the exponential, the sum and the division.
FUSED_LOSS_TRAFFIC = (6, 4)
UNFUSED_LOSS_TRAFFIC = (38, 14)
LOSS_REDUCTIONS = 3  # per token, over the split vocabulary: maximum, target logit and sum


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
    tally.linear(part.hidden, [setup.vocab], "columns", quantised=False)
    logits, size = setup.tokens * setup.vocab, setup.value_bytes
    traffic = FUSED_LOSS_TRAFFIC if setup.fused_loss else UNFUSED_LOSS_TRAFFIC
    for phase, moved in zip((FORWARD, INPUT), traffic, strict=True):
        launches = 2 if setup.fused_loss else 8
        tally.spend(phase, setup.kernels.stream_s(logits * moved, launches), launches)
    if setup.work.tp > 1:
        sums = Exchange(
            "tensor", FORWARD, "all_reduce", setup.tokens * FP32_BYTES, setup.tensor_group
        )
        tally.exchanges.append(sums._replace(repeats=LOSS_REDUCTIONS))
    # A fused loss overwrites the logits with their gradient; an unfused one keeps an fp32 softmax.
    saved = logits * (size if setup.fused_loss else FP32_BYTES)
    beside_softmax = 0 if setup.fused_loss else logits * size
    tally.saved_bytes += saved
    # Whether or not the product accumulates in place, autograd is handed a whole weight gradient.
    weight_gradient = part.hidden * setup.vocab * size * tally.trains
    tally.scratch_bytes = [beside_softmax, beside_softmax + 2 * setup.hidden_bytes, weight_gradient]
    return tally
