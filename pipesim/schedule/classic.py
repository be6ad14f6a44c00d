"""GPipe, 1F1B and interleaved 1F1B, in the order that Megatron and PyTorch run them.

All three have one form: some warm-up forwards, then a forward and a backward in turn, then the
remaining backwards. They differ in the length of the warm-up.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pipesim.schedule.actions import COLUMNS, PAIRED, STAGE, Pass, Schedule, passes
from pipesim.schedule.shape import Shape


def gpipe(shape: Shape) -> Schedule:
    return warm_up_then_alternate(shape, lambda shape, rank: shape.microbatches)


def one_f_one_b(shape: Shape) -> Schedule:
    return warm_up_then_alternate(shape, one_f_one_b_warmup, shape.paired)


def interleaved(shape: Shape) -> Schedule:
    if shape.chunks == 1:  # as in Megatron; torch would warm up twice as long
        return one_f_one_b(shape)
    return warm_up_then_alternate(shape, interleaved_warmup, shape.paired)


def one_f_one_b_warmup(shape: Shape, rank: int) -> int:
    if shape.paired:  # a pair sends only at its end, so neighbours must be two forwards apart
        return interleaved_warmup(shape, rank)
    return min(shape.ranks - 1 - rank, shape.microbatches)


def interleaved_warmup(shape: Shape, rank: int) -> int:
    """With pairs there is one more, so that no backward is paired with its own forward."""
    forwards = (shape.chunks - 1) * shape.groups[0] + 2 * (shape.ranks - 1 - rank) + shape.paired
    return min(forwards, shape.chunks * shape.microbatches)


def warm_up_then_alternate(
    shape: Shape,
    warmup_of: Callable[[Shape, int], int],
    paired: bool = False,
    groups: list[int] | None = None,
) -> Schedule:
    """Looped placement, with `warmup_of` forwards before the first forward-backward pair.

    Forwards go by group, chunk, micro-batch and piece. So do backwards, from the last chunk and
    the last piece.
    """
    sizes, visits = groups or shape.groups, np.arange(shape.chunks * shape.microbatches)
    group = np.repeat(np.arange(len(sizes)), sizes)[visits % shape.microbatches]
    chunk, microbatch = np.divmod(np.argsort(group, kind="stable")[:, None], shape.microbatches)
    piece, last_chunk = np.arange(shape.splits), shape.chunks - 1
    forwards = passes(Pass.FORWARD, chunk * shape.ranks, microbatch, piece)
    backwards = passes(Pass.BACKWARD, (last_chunk - chunk) * shape.ranks, microbatch, piece[::-1])
    rows = np.empty((shape.ranks, 2 * len(forwards), COLUMNS), np.int64)
    for rank, row in enumerate(rows):
        warmup = min(warmup_of(shape, rank), len(forwards))
        pairs, drain = len(forwards) - warmup, len(row) - warmup
        row[:warmup], row[warmup:drain:2] = forwards[:warmup], forwards[warmup:]
        row[warmup + 1 : drain : 2], row[drain:] = backwards[:pairs], backwards[pairs:]
        row[warmup:drain:2, PAIRED] = paired
        row[:, STAGE] += rank
    return Schedule.of(rows)
