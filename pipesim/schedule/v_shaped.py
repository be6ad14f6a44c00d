"""ZB-V, DualPipeV and DualPipe. A rank holds a stage `a` and its mirror image in the model, `b`.

A row is a list of phases: a few passes and how often they repeat. `Fa+` is issued together with
the next pass, and a bare `W` is the oldest pending weight gradient of either stage.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pipesim.schedule.actions import KIND, MICROBATCH, STAGE, Ints, Pass, Schedule
from pipesim.schedule.shape import Shape

_Phases = list[tuple[str, int]]
_EITHER_STAGE = -1


def zb_v(shape: Shape) -> Schedule:
    return _lay_out(shape, _zb_v_phases, fewest_microbatches=2 * shape.ranks - 1)


def dualpipe_v(shape: Shape) -> Schedule:
    return _lay_out(shape, _dualpipe_v_phases, fewest_microbatches=2 * shape.ranks)


def dualpipe(shape: Shape) -> Schedule:
    """Two DualPipeV's of half the size, which turn round by crossing to each other's ranks."""
    half, count = shape.ranks // 2, shape.microbatches // 2
    v = dualpipe_v(Shape(half, 2, count))
    rows = [row.copy() for row in (*v.rows, *v.rows[::-1])]
    for rank, row in enumerate(rows):  # the second half of the batch enters at the last rank
        row[:, MICROBATCH] += count * (row[:, STAGE] != rank)
    return Schedule.of(rows)


def dualpipe_obstacle(shape: Shape) -> str | None:
    if shape.ranks % 2:
        return f"dualpipe needs an even pp, not {shape.ranks}; change it, or use dualpipe-v"
    if shape.microbatches % 2:
        return (
            f"dualpipe feeds half of the micro-batches to each end, and {shape.microbatches} is "
            "odd; change the batch, or use dualpipe-v"
        )
    return None


def _zb_v_phases(rank: int, later_ranks: int, spare_microbatches: int) -> _Phases:
    return [
        ("Fa", 2 * later_ranks + 1),
        ("Fb Fa", rank),
        ("Fb Ib Wb", later_ranks + 1),
        ("Fa Ia Wa Fb Ib Wb", spare_microbatches + rank),
        ("Ia Wa Fb Ib Wb", later_ranks),
        ("Ia Ib", rank),
        ("Ia Wa", later_ranks + 1),
        ("Wb", rank),
        ("Wa", rank),
    ]


def _dualpipe_v_phases(rank: int, later_ranks: int, spare_microbatches: int) -> _Phases:
    half, odd = divmod(rank + 1, 2)
    return [
        ("Fa", 2 * later_ranks),
        ("Fa Fb", rank + 1),
        ("Ib W Fb", later_ranks),
        ("Fa+ Bb Fb+ Ba" if later_ranks else "Fa Bb Fb+ Ba", 1),
        ("Fa+ Bb Fb+ Ba", spare_microbatches + rank),
        ("Bb Fb+ Ba", later_ranks),
        ("Bb Ba", half),
        ("Bb Ia", odd),
        ("Ib Ia", half),
        ("W Ia", later_ranks),
        ("W", rank + 1),
    ]


def _lay_out(
    shape: Shape, phases_of: Callable[[int, int, int], _Phases], fewest_microbatches: int
) -> Schedule:
    """With fewer micro-batches than the phases need, lay them all out and drop the surplus."""
    spare = max(0, shape.microbatches - fewest_microbatches)
    rows = []
    for rank in range(shape.ranks):
        stage_of = {"a": rank, "b": shape.stages - 1 - rank, "": _EITHER_STAGE}
        row = _expand(phases_of(rank, shape.ranks - 1 - rank, spare), stage_of)
        rows.append(numbered(row, stage_of["a"], stage_of["b"]))
    schedule = Schedule.of(rows)
    return (
        schedule.first(shape.microbatches) if shape.microbatches < fewest_microbatches else schedule
    )


def _expand(phases: _Phases, stage_of: dict[str, int]) -> Ints:
    kind_of = {kind.letter: kind for kind in Pass}

    def action(word: str) -> tuple[int, ...]:
        return kind_of[word[0]], stage_of[word[1:2]], 0, word.endswith("+"), 0

    return np.concatenate(
        [np.tile([action(word) for word in words.split()], (times, 1)) for words, times in phases]
    )


def numbered(row: Ints, *stages: int) -> Ints:
    """Give each pass its micro-batch: a stage takes them in order."""
    kind = row[:, KIND]
    for stage in stages:
        for kinds in ([Pass.FORWARD], [Pass.BACKWARD, Pass.INPUT_GRAD], [Pass.WEIGHT_GRAD]):
            chosen = np.isin(kind, kinds) & (row[:, STAGE] == stage)
            row[chosen, MICROBATCH] = np.arange(chosen.sum())
    oldest_pending = row[:, STAGE] == _EITHER_STAGE
    if oldest_pending.any():
        for column in (STAGE, MICROBATCH):
            row[oldest_pending, column] = row[kind == Pass.INPUT_GRAD, column]
    return row
