"""Hands the tasks of a step to the devices of this process.

Every process goes through the same order, and all members of a group meet their collectives at
the same point in it. So a device waits only for tasks that come earlier, and none can deadlock.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pipesim.graph.tasks import Task
from pipesim.runtime.batch import check_batch
from pipesim.runtime.devices import Device
from pipesim.runtime.execution import DeviceReport
from pipesim.runtime.holding import Holding
from pipesim.runtime.lockstep import Lockstep
from pipesim.runtime.plan import Plan, StepRule
from pipesim.runtime.precision import Array
from pipesim.runtime.transport import Transport
from pipesim.runtime.worker import Worker


def execute(
    plan: Plan,
    order: Sequence[Task],
    holdings: Mapping[Device, Holding],
    transport: Transport,
    inputs: Sequence[Array],
    rule: StepRule | None,
    *,
    broadcast_weights: Sequence[str] = (),
    broadcast_result: bool = True,
) -> dict[Device, DeviceReport]:
    check_batch(inputs, plan)
    workers = [Worker(holding, transport, inputs, rule) for holding in holdings.values()]
    on_rank: list[list[Worker]] = [[] for _ in range(plan.grid.pp)]
    for worker in workers:
        on_rank[worker.device.rank].append(worker)
    with Lockstep(transport, holdings) as lockstep:
        for device, holding in holdings.items():
            lockstep.submit(device, holding.copy_from_first_replica(broadcast_weights))
        for task in order:
            for worker in on_rank[task.rank]:
                lockstep.submit(worker.device, worker.run(task))
        for worker in sorted(workers, key=lambda w: w.device.rank != plan.placement[-1]):
            lockstep.submit(worker.device, worker.report_result(broadcast_result))
    return {worker.device: worker.report for worker in workers}
