"""The one way from a job to its price list."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pipesim.cost.direct import price_direct
from pipesim.cost.pieces import piece_of
from pipesim.cost.table import Costs
from pipesim.cost.what_if import price_with_what_ifs
from pipesim.cost.workload import price_workload
from pipesim.model.layers import LayerSpec
from pipesim.spec.document import DirectCosts
from pipesim.spec.job import Job


def price(job: Job, layers: Sequence[LayerSpec] | None = None) -> Costs:
    """`layers` fill the stages in place of the model's own."""

    def uniform(piece: int, job: Job) -> Costs:
        if isinstance(job.work, DirectCosts):
            return price_direct(job.work, job.placement, job.shape)
        return price_workload(job, piece_of(job, job.work, piece), layers)

    routed = [replace(job, placement=r) for r in job.routes] if len(job.routes) > 1 else [job]
    pieces = [partial(uniform, piece) for piece in range(job.shape.splits)]
    priced = [[price_with_what_ifs(one, piece) for piece in pieces] for one in routed]
    return priced[0][0] if len(routed) * len(pieces) == 1 else _joined(job, priced)


def _joined(job: Job, priced: list[list[Costs]]) -> Costs:
    """`priced` is by route and piece. They differ only in what a micro-batch's passes cost."""
    first, pieces = priced[0][0], priced[0]
    of_route = np.array(job.route_of_microbatch) * len(first.variants)
    numbers = (of_route + first.variants_of(job.shape.microbatches)) * len(pieces)
    return replace(
        first,
        variants=tuple(
            stages
            for route in priced
            for variant in zip(*(piece.variants for piece in route), strict=True)
            for stages in variant
        ),
        variant_of_microbatch=tuple(numbers.tolist()),
        tokens=first.tokens and sum(piece.tokens or 0 for piece in pieces),
        ideal_s=first.ideal_s and sum(piece.ideal_s or 0 for piece in pieces),
    )
