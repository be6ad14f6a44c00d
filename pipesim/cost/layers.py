"""The operators of a transformer layer, of the embedding, and of the head with its loss."""

from __future__ import annotations

import math
from typing import NamedTuple

from pipesim.cost.attention import add_attention
from pipesim.cost.operators import FORWARD, INPUT, WEIGHT, Exchange, Tally, Tensor
from pipesim.cost.setup import FP32_BYTES, Setup

# Bytes moved per logit, forward and backward. Unfused, Megatron's loss casts to float32 and then
# makes a pass each for the maximum, the shift, the exponential, the sum and the division.
FUSED_LOSS_TRAFFIC = (6, 4)
UNFUSED_LOSS_TRAFFIC = (38, 14)
LOSS_REDUCTIONS = 3  # per token, over the split vocabulary: maximum, target logit and sum
ROUTING_LAUNCHES = 10  # top-k, sorting, counting and the balancing loss


class LayerKind(NamedTuple):
    has_experts: bool
    window: int | None


def tally_layer(setup: Setup, kind: LayerKind) -> Tally:
    tally, model = Tally(setup), setup.model
    tally.norm()
    add_attention(tally, kind.window)
    tally.residual()
    for _ in range(model.norms_per_layer - 1):
        tally.norm()
    if kind.has_experts:
        _add_experts(tally)
    else:
        _add_mlp(tally, model.ffn_hidden)
    tally.residual()
    tally.saved_bytes += setup.framework.extra_saved_bytes * setup.own_tokens * model.hidden
    return tally


def _add_mlp(tally: Tally, whole_width: int, saves_input: bool = True) -> None:
    setup, model = tally.setup, tally.setup.model
    width = math.ceil(whole_width / setup.work.tp)
    parts, bias, redone = [width] * (1 + model.gated_mlp), model.mlp_bias, model.gated_mlp / 2
    tally.linear(model.hidden, parts, "columns", bias=bias, saves_input=saves_input, redone=redone)
    _activate(tally, setup.tokens, width)
    tally.linear(width, [model.hidden], "rows", bias=bias)


def _activate(tally: Tally, tokens: float, width: int) -> None:
    output = tokens * width * tally.setup.value_bytes
    inputs = (1 + tally.setup.model.gated_mlp) * output
    # Unfused, a gate also keeps its activated half.
    gate = output * (tally.setup.model.gated_mlp and not tally.setup.framework.fused_gate)
    tally.elementwise(inputs + output, 2 * inputs + output, saved=inputs + gate)
    tally.need_scratch(INPUT, inputs)


def _add_experts(tally: Tally) -> None:
    """Route, send each token to its experts, run those of the busiest device, and send back."""
    setup, model, work = tally.setup, tally.setup.model, tally.setup.work
    tally.linear(model.hidden, [model.experts], "none", quantised=False)
    scores = setup.own_tokens * model.experts * FP32_BYTES
    for phase in (FORWARD, INPUT):
        routing_s = setup.kernels.stream_s(ROUTING_LAUNCHES * scores, ROUTING_LAUNCHES)
        tally.spend(phase, routing_s, ROUTING_LAUNCHES)
    copies = setup.own_hidden_bytes * model.top_k
    for saved in (scores, copies):  # sorting by expert, and the weighted sum that undoes it
        moved = copies + setup.own_hidden_bytes
        tally.elementwise(moved, moved + copies, saved)
    for phase in (FORWARD, FORWARD, INPUT, INPUT) if work.ep > 1 else ():
        payload = copies * setup.imbalance
        tally.exchanges.append(Exchange("expert", phase, "all_to_all", payload, setup.expert_group))
    _add_routed(tally, setup.tokens * model.top_k * setup.imbalance)
    if model.shared_experts:
        _add_mlp(tally, model.shared_experts * model.expert_ffn_hidden, saves_input=False)
        tally.tensors += [Tensor(model.hidden, partial=True)] * model.shared_expert_gate


def _add_routed(tally: Tally, tokens: float) -> None:
    setup, model, work = tally.setup, tally.setup.model, tally.setup.work
    local, width = model.experts // work.ep, math.ceil(model.expert_ffn_hidden / work.tp)
    inputs = (1 + model.gated_mlp) * width
    flops_before = tally.flops
    operand = 1 if setup.fp8 else setup.value_bytes
    for rows, columns in ((model.hidden, inputs), (width, model.hidden)):
        tally.products(tokens / local, rows, columns, fp8=setup.fp8, count=local)
        tally.saved_bytes += tokens * rows * operand
        tally.kept_bytes += tokens * (rows + columns) * operand
    matrix = Tensor(model.hidden * width, routed=True)
    up = [matrix] + [Tensor(width, routed=True)] * model.mlp_bias
    down = [matrix] + [Tensor(model.hidden, routed=True, partial=True)] * model.mlp_bias
    tally.tensors += (up * (1 + model.gated_mlp) + down) * local
    tally.flops = flops_before + (tally.flops - flops_before) / setup.imbalance
    _activate(tally, tokens, width)
    payload = tokens * model.hidden * setup.value_bytes if setup.sequence_parallel else None
    tally.tensor_traffic("columns", payload or setup.hidden_bytes)
    tally.tensor_traffic("rows", payload or setup.hidden_bytes)


def tally_embedding(setup: Setup) -> Tally:
    """The lookup's gradient is a dense table, cleared and added once per micro-batch."""
    tally, model = Tally(setup), setup.model
    tables = [setup.vocab * model.hidden, model.learned_positions * model.hidden]
    tally.tensors += [Tensor(tables[0])] + [Tensor(tables[1], partial=True)] * bool(tables[1])
    mask = setup.dropout * setup.own_tokens * model.hidden
    tally.elementwise(4 * setup.hidden_bytes, 2 * setup.hidden_bytes, saved=mask)
    tally.tensor_traffic("rows", setup.hidden_bytes)
    if model.embedding_norm:
        tally.norm()
    cleared = sum(tables) * setup.value_bytes
    tally.spend(WEIGHT, setup.kernels.stream_s(cleared + 2 * setup.hidden_bytes))
    tally.accumulate(sum(tables))
    tally.kept_bytes += setup.hidden_bytes
    return tally


def tally_head(setup: Setup) -> Tally:
    """The last of its tensors is the output matrix. It stays in 16 bits under FP8."""
    tally, model = Tally(setup), setup.model
    tally.norm()
    tally.linear(model.hidden, [setup.vocab], "columns", quantised=False)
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
    weight_gradient = model.hidden * setup.vocab * size
    tally.scratch_bytes = [beside_softmax, beside_softmax + 2 * setup.hidden_bytes, weight_gradient]
    return tally
