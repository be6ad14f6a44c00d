"""The price list for costs that the scenario gives directly."""

from __future__ import annotations

from collections import Counter

from pipesim.cost.table import Bytes, Costs, PassTime, RankCost, Send, StageCost, StageSync
from pipesim.spec.document import DirectCosts


def price_direct(given: DirectCosts, placement: tuple[int, ...]) -> Costs:
    chunks_of = Counter(placement)

    def seconds(times: float | tuple[float, ...], stage: int) -> float:
        return times[stage] if isinstance(times, tuple) else times / chunks_of[placement[stage]]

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
        return StageCost(
            times=(forward, PassTime(input_s + weight_s), PassTime(input_s), PassTime(weight_s)),
            held=Bytes(1.0),
            kept_for_weight=Bytes(given.kept_for_weight),
            send_activation=send(stage),
            send_gradient=send(stage - 1),
        )

    return Costs(
        variants=(tuple(map(stage_cost, range(len(placement)))),),
        syncs=(StageSync(),) * len(placement),
        ranks=(RankCost(),) * len(chunks_of),
    )
