"""Looks up each task of a graph in a price list."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pipesim.cost.table import Costs, Port
from pipesim.graph.tasks import DIRECTION, HAS_MICROBATCH, NOTHING, Kind, TaskGraph
from pipesim.schedule.actions import Ints

Floats = NDArray[np.float64]
_PORTS: dict[Port, int] = {"node": 0, "network": 1}
_PORT_USERS = (Kind.SEND_ACTIVATION, Kind.SEND_GRADIENT, Kind.REDUCE, Kind.GATHER)


def variants_of(graph: TaskGraph, costs: Costs, tasks: Ints) -> Ints:
    """The variant of the costs for each of these passes or sends."""
    return costs.variants_of(graph.schedule.microbatches)[graph.index[tasks]]


def seconds_table(costs: Costs) -> Floats:
    """By variant, stage and kind of pass or send."""
    return costs.table(
        lambda cost: (
            *map(sum, cost.times),
            cost.send_activation.seconds,
            cost.send_gradient.seconds,
        )
    )


def task_seconds(graph: TaskGraph, costs: Costs) -> Floats:
    """How long each task takes when it has its port to itself."""
    table, seconds = seconds_table(costs), np.zeros(len(graph))
    tasks = np.flatnonzero(HAS_MICROBATCH[graph.kind])
    seconds[tasks] = table[variants_of(graph, costs, tasks), graph.stage[tasks], graph.kind[tasks]]
    seconds -= hidden_seconds(graph, costs)
    others = np.flatnonzero(~HAS_MICROBATCH[graph.kind] & (graph.kind != Kind.WAIT))
    final_backward_s = seconds[graph.final_backwards].tolist()
    seconds[others] = [
        _closing_seconds(costs, kind, stage, index, rank, final_backward_s[stage])
        for kind, stage, index, rank in graph.tasks(others)
    ]
    return seconds


def hidden_seconds(graph: TaskGraph, costs: Costs) -> Floats:
    """The expert traffic of each task that the other pass of its pair hides."""
    hidden = np.zeros(len(graph))
    if len(tasks := np.flatnonzero(graph.paired)):
        at = variants_of(graph, costs, tasks), graph.stage[tasks], DIRECTION[graph.kind[tasks]]
        hidden[tasks] = costs.table(lambda cost: cost.hidden_in_pair_s)[at]
    return hidden


def _closing_seconds(
    costs: Costs, kind: Kind, stage: int, index: int, rank: int, final_backward_s: float
) -> float:
    sync = costs.syncs[stage]
    match kind:
        case Kind.FILL_BUCKET:
            filled = sync.buckets[index - 1].ready_share if index else 0.0
            return (sync.buckets[index].ready_share - filled) * final_backward_s
        case Kind.REDUCE:
            return sync.buckets[index].seconds
        case Kind.GATHER:
            return sync.gather_s - sync.gather_lead_s if index else sync.gather_lead_s
        case Kind.EXCHANGE_TIED:
            return costs.tied_exchange_s
        case _:
            return costs.ranks[rank].update_s


def task_ports(graph: TaskGraph, costs: Costs) -> Ints:
    """A number for the port that each task sends through, or NOTHING."""
    table = np.full((len(costs.stages), len(Kind)), NOTHING)
    for stage, (cost, sync) in enumerate(zip(costs.stages, costs.syncs, strict=True)):
        ports = (cost.send_activation.port, cost.send_gradient.port, sync.port, sync.port)
        for kind, port in zip(_PORT_USERS, ports, strict=True):
            if port:
                table[stage, kind] = len(_PORTS) * graph.schedule.placement[stage] + _PORTS[port]
    return np.asarray(table[graph.stage, graph.kind])
