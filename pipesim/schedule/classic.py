"""GPipe, 1F1B and interleaved 1F1B, in the order that Megatron and PyTorch run them.

All three have one form: some warm-up forwards, then a forward and a backward in turn, then the
remaining backwards. They differ in the length of the warm-up.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pipesim.schedule.actions import Ints, Pass, Schedule, passes
from pipesim.schedule.shape import Shape


def gpipe(shape: Shape) -> Schedule:
    return warm_up_then_alternate(shape, lambda shape, rank: shape.microbatches)


def one_f_one_b(shape: Shape) -> Schedule:
    return warm_up_then_alternate(shape, one_f_one_b_warmup)


def interleaved(shape: Shape) -> Schedule:
    if shape.chunks == 1:  # as in Megatron; torch would warm up twice as long
        return one_f_one_b(shape)
    return warm_up_then_alternate(shape, interleaved_warmup)


def one_f_one_b_warmup(shape: Shape, rank: int) -> int:
    return min(shape.ranks - 1 - rank, shape.microbatches)


def interleaved_warmup(shape: Shape, rank: int) -> int:
    forwards = (shape.chunks - 1) * shape.groups[0] + 2 * (shape.ranks - 1 - rank)
    return min(forwards, shape.chunks * shape.microbatches)


def warm_up_then_alternate(shape: Shape, warmup_of: Callable[[Shape, int], int]) -> Schedule:
    """Looped placement, with `warmup_of` forwards before the first forward-backward pair."""
    chunk, microbatch = grouped_visits(shape)
    rows = []
    for rank in range(shape.ranks):
        forwards = passes(Pass.FORWARD, chunk * shape.ranks + rank, microbatch)
        backwards = passes(
            Pass.BACKWARD, (shape.chunks - 1 - chunk) * shape.ranks + rank, microbatch
        )
        warmup = min(warmup_of(shape, rank), len(forwards))
        pairs = len(forwards) - warmup
        steady = np.stack([forwards[warmup:], backwards[:pairs]], axis=1).reshape(-1, 4)
        rows.append(np.concatenate([forwards[:warmup], steady, backwards[pairs:]]))
    return Schedule.of(rows)


def grouped_visits(shape: Shape) -> tuple[Ints, Ints]:
    """The chunk and micro-batch of each forward: by group, then by chunk, then by micro-batch."""
    sizes = shape.groups
    chunk, microbatch = np.divmod(np.arange(shape.chunks * shape.microbatches), shape.microbatches)
    group = np.repeat(np.arange(len(sizes)), sizes)[microbatch]
    order = np.argsort(group, kind="stable")
    return chunk[order], microbatch[order]
