"""1F1B over pieces of a sequence: Seq1F1B (arXiv:2406.03488) and MindSpore's `seqpipe` family.

A piece is a smaller unit of work than a micro-batch, so the pipeline fills sooner and holds less.
The orders differ in how many micro-batches visit a chunk together, and in the warm-up's slope.
"""

from __future__ import annotations

from pipesim.schedule.actions import Schedule
from pipesim.schedule.classic import warm_up_then_alternate
from pipesim.schedule.shape import Shape


def seq1f1b(shape: Shape) -> Schedule:
    if shape.chunks == 1:
        return seqpipe(shape)
    if shape.microbatches == shape.ranks:  # every forward first, as in Megatron of its day
        everything = shape.chunks * shape.microbatches * shape.splits
        return warm_up_then_alternate(
            shape, lambda *_: everything, groups=_groups(shape, _round(shape))
        )
    return seqvpp(shape)


def seqpipe(shape: Shape) -> Schedule:
    return _lay_out(shape, group=shape.ranks, slope=min(2, shape.chunks))


def seqvpp(shape: Shape) -> Schedule:
    return _lay_out(shape, _round(shape), slope=2)


def seqsmartvpp(shape: Shape) -> Schedule:
    return _lay_out(shape, _round(shape), slope=1)


def seq1f1b_obstacle(shape: Shape) -> str | None:
    """The authors' code does not check these sizes, and then pairs the wrong pieces."""
    ranks, splits, count = shape.ranks, shape.splits, shape.microbatches
    if shape.chunks > 1 and ranks % splits:
        return (
            f"with chunks, seq1f1b mismatches pieces unless splits divides pp, and {splits} does "
            f"not divide {ranks}; change splits, or use seqpipe"
        )
    if shape.chunks > 1 and count % ranks:
        return (
            f"with chunks, seq1f1b needs micro-batches in multiples of pp = {ranks}, not {count}; "
            "change the batch, or use seqpipe"
        )
    return None


def seqvpp_obstacle(shape: Shape) -> str | None:
    if shape.splits > shape.ranks:
        return (
            f"a group of pp // splits micro-batches is empty with {shape.splits} splits; "
            f"use at most pp = {shape.ranks}, or seqpipe"
        )
    return None


def _round(shape: Shape) -> int:
    """The micro-batches whose pieces give each rank one."""
    return shape.ranks // shape.splits


def _groups(shape: Shape, group: int) -> list[int]:
    count = max(1, shape.microbatches // group)
    size, larger = divmod(shape.microbatches, count)
    return [size + 1] * larger + [size] * (count - larger)


def _lay_out(shape: Shape, group: int, slope: int) -> Schedule:
    groups = _groups(shape, group)
    to_last_piece = ((shape.chunks - 1) * groups[0] + 1) * shape.splits - 1

    def warmup(shape: Shape, rank: int) -> int:
        return slope * (shape.ranks - 1 - rank) + to_last_piece

    return warm_up_then_alternate(shape, warmup, groups=groups)
