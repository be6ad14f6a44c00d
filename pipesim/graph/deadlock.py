"""Explains a schedule that cannot finish: the cycle of ranks that wait on each other."""

from __future__ import annotations

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.graph.tasks import IS_SEND, IS_WORK, Kind, TaskGraph
from pipesim.schedule.actions import cell


class DeadlockError(ScenarioError):
    """No order satisfies every rank. The first line has the fix, and the rest the cycle."""


def deadlock_error(graph: TaskGraph) -> DeadlockError:
    import networkx as nx

    stuck = np.setdiff1d(np.arange(len(graph)), graph.order)
    lanes, first = np.unique(graph.lane[stuck], return_index=True)
    head_of = dict(zip(lanes.tolist(), stuck[first].tolist(), strict=True))
    waits = nx.DiGraph((lane, int(graph.lane[graph.needs[head]])) for lane, head in head_of.items())
    cycle = [lane for lane, _ in nx.find_cycle(waits) if graph.lanes[lane].role == "compute"]
    lines = "".join(f"\n  rank {rank} {_wait(graph, head_of[rank])}" for rank in cycle)
    blocks = graph.schedule.exchanges is not None
    fix = "reorder these actions" + (", or use async transfers" if blocks else "")
    return DeadlockError(
        f"deadlock; {fix}. Each line waits on the next, the last on the first:{lines}"
    )


def _wait(graph: TaskGraph, head: int) -> str:
    stuck, needed = graph.task(head), graph.task(graph.needs[head])
    is_send = IS_SEND[needed.kind]
    if stuck.kind == Kind.WAIT and graph.schedule.exchanges is not None and is_send:
        step, letter = (1, "F") if needed.kind == Kind.SEND_ACTIVATION else (-1, "B")
        receive = cell(
            needed.stage + step, f"RECV_{letter}", needed.index, needed.piece, needed.pieces
        )
        own, other = (needed, receive) if needed.rank == stuck.rank else (receive, needed)
        return f"blocks in {own} until {other} is posted"
    action = graph.task(head + int(IS_WORK[graph.kind[head:]].argmax()))
    if is_send and graph.schedule.exchanges is None:
        needed = graph.task(graph.needs[graph.needs[head]])
    return f"cannot start {action} before {needed}"
