"""Two more orders for the looped placement, with whole backwards."""

from __future__ import annotations

import numpy as np

from pipesim.schedule.actions import Pass, Schedule, passes
from pipesim.schedule.classic import warm_up_then_alternate
from pipesim.schedule.shape import Shape


def breadth_first(shape: Shape) -> Schedule:
    """Every forward of a chunk before the next chunk, then the backwards from the last chunk.

    torch takes the backwards' micro-batches in reverse too. MindSpore, in its chunked `gpipe` and
    its `pipeline_segments`, takes them in ascending order.
    """
    ascending = np.arange(shape.microbatches)
    returning = ascending if shape.framework == "mindspore" else ascending[::-1]
    rows = []
    for rank in range(shape.ranks):
        stages = np.arange(rank, shape.stages, shape.ranks)[:, np.newaxis]
        forwards = passes(Pass.FORWARD, stages, ascending)
        rows.append(np.concatenate([forwards, passes(Pass.BACKWARD, stages[::-1], returning)]))
    return Schedule.of(rows)


def low_memory_interleaved(shape: Shape) -> Schedule:
    """MindSpore's interleaving: one warm-up forward for each later rank, where Megatron has two."""
    return warm_up_then_alternate(shape, short_warmup)


def short_warmup(shape: Shape, rank: int) -> int:
    return (shape.chunks - 1) * shape.groups[0] + shape.ranks - 1 - rank
