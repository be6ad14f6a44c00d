"""The price list for costs that the scenario gives directly."""

from __future__ import annotations

from collections import Counter

from pipesim.cost.table import (
    Bytes,
    Costs,
    PassTime,
    RankCost,
    Send,
    SharedHead,
    StageCost,
    StageSync,
)
from pipesim.schedule.actions import Route
from pipesim.spec.document import DirectCosts


def price_direct(given: DirectCosts, placement: Route, splits: int = 1, ranks: int = 0) -> Costs:
    """For one piece of a sequence, on one route."""
    chunks_of, stages = Counter(placement), range(len(placement))

    def seconds(times: float | tuple[float, ...], stage: int) -> float:
        whole_s = times[stage] if isinstance(times, tuple) else times / chunks_of[placement[stage]]
        return whole_s / splits

    def hidden_in_pair_s(stage: int, forward_s: float, backward_s: float) -> tuple[float, float]:
        """Each pass keeps a fixed share of the pair's time, whichever stage its partner is of."""
        if given.paired is None:
            return 0.0, 0.0
        pair_s = seconds(given.paired, stage)
        return forward_s - pair_s * forward_share, backward_s - pair_s * (1 - forward_share)

    def send(boundary: int) -> Send:
        if not 0 <= boundary < len(placement) - 1 or placement[boundary] == placement[boundary + 1]:
            return Send()
        return Send(
            given.transfer[boundary] if isinstance(given.transfer, tuple) else given.transfer
        )

    def stage_cost(stage: int) -> StageCost:
        input_s, weight_s = (
            seconds(given.backward_input, stage),
            seconds(given.backward_weight, stage),
        )
        forward = PassTime(seconds(given.forward, stage))
        vocabulary_s = (
            forward_total_s / len(stages) if given.vocabulary is None else given.vocabulary
        )
        return StageCost(
            times=(forward, PassTime(input_s + weight_s), PassTime(input_s), PassTime(weight_s)),
            held=Bytes(1.0),
            kept_for_weight=Bytes(given.kept_for_weight),
            hidden_in_pair_s=hidden_in_pair_s(stage, forward.compute_s, input_s + weight_s),
            shared_head=SharedHead((PassTime(vocabulary_s),) * 3, collective, collective),
            send_activation=send(stage),
            send_gradient=send(stage - 1),
        )

    forward_total_s, *backward_totals_s = (
        sum(seconds(times, stage) for stage in stages)
        for times in (given.forward, given.backward_input, given.backward_weight)
    )
    forward_share = forward_total_s / (forward_total_s + sum(backward_totals_s) or 1)
    collective = Send(max(send(stage).seconds for stage in stages))
    return Costs(
        variants=(tuple(map(stage_cost, stages)),),
        syncs=(StageSync(),) * len(placement),
        ranks=(RankCost(),) * (ranks or len(chunks_of)),
    )
