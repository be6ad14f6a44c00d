"""Looks up each task of a graph in a price list."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pipesim.cost.table import Costs, Port
from pipesim.graph.tasks import (
    DIRECTION,
    HAS_MICROBATCH,
    IS_DATA_TRAFFIC,
    IS_PASS,
    IS_SEND,
    NOTHING,
    Kind,
    TaskGraph,
)
from pipesim.schedule.actions import Ints

Floats = NDArray[np.float64]
_PORTS: dict[Port | None, int] = {None: NOTHING, "node": 0, "network": 1}


def variants_of(graph: TaskGraph, costs: Costs, tasks: Ints) -> Ints:
    """The variant of the costs for each of these passes or sends."""
    firsts = costs.variants_of(graph.schedule.microbatches)
    return firsts.take(graph.index[tasks], mode="clip") + graph.piece[tasks]  # VOCAB has one more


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
    tasks = np.flatnonzero((IS_PASS | IS_SEND)[graph.kind])
    seconds[tasks] = table[variants_of(graph, costs, tasks), graph.stage[tasks], graph.kind[tasks]]
    seconds -= hidden_seconds(graph, costs)
    if graph.schedule.vocab_slots is not None:
        _time_vocabulary(graph, costs, seconds)
    others = np.flatnonzero(~HAS_MICROBATCH[graph.kind] & (graph.kind != Kind.WAIT))
    final_backward_s = seconds[graph.final_backwards].tolist()
    seconds[others] = [
        _closing_seconds(costs, kind, stage, index, rank, final_backward_s[stage])
        for kind, stage, index, rank, _, _ in graph.tasks(others)
    ]
    return seconds


def hidden_seconds(graph: TaskGraph, costs: Costs) -> Floats:
    """The expert traffic of each task that the other pass of its pair hides."""
    hidden = np.zeros(len(graph))
    if len(tasks := np.flatnonzero(graph.paired)):
        at, kind = (variants_of(graph, costs, tasks), graph.stage[tasks]), graph.kind[tasks]
        most_s = costs.table(lambda cost: cost.hidden_in_pair_s)[*at, DIRECTION[kind]]
        hidden[tasks] = np.minimum(most_s, seconds_table(costs)[*at, kind])
    return hidden


def vocab_times(graph: TaskGraph, costs: Costs) -> Floats:
    """For each VOCAB task, the fields of its `PassTime`."""
    tasks = np.flatnonzero(graph.kind == Kind.VOCAB)
    turn = np.sign(graph.index[tasks]) + (graph.index[tasks] == graph.schedule.microbatches)
    table = costs.table(lambda cost: cost.shared_head.times)
    return np.asarray(table[variants_of(graph, costs, tasks), graph.stage[tasks], turn])


def _time_vocabulary(graph: TaskGraph, costs: Costs, seconds: Floats) -> None:
    seconds[graph.kind == Kind.VOCAB] = vocab_times(graph, costs).sum(axis=1)
    table = costs.table(lambda c: (c.shared_head.broadcast.seconds, c.shared_head.total.seconds))
    for column, kind in enumerate((Kind.BROADCAST_OUTPUT, Kind.SUM_VOCAB)):
        tasks = np.flatnonzero(graph.kind == kind)
        seconds[tasks] = table[variants_of(graph, costs, tasks), -1, column]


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
        case Kind.SUM_COPIES:
            return sync.copies.seconds
        case _:
            return costs.ranks[rank].update_s


def task_ports(graph: TaskGraph, costs: Costs) -> Ints:
    """A number for the port that each task sends through, or NOTHING."""
    table = np.full((len(costs.variants), len(costs.stages), len(Kind)), NOTHING)
    sends = costs.table(lambda c: (_PORTS[c.send_activation.port], _PORTS[c.send_gradient.port]))
    table[..., IS_SEND] = sends
    table[..., IS_DATA_TRAFFIC] = [[_PORTS[sync.port]] for sync in costs.syncs]
    if (table == NOTHING).all():
        return np.full(len(graph), NOTHING)
    port = table[variants_of(graph, costs, np.arange(len(graph))), graph.stage, graph.kind]
    return np.where(port == NOTHING, NOTHING, len(_PORTS) * graph.rank + port)
