"""A mixture of experts: the router, and the experts of the busiest device."""

from __future__ import annotations

import math
from dataclasses import replace

from pipesim.cost.kernels import rounded_up
from pipesim.cost.operators import FORWARD, INPUT, Tally, Tensor
from pipesim.cost.parts.adapters import add_adapter
from pipesim.cost.parts.dispatch import Load, add_dispatch
from pipesim.cost.parts.mlp import activate, add_mlp
from pipesim.cost.setup import FP32_BYTES, Setup
from pipesim.model.parts import MlpSpec, MoeSpec

SCORE_PASSES = 10  # over the router's scores: top-k, sorting, counting and the balancing loss
COUNTING_SHARE = 0.3  # of the routing's launches, those of the dispatcher's counting
FUSED_ROW_MULTIPLE = 256
# Bytes moved per output value, forward and backward. Megatron scales each expert's bias by the
# float32 routing weights, adds it, joins the experts and casts back, in an operator each.
EXPERT_BIAS_TRAFFIC = (28, 40)


def add_moe(tally: Tally, part: MoeSpec) -> None:
    setup, width = tally.setup, part.expert.hidden
    with tally.module("moe", keeps=setup.own_hidden_bytes):
        with tally.module("moe_router"):
            _add_router(tally, part)
            _add_shared(tally, part)
        with tally.module("moe_preprocess"):
            tally.elementwise(0, 0, launches=COUNTING_SHARE * setup.framework.routing_launches)
        if not setup.work.expert_padding:  # the host reads the token counts, and loses its lead
            tally.awaited_launches += setup.framework.sync_launches
        if width != part.hidden:
            tally.linear(part.hidden, [width], "none", saves_input=False)
            tally.linear(width, [part.hidden], "none")
        load = _load(setup, part)
        add_dispatch(tally, part, load)
        _add_routed(tally, part, load)


def _add_router(tally: Tally, part: MoeSpec) -> None:
    setup = tally.setup
    tally.linear(part.hidden, [part.outputs], "none", bias=part.router_bias, quantised=False)
    scores = setup.own_tokens * part.outputs * FP32_BYTES
    launches = (1 - COUNTING_SHARE) * setup.framework.routing_launches
    for phase in (FORWARD, INPUT):
        tally.spend(phase, setup.kernels.stream_s(SCORE_PASSES * scores, launches), launches)
    tally.saved_bytes += scores


def _add_shared(tally: Tally, part: MoeSpec) -> None:
    if shared := part.shared_mlp:
        with tally.module("shared_experts"):
            add_mlp(tally, shared, saves_input=False)
        tally.tensors += [Tensor(part.hidden, partial=True)] * part.shared_gate


def _load(setup: Setup, part: MoeSpec) -> Load:
    work, capacity = setup.work, setup.work.expert_capacity or math.inf
    if work.expert_padding:
        even_rows = setup.own_tokens * part.copies / part.experts
        share = math.ceil(even_rows * capacity) / even_rows
    else:
        imbalance = work.expert_imbalance or 1 + setup.framework.routing_excess
        share = min(imbalance, work.ep, capacity)
    alike = 1 if setup.sequence_parallel else work.tp  # neighbours that hold the same tokens
    senders = work.expert_tp // math.gcd(work.expert_tp, alike)
    own = setup.own_tokens * part.expert.hidden * setup.value_bytes
    return Load(own, share, senders, own * part.copies * share * senders)


def _add_routed(tally: Tally, part: MoeSpec, load: Load) -> None:
    setup, work = tally.setup, tally.setup.work
    expert = replace(part.expert, width=math.ceil(part.expert.width / work.expert_tp))
    local = part.experts // work.ep
    rows = load.routed / (expert.hidden * setup.value_bytes * local)
    multiple = FUSED_ROW_MULTIPLE if setup.fuses_experts else setup.recipe.row_multiple * setup.fp8
    if multiple:  # counts that vary are padded by half the multiple on average
        rows = rounded_up(rows, multiple) if work.expert_padding else rows + multiple / 2
    before_s, flops = tally.seconds[:], tally.flops
    for count in [local] if work.grouped_gemm else [1] * local:
        _add_experts(tally, expert, rows, count)
    tally.routed_s = [now - before for now, before in zip(tally.seconds, before_s, strict=True)]
    matrices = (2 + expert.gated) * expert.hidden * part.expert.width
    tally.flops = flops + 2 * setup.tokens * part.copies * matrices / work.tp
    tally.saved_bytes += load.routed / load.senders * setup.framework.keeps_expert_outputs
    tally.tail_s = 0.0
    matrix = Tensor(expert.hidden * expert.width, True, whole=(expert.hidden, part.expert.width))
    fused = matrix._replace(whole=(expert.hidden, (1 + expert.gated) * part.expert.width))
    up = [fused] + [Tensor(expert.width, routed=True)] * expert.bias
    down = [matrix] + [Tensor(expert.hidden, routed=True, partial=True)] * expert.bias
    tally.tensors += (up * (1 + expert.gated) + down) * local


def _add_experts(tally: Tally, expert: MlpSpec, rows: float, count: int) -> None:
    """`count` experts in one call, with `rows` tokens each."""
    setup, tokens, widened = tally.setup, count * rows, (1 + expert.gated) * expert.width
    operand = tally.trains * (1 if setup.fp8 else setup.value_bytes)  # kept for a weight gradient
    for inputs, outputs in ((expert.hidden, widened), (expert.width, expert.hidden)):
        tally.products(rows, inputs, outputs, fp8=setup.fp8, experts=count)
        tally.saved_bytes += tokens * inputs * operand
        tally.kept_bytes += tokens * (inputs + outputs) * operand
    if expert.bias and setup.framework.family == "megatron" and not setup.fuses_experts:
        launches = 2 * count + 2
        for phase, moved in zip((FORWARD, INPUT), EXPERT_BIAS_TRAFFIC, strict=True):
            seconds = setup.kernels.stream_s(tokens * expert.hidden * moved, launches)
            tally.spend(phase, seconds, launches)
    add_adapter(tally, "fc1", (tokens, expert.hidden, [widened]), "columns", routed=True)
    add_adapter(tally, "fc2", (tokens, expert.width, [expert.hidden]), "rows", routed=True)
    tally.offloadable("expert_fc1", tokens * expert.hidden * operand)
    tally.offloadable("moe_act", tokens * widened * setup.value_bytes)
    with tally.module("moe_act", frees=tokens * expert.width * operand):
        if setup.fuses_experts:  # the products apply it as they write
            tally.saved_bytes += tokens * widened * setup.value_bytes
        else:
            activate(tally, tokens, expert.width, expert.gated)
