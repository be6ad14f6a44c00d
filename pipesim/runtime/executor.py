"""Hands the tasks of a step to the devices of this process.

Every process goes through the same order, and all members of a group meet their collectives at
the same point in it. So a device waits only for tasks that come earlier, and none can deadlock.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product

from pipesim.graph.tasks import Kind, Task
from pipesim.runtime.devices import Device
from pipesim.runtime.execution import DeviceReport
from pipesim.runtime.holding import Holding
from pipesim.runtime.messages.lockstep import Lockstep
from pipesim.runtime.messages.transport import Transport
from pipesim.runtime.plan import Plan, StepRule
from pipesim.runtime.precision import Array
from pipesim.runtime.vocabulary import VocabularyWorker
from pipesim.runtime.worker import Worker


def inference_order(plan: Plan) -> tuple[Task, ...]:
    order, pieces = [], plan.schedule.splits
    for microbatch, piece in product(range(plan.microbatches), range(pieces)):
        for stage, ranks in enumerate(plan.ranks_of):
            order.append(Task(Kind.FORWARD, stage, microbatch, ranks[microbatch], piece, pieces))
        for rank in range(plan.grid.pp) if plan.mesh.vocabulary else ():
            order.append(Task(Kind.VOCAB, rank, microbatch, rank))
    return tuple(order)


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
    plan.batching.check(inputs)
    kind = VocabularyWorker if plan.mesh.vocabulary else Worker
    workers = [kind(holding, transport, inputs, rule) for holding in holdings.values()]
    on_rank: list[list[Worker]] = [[] for _ in range(plan.grid.pp)]
    for worker in workers:
        on_rank[worker.device.rank].append(worker)
    with Lockstep(transport, holdings) as lockstep:
        for worker in workers:
            lockstep.submit(worker.device, worker.start(broadcast_weights))
        for task in order:
            for worker in on_rank[task.rank]:
                lockstep.submit(worker.device, worker.run(task))
        last_ranks = set(plan.ranks_of[-1])
        for worker in sorted(workers, key=lambda worker: worker.device.rank not in last_ranks):
            lockstep.submit(worker.device, worker.finish(broadcast_result))
    return {worker.device: worker.report for worker in workers}
