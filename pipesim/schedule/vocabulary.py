"""1F1B with the output head shared by all ranks (Yeung et al., arXiv:2411.05288, "vocab-2").

Every rank takes part in each micro-batch's softmax, between the last stage's forward and its
backward. One more warm-up forward leaves one round of a forward and a backward for that. Each rank
runs a backward later than the next, so where that round falls in its row depends on the times.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pipesim.schedule.actions import KIND, Pass, Schedule
from pipesim.schedule.classic import warm_up_then_alternate
from pipesim.schedule.shape import Shape

_ROUNDING = 1e-9


def shared_vocabulary(shape: Shape) -> Schedule:
    schedule = warm_up_then_alternate(shape, lambda shape, rank: shape.ranks - rank)
    return with_head_passes(schedule, head_lags(shape.ranks))


def head_lags(
    ranks: int, forward_s: float = 1, backward_s: float = 2, broadcast_s: float = 0
) -> tuple[int, ...]:
    """By rank, how many passes earlier in its row than the last rank it joins a softmax.

    It takes the first gap between two passes by which the last stage's output has arrived.
    """
    lags = [0]
    for later_ranks in range(1, ranks):
        ends_s = (later_ranks + 1) * backward_s + np.array([0, forward_s]) - broadcast_s
        rounds, late_s = np.divmod(ends_s * (1 + _ROUNDING), forward_s + backward_s or 1)
        after_forward = int(late_s.argmin())
        lags.append(int(np.clip(2 * rounds[after_forward] - after_forward, 0, 2 * later_ranks)))
    return tuple(lags[::-1])


def with_head_passes(schedule: Schedule, lags: tuple[int, ...]) -> Schedule:
    slots = np.empty((schedule.ranks, schedule.microbatches + 1), np.int64)
    for rank, (row, own, lag) in enumerate(zip(schedule.rows, slots, lags, strict=True)):
        early = 1 + (lag + 1) // 2  # the passes before its first backward
        after = np.flatnonzero(row[:, KIND] == Pass.BACKWARD) + 1
        own[:early] = after[0] - 1
        own[0] = min(schedule.ranks - rank, schedule.microbatches)
        if lag % 2:
            after[:-1] += row[after[:-1], KIND] == Pass.FORWARD
        own[early:] = after[: len(own[early:])]
        own[-1] = len(row)
    return replace(schedule, vocab_slots=slots)
