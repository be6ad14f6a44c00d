"""Looks up each task of a graph in a price list."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pipesim.cost.table import Costs, Port
from pipesim.graph.tasks import NOTHING, Kind, TaskGraph
from pipesim.schedule.actions import Ints

Floats = NDArray[np.float64]
_PORTS: tuple[Port, ...] = ("node", "network")


def variants_of(graph: TaskGraph, costs: Costs, tasks: Ints) -> Ints | int:
    """The variant of the costs for each of these passes or sends."""
    if costs.variant_of_microbatch is None:
        return 0
    variants: Ints = np.array(costs.variant_of_microbatch)[graph.index[tasks]]
    return variants


def task_seconds(graph: TaskGraph, costs: Costs) -> Floats:
    """How long each task takes when it has its port to itself."""
    table = np.array(
        [
            [
                [
                    *(time.total_s for time in c.times),
                    c.send_activation.seconds,
                    c.send_gradient.seconds,
                ]
                for c in stages
            ]
            for stages in costs.variants
        ]
    )
    seconds = np.zeros(len(graph))
    tasks = np.flatnonzero(graph.kind <= Kind.SEND_GRADIENT)
    seconds[tasks] = table[variants_of(graph, costs, tasks), graph.stage[tasks], graph.kind[tasks]]
    seconds -= hidden_seconds(graph, costs)
    others = np.flatnonzero((graph.kind > Kind.SEND_GRADIENT) & (graph.kind != Kind.WAIT))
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
        table = np.array([[cost.hidden_in_pair_s for cost in stages] for stages in costs.variants])
        is_backward = np.sign(graph.kind[tasks])
        hidden[tasks] = table[variants_of(graph, costs, tasks), graph.stage[tasks], is_backward]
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
        for kind, port in (
            (Kind.SEND_ACTIVATION, cost.send_activation.port),
            (Kind.SEND_GRADIENT, cost.send_gradient.port),
            (Kind.REDUCE, sync.port),
            (Kind.GATHER, sync.port),
        ):
            if port:
                table[stage, kind] = graph.schedule.placement[stage] * len(_PORTS) + _PORTS.index(
                    port
                )
    ports: Ints = table[graph.stage, graph.kind]
    return ports
