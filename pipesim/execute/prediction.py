"""Turns the task times of one measured step into a price list, and simulates another schedule."""

from __future__ import annotations

from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from pipesim.cost.direct import price_direct
from pipesim.cost.table import RankCost
from pipesim.execute.clock import TimedStep, TimedTask
from pipesim.graph.lower import lower
from pipesim.graph.tasks import FEEDS_NEIGHBOUR, IS_PASS, IS_WORK, Kind
from pipesim.schedule.actions import PAIRED, Schedule
from pipesim.sim.durations import Floats
from pipesim.sim.timeline import time_graph
from pipesim.spec.document import DirectCosts
from pipesim.verification.twin import Twin


@dataclass(frozen=True)
class LayerTimes:
    """Per layer, so that they suit any split. The small embedding and head count as their stage."""

    passes_s: Floats  # rows: forward, input gradient, weight gradient
    update_s: Floats
    transfer_s: float


def layer_times(twin: Twin, step: TimedStep) -> LayerTimes:
    """A whole backward counts as an input gradient, so only a split one predicts split ones."""
    schedule, layers = twin.schedule, np.array(twin.work.layers_per_stage)
    by_kind, rest_of_rank = np.zeros((4, schedule.stages)), np.zeros(schedule.ranks)
    for task, start_s, end_s, _ in step.tasks:
        if IS_PASS[task.kind]:
            by_kind[task.kind, task.stage] += end_s - start_s
        else:
            rest_of_rank[task.rank] += end_s - start_s
    forward, whole, input_grad, weight_grad = by_kind / schedule.microbatches
    backward = whole + input_grad + weight_grad
    weight_share = weight_grad.sum() / (input_grad.sum() + weight_grad.sum() or 1)
    weight = weight_grad + weight_share * whole
    per_stage = np.stack([forward, backward - weight, weight])
    rank_of_layer = np.repeat(schedule.placement, layers)
    return LayerTimes(
        passes_s=np.repeat(per_stage / layers, layers, axis=1),
        update_s=(rest_of_rank / np.bincount(rank_of_layer))[rank_of_layer],
        transfer_s=_transfer_s(step),
    )


def _transfer_s(step: TimedStep) -> float:
    """From the end of a pass to the start of one that was waiting for it on another rank."""
    made_s = {
        (task.kind == Kind.FORWARD, task.stage, task.index): end_s
        for task, _, end_s, _ in step.tasks
        if FEEDS_NEIGHBOUR[task.kind]
    }
    delays = []
    for task, start_s, _, waited_s in step.tasks:
        is_forward = task.kind == Kind.FORWARD
        sender = (is_forward, task.stage + (-1 if is_forward else 1), task.index)
        if FEEDS_NEIGHBOUR[task.kind] and made_s.get(sender, 0) > start_s - waited_s:
            delays.append(start_s - made_s[sender])
    return max(0.0, median(delays or [0.0]))


def predict(twin: Twin, times: LayerTimes) -> TimedStep:
    """As the processes run it: sends do not block, pairs come apart, and each updates alone."""
    rows = [row.copy() for row in twin.schedule.rows]
    for row in rows:
        row[:, PAIRED] = False
    schedule, layers = Schedule.of(rows), twin.work.layers_per_stage
    firsts = np.cumsum([0, *layers[:-1]])
    forward, input_grad, weight_grad = np.add.reduceat(times.passes_s, firsts, axis=1).tolist()
    given = {"forward": forward, "backward_input": input_grad, "backward_weight": weight_grad}
    direct = DirectCosts.parse(given | {"transfer": times.transfer_s})
    updates_s = np.bincount(np.repeat(schedule.placement, layers), times.update_s).tolist()
    ranks = tuple(RankCost(update_s=update_s) for update_s in updates_s)
    costs = replace(price_direct(direct, schedule.placement), ranks=ranks)
    graph = lower(schedule, costs.step_options(sync_optimizer=False))
    timeline = time_graph(graph, costs)
    work = np.flatnonzero(IS_WORK[graph.kind])
    tasks = map(TimedTask, graph.tasks(work), timeline.start[work], timeline.end[work])
    return TimedStep(float(timeline.end.max()), tuple(tasks))
