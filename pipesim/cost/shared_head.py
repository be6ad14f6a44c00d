"""Under `vocab_parallel`, a rank's share of the head runs apart from its stage (arXiv:2411.05288).

One pass takes a micro-batch's softmax with its input gradient, and the weight gradient of the
micro-batch before. So a rank holds the logits of one micro-batch, for the whole step.
"""

from __future__ import annotations

from dataclasses import replace

from pipesim.cost.setup import FP32_BYTES, Setup
from pipesim.cost.table import Bytes, PassTime, Send, SharedHead, StageCost

SOFTMAX_SUMS = 3  # per token: the maximum, the sum of powers and the label's logit


def with_shared_head(setup: Setup, stage: StageCost, head: StageCost) -> StageCost:
    """`head` is the cost of the share as a stage of its own."""
    forward, backward, input_grad, weight_grad = head.times
    slices = setup.work.interleave_num
    # The local softmax is read and written once more, to rescale it by the global sum.
    rescaling = PassTime(
        slices * setup.kernels.stream_s(2 * setup.tokens * setup.vocab * FP32_BYTES)
    )
    times = (
        _added(forward, input_grad),
        _added(forward, backward, rescaling),
        _added(weight_grad, rescaling),
    )
    own_peak = max(scratch.workspace for scratch in head.scratch)
    after_forward, *others = (Bytes(0.0, sum(head.held), s.workspace) for s in stage.scratch)
    after_forward = after_forward._replace(workspace=max(after_forward.workspace, own_peak))

    ranks = setup.network.group(setup.ranks, setup.work.rank_devices)
    output = slices * setup.own_hidden_bytes
    summed = output + slices * SOFTMAX_SUMS * setup.tokens * FP32_BYTES
    broadcast = Send(setup.network.seconds("all_gather", output, ranks), message_bytes=output)
    total = Send(setup.network.seconds("all_reduce", summed, ranks), message_bytes=summed)
    return replace(
        stage,
        scratch=(after_forward, others[0], others[1], others[2]),
        shared_head=SharedHead(times, broadcast, total),
    )


def _added(*times: PassTime) -> PassTime:
    return PassTime(*map(sum, zip(*times, strict=True)))
