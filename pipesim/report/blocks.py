"""The tasks of a timeline as blocks on tracks, for its picture and for the page alike."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipesim.graph.tasks import IS_PASS, Kind, TaskGraph
from pipesim.report import palette
from pipesim.schedule.actions import Ints
from pipesim.sim.breakdown import critical_path
from pipesim.sim.durations import Floats
from pipesim.sim.timeline import Timeline

# The top and height of a rank's tracks, as shares of its row: compute, sends and collectives.
TRACKS = ((0.04, 0.68), (0.75, 0.07), (0.84, 0.08))
LIGHTEST_CHUNK = 0.55


class Look(NamedTuple):
    title: str
    colour: str
    track: int


LOOKS = {
    Kind.FORWARD: Look("forward", palette.BLUE, 0),
    Kind.BACKWARD: Look("backward", palette.ORANGE, 0),
    Kind.INPUT_GRAD: Look("input gradient", palette.RED, 0),
    Kind.WEIGHT_GRAD: Look("weight gradient", palette.GREEN, 0),
    Kind.VOCAB: Look("share of the head", palette.SKY, 0),
    Kind.UPDATE: Look("optimizer", palette.INDIGO, 0),
    Kind.EXCHANGE_TIED: Look("tied embedding", palette.WINE, 0),
    Kind.SUM_COPIES: Look("sum of the two copies", palette.SAND, 0),
    Kind.SEND_ACTIVATION: Look("send", palette.GREY, 1),
    Kind.SEND_GRADIENT: Look("send", palette.GREY, 1),
    Kind.REDUCE: Look("data-parallel traffic", palette.PINK, 2),
    Kind.GATHER: Look("data-parallel traffic", palette.PINK, 2),
    Kind.BROADCAST_OUTPUT: Look("traffic of the head", palette.MUTED, 1),
    Kind.SUM_VOCAB: Look("traffic of the head", palette.MUTED, 1),
}


class Blocks(NamedTuple):
    """Parallel arrays, in order of rank, track and start. Passes stay even if they take no time."""

    rank: Ints
    track: Ints
    kind: Ints
    stage: Ints
    microbatch: Ints
    piece: Ints
    shade: Ints  # of a pass: its route and, within that, its chunk; 0 for other tasks
    start_s: Floats
    end_s: Floats
    critical: NDArray[np.bool_]

    def where(self, mask: NDArray[np.bool_]) -> Blocks:
        return Blocks._make(column[mask] for column in self)


def blocks_of(timeline: Timeline) -> Blocks:
    graph = timeline.graph
    track = np.array([LOOKS[kind].track if kind in LOOKS else -1 for kind in Kind])[graph.kind]
    takes_time = timeline.end > timeline.start
    tasks = np.flatnonzero((track >= 0) & (takes_time | IS_PASS[graph.kind]))
    tasks = tasks[np.lexsort((timeline.start[tasks], track[tasks], graph.rank[tasks]))]
    critical = np.zeros(len(graph), dtype=np.bool_)
    critical[critical_path(timeline)] = True
    columns = (graph.rank, track, graph.kind, graph.stage, graph.index, graph.piece, _shades(graph))
    return Blocks._make(c[tasks] for c in (*columns, timeline.start, timeline.end, critical))


def _shades(graph: TaskGraph) -> Ints:
    schedule, passes = graph.schedule, IS_PASS[graph.kind]
    routes = np.array(schedule.routes)
    route_of = (routes[:, :, None] == schedule.homes).all(axis=1).argmax(axis=0)
    chunk_of = np.zeros_like(routes)
    for route, chunks in zip(routes, chunk_of, strict=True):
        for rank in range(schedule.ranks):
            chunks[route == rank] = np.arange((route == rank).sum())
    route = route_of[graph.index[passes]]
    shades = np.zeros(len(graph), dtype=np.int64)
    shades[passes] = route * (chunk_of.max() + 1) + chunk_of[route, graph.stage[passes]]
    return shades


def shade_colours(count: int) -> list[list[str]]:
    """By shade and kind of task. Later chunks, and a second route, are lighter."""
    colours = [LOOKS[kind].colour if kind in LOOKS else palette.GREY for kind in Kind]
    shades = np.linspace(0, LIGHTEST_CHUNK, count)
    return [[palette.tint(colour, whiteness) for colour in colours] for whiteness in shades]


def block_legend(blocks: Blocks) -> dict[str, str]:
    present = set(np.unique(blocks.kind[blocks.end_s > blocks.start_s]).tolist())
    return {look.title: look.colour for kind, look in LOOKS.items() if kind in present}
