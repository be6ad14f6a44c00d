"""The one way from a job to its price list."""

from __future__ import annotations

from collections.abc import Sequence

from pipesim.cost.direct import price_direct
from pipesim.cost.table import Costs
from pipesim.cost.what_if import price_with_what_ifs
from pipesim.cost.workload import price_workload
from pipesim.model.layers import LayerSpec
from pipesim.spec.document import DirectCosts
from pipesim.spec.job import Job


def price(job: Job, layers: Sequence[LayerSpec] | None = None) -> Costs:
    """`layers` fill the stages in place of the model's own."""

    def uniform(job: Job) -> Costs:
        if isinstance(job.work, DirectCosts):
            return price_direct(job.work, job.placement)
        return price_workload(job, job.work, layers)

    return price_with_what_ifs(job, uniform)
