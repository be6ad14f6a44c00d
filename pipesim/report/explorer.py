"""What the page needs to explore one schedule: its blocks and memory curves, packed, and its bars.

The columns are whole numbers, each stored as its difference from the one before. A schedule
repeats itself, so they then deflate to a few bytes a task.
"""

from __future__ import annotations

import base64
import zlib
from typing import Any

import numpy as np

from pipesim.graph.tasks import HAS_MICROBATCH, IS_PASS, Kind
from pipesim.report import palette
from pipesim.report.bars import memory_bars, work_bars
from pipesim.report.blocks import LOOKS, TRACKS, Blocks, block_legend, blocks_of, shade_colours
from pipesim.sim.result import Result

TIME_TICKS = 2**30
MEMORY_LEVELS = 2**14
_TASK_TITLES = {kind: look.title for kind, look in LOOKS.items()} | {
    Kind.SEND_ACTIVATION: "send of activations",
    Kind.SEND_GRADIENT: "send of gradients",
    Kind.REDUCE: "gradient reduction",
    Kind.GATHER: "gather of weights",
    Kind.BROADCAST_OUTPUT: "broadcast of the last stage's output",
    Kind.SUM_VOCAB: "sum over the vocabulary",
}


def exploration(label: str, result: Result) -> dict[str, Any]:
    blocks = blocks_of(result.timeline)
    return {
        "label": label,
        "result": result,
        "legend": block_legend(blocks),
        "work": work_bars(result),
        "memory": memory_bars(result),
        "data": _data(result, blocks),
    }


def _data(result: Result, blocks: Blocks) -> dict[str, Any]:
    during, after, idle = _memory(result, blocks)
    tick_s, level = blocks.end_s.max() / TIME_TICKS, during.max() / MEMORY_LEVELS
    start, end = np.rint(blocks.start_s / tick_s), np.rint(blocks.end_s / tick_s)
    columns = {
        "row": blocks.rank * len(TRACKS) + blocks.track,
        "kind": blocks.kind,
        "stage": blocks.stage,
        "microbatch": blocks.microbatch,
        "piece": blocks.piece,
        "shade": blocks.shade,
        "critical": blocks.critical,
        "start": start,
        "length": end - start,
        "during": np.rint(during / level),
        "after": np.rint(after / level),
    }
    colours = shade_colours(blocks.shade.max() + 1)
    return {
        "columns": list(columns),
        "packed": _packed(np.array(list(columns.values()), dtype=np.int64)),
        "ticks": TIME_TICKS,
        "tickSeconds": tick_s,
        "memoryPerLevel": level,
        "idleMemory": idle,
        "limits": [memory.cost.capacity_bytes for memory in result.memory],
        "fullestRank": result.fullest_rank,
        "pieces": result.job.shape.splits,
        "tracks": TRACKS,
        "titles": [_TASK_TITLES.get(kind) for kind in Kind],
        "isPass": IS_PASS.tolist(),
        "hasMicrobatch": HAS_MICROBATCH.tolist(),
        "colours": colours,
        "inks": {colour: palette.ink_on(colour) for row in colours for colour in row},
    }


def _memory(result: Result, blocks: Blocks) -> tuple[np.ndarray, np.ndarray, list[float]]:
    """Device memory during and after each block of a compute track, and each rank's when idle."""
    during, after = np.zeros((2, len(blocks.kind)))
    idle = []
    for rank, memory in enumerate(result.memory):
        unit = result.memory_unit(rank)
        base = memory.cost.device_bytes(memory.static_bytes) / unit
        growth = (1 + memory.cost.fragmentation) / unit
        computing = (blocks.rank == rank) & (blocks.track == 0)
        passes = computing & IS_PASS[blocks.kind]
        left = np.append(0, memory.after)[passes[computing].cumsum()]  # by the latest pass
        during[computing] = after[computing] = base + growth * left
        during[passes] = base + growth * memory.during
        update = computing & (blocks.kind == Kind.UPDATE)
        during[update] += growth * memory.cost.update_scratch_bytes
        idle.append(base)
    return during, after, idle


def _packed(columns: np.ndarray) -> str:
    differences = np.diff(columns, axis=1, prepend=0).astype("<i4")
    return base64.b64encode(zlib.compress(differences.tobytes())).decode()
