"""A mixture of experts: the router, dispatch, the experts and combine."""

from __future__ import annotations

import math
from dataclasses import replace

from pipesim.cost.operators import FORWARD, INPUT, Exchange, Tally, Tensor
from pipesim.cost.parts.mlp import activate, add_mlp
from pipesim.cost.setup import FP32_BYTES
from pipesim.model.parts import MoeSpec

ROUTING_LAUNCHES = 10  # top-k, sorting, counting and the balancing loss


def add_moe(tally: Tally, part: MoeSpec) -> None:
    """Route, send each token to its experts, run those of the busiest device, and send back."""
    setup, work = tally.setup, tally.setup.work
    tally.linear(part.hidden, [part.experts], "none", quantised=False)
    scores = setup.own_tokens * part.experts * FP32_BYTES
    for phase in (FORWARD, INPUT):
        routing_s = setup.kernels.stream_s(ROUTING_LAUNCHES * scores, ROUTING_LAUNCHES)
        tally.spend(phase, routing_s, ROUTING_LAUNCHES)
    copies = setup.own_hidden_bytes * part.top_k
    for saved in (scores, copies):  # sorting by expert, and the weighted sum that undoes it
        moved = copies + setup.own_hidden_bytes
        tally.elementwise(moved, moved + copies, saved)
    for phase in (FORWARD, FORWARD, INPUT, INPUT) if work.ep > 1 else ():
        payload = copies * setup.imbalance
        tally.exchanges.append(Exchange("expert", phase, "all_to_all", payload, setup.expert_group))
    _add_routed(tally, part, setup.tokens * part.top_k * setup.imbalance)
    if part.shared:
        add_mlp(
            tally, replace(part.expert, width=part.shared * part.expert.width), saves_input=False
        )
        tally.tensors += [Tensor(part.hidden, partial=True)] * part.shared_gate


def _add_routed(tally: Tally, part: MoeSpec, tokens: float) -> None:
    setup, expert, work = tally.setup, part.expert, tally.setup.work
    local, width = part.experts // work.ep, math.ceil(expert.width / work.tp)
    inputs = (1 + expert.gated) * width
    flops_before = tally.flops
    operand = 1 if setup.fp8 else setup.value_bytes
    for rows, columns in ((part.hidden, inputs), (width, part.hidden)):
        tally.products(tokens / local, rows, columns, fp8=setup.fp8, count=local)
        tally.saved_bytes += tokens * rows * operand
        tally.kept_bytes += tokens * (rows + columns) * operand
    matrix = Tensor(part.hidden * width, routed=True)
    up = [matrix] + [Tensor(width, routed=True)] * expert.bias
    down = [matrix] + [Tensor(part.hidden, routed=True, partial=True)] * expert.bias
    tally.tensors += (up * (1 + expert.gated) + down) * local
    tally.flops = flops_before + (tally.flops - flops_before) / setup.imbalance
    activate(tally, tokens, width, expert.gated)
    payload = tokens * part.hidden * setup.value_bytes if setup.sequence_parallel else None
    tally.tensor_traffic("columns", payload or setup.hidden_bytes)
    tally.tensor_traffic("rows", payload or setup.hidden_bytes)
