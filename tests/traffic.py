"""The bytes that a job's collectives and transfers move, as the cost model charges them."""

from __future__ import annotations

from collections import Counter
from typing import Literal, NamedTuple

from pipesim.cost.buckets import shares
from pipesim.cost.network import Collective
from pipesim.cost.operators import Cause
from pipesim.cost.workload import layout_prices
from pipesim.schedule.actions import Pass
from pipesim.spec.job import Job, Workload


class Flow(NamedTuple):
    rank: int
    purpose: Cause | Literal["pipeline", "tied"]
    collective: Collective


def step_traffic(job: Job, work: Workload) -> dict[Flow, float]:
    """Payload bytes per step of one device of each rank.

    A payload is the whole tensor: the message of a send, the result of a gather, the input of a
    reduction or an all-to-all. What crosses the wires is a multiple that the algorithm sets.
    """
    prices, microbatches = layout_prices(job, work), job.shape.microbatches
    moved: dict[Flow, float] = Counter()  # type: ignore[assignment]
    stages = zip(prices.contents(work, job.placement), prices.sends(job.placement), strict=True)
    for rank, (contents, sends) in zip(job.placement, stages, strict=True):
        runs = prices.runs(contents)
        for block, count in runs:
            for exchange in block.exchanges[Pass.FORWARD] + block.exchanges[Pass.BACKWARD]:
                size = microbatches * count * exchange.repeats * exchange.payload_bytes
                moved[Flow(rank, exchange.cause, exchange.collective)] += size
            moved[Flow(rank, "tensor", "all_reduce")] += count * block.partial_bytes
        share, frozen = shares(runs)
        once = prices.replicas.step_reductions(share) + prices.replicas.step_gathers(share, frozen)
        for collective, size, _ in once:
            moved[Flow(rank, "data", collective)] += size
        moved[Flow(rank, "pipeline", "send")] += microbatches * sum(s.message_bytes for s in sends)
    ends = job.placement[0], job.placement[-1]
    for rank in ends:
        moved[Flow(rank, "tied", "all_reduce")] += prices.tied_exchange(*ends)[1]
    return {flow: size for flow, size in moved.items() if size}
