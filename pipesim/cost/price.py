"""The one way from a job to its price list."""

from __future__ import annotations

from pipesim.cost.direct import price_direct
from pipesim.cost.table import Costs
from pipesim.cost.what_if import price_with_what_ifs
from pipesim.cost.workload import price_workload
from pipesim.spec.document import DirectCosts
from pipesim.spec.job import Job


def price(job: Job) -> Costs:
    return price_with_what_ifs(job, _price_uniform)


def _price_uniform(job: Job) -> Costs:
    if isinstance(job.work, DirectCosts):
        return price_direct(job.work, job.placement)
    return price_workload(job, job.work)
