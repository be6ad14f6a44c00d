"""The price list for costs that the scenario gives directly."""

from __future__ import annotations

from collections import Counter

import numpy as np
from numpy.typing import NDArray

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
from pipesim.schedule.shape import Shape
from pipesim.spec.document import DirectCosts


def price_direct(given: DirectCosts, placement: Route, shape: Shape | None = None) -> Costs:
    """For one piece of a sequence, on one route."""
    chunks_of, stages = Counter(placement), len(placement)
    shape = shape or Shape(len(chunks_of), 1, 1)
    chunks = np.array([chunks_of[rank] for rank in placement])

    def by_stage(times: float | tuple[float, ...]) -> NDArray[np.float64]:
        return np.divide(times, 1 if isinstance(times, tuple) else chunks) / shape.splits

    forward_s, input_s, weight_s = map(
        by_stage, (given.forward, given.backward_input, given.backward_weight)
    )
    passes_s = np.stack([forward_s, input_s + weight_s, input_s, weight_s], axis=1)
    hidden_s = np.zeros((stages, 2))
    if given.paired is not None:  # a pass takes a fixed share of it, whichever its partner is
        shares = passes_s[:, :2].sum(axis=0) / passes_s[:, :2].sum()
        hidden_s = passes_s[:, :2] - np.outer(by_stage(given.paired), shares)
    transfers_s = np.multiply(given.transfer, np.diff(placement) != 0)
    links = [Send(), *map(Send, transfers_s.tolist()), Send()]
    head = SharedHead()
    if shape.vocab_parallel:
        head_s = float(forward_s.mean()) if given.vocabulary is None else given.vocabulary
        head = SharedHead((PassTime(head_s),) * 3, max(links), max(links))

    def stage_cost(stage: int) -> StageCost:
        forward, backward, input_grad, weight_grad = map(PassTime, passes_s[stage].tolist())
        return StageCost(
            times=(forward, backward, input_grad, weight_grad),
            held=Bytes(1.0),
            kept_for_weight=Bytes(given.kept_for_weight),
            hidden_in_pair_s=(hidden_s.item(stage, 0), hidden_s.item(stage, 1)),
            send_activation=links[stage + 1],
            send_gradient=links[stage],
            shared_head=head,
        )

    return Costs(
        variants=(tuple(map(stage_cost, range(stages))),),
        syncs=(StageSync(),) * stages,
        ranks=(RankCost(),) * shape.ranks,
    )
