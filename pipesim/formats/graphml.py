"""A result's task graph with its times, as GraphML for networkx, Gephi or yEd."""

from __future__ import annotations

import io

from pipesim.errors import InputError
from pipesim.graph.tasks import NOTHING
from pipesim.sim.breakdown import critical_path
from pipesim.sim.result import Result

GRAPH_VERSION = 1
MAX_GRAPH_TASKS = 100_000  # networkx needs about 10 kB a task to write it


def export_graphml(result: Result) -> str:
    """An edge leads to a task from the one before it on its lane, and from the one it needs."""
    import networkx as nx

    timeline, graph = result.timeline, result.timeline.graph
    if len(graph) > MAX_GRAPH_TASKS:
        raise InputError(
            f"{result.label} has {len(graph):,} tasks, and GraphML is written for at most "
            f"{MAX_GRAPH_TASKS:,}; export it with fewer micro-batches"
        )
    tasks: nx.DiGraph[int] = nx.DiGraph()
    tasks.graph.update(version=GRAPH_VERSION, label=result.label, step_time_s=result.step_time_s)
    critical = set(critical_path(timeline))
    for number, task in enumerate(graph.tasks(list(range(len(graph))))):
        tasks.add_node(
            number,
            label=str(task),
            kind=task.kind.name.lower(),
            rank=task.rank,
            lane=graph.lanes[graph.lane[number]].role,
            stage=task.stage,
            index=task.index,
            start_s=float(timeline.start[number]),
            end_s=float(timeline.end[number]),
            critical=number in critical,
        )
    for reason, sources in (("lane", graph.previous), ("needs", graph.needs)):
        edges = (
            (source, task) for task, source in enumerate(sources.tolist()) if source != NOTHING
        )
        tasks.add_edges_from(edges, reason=reason)
    file = io.BytesIO()
    nx.write_graphml(tasks, file, named_key_ids=True)
    return file.getvalue().decode()
