"""Zero-bubble orders for the looped placement (Qi et al., arXiv:2401.10241).

Each is a 1F1B order whose backwards are split. Only the input gradient holds up the rank before,
so the weight gradients trail behind and fill the time in which the pipeline drains.
"""

from __future__ import annotations

import numpy as np

from pipesim.schedule.actions import KIND, Ints, Pass, Schedule
from pipesim.schedule.classic import warm_up_then_alternate
from pipesim.schedule.looped import short_warmup
from pipesim.schedule.shape import Shape


def interleaved_zero_bubble(shape: Shape) -> Schedule:
    """torch's order. With one chunk it is ZB-H1, whose peak is that of 1F1B's first rank."""
    return _split_backwards(warm_up_then_alternate(shape, short_warmup), lag_per_rank=1)


def zb_h2(shape: Shape) -> Schedule:
    """Twice the warm-up and twice the lag: no rank idles between its first pass and its last."""
    whole = warm_up_then_alternate(shape, lambda shape, rank: 2 * (shape.ranks - 1 - rank))
    return _split_backwards(whole, lag_per_rank=2)


def _split_backwards(schedule: Schedule, lag_per_rank: int) -> Schedule:
    return Schedule.of(_split(row, lag_per_rank * rank) for rank, row in enumerate(schedule.rows))


def _split(row: Ints, lag: int) -> Ints:
    """Put each weight gradient `lag` input gradients after its own, or else at the end."""
    backwards = np.flatnonzero(row[:, KIND] == Pass.BACKWARD)
    weight_grads = row[backwards]
    weight_grads[:, KIND] = Pass.WEIGHT_GRAD
    split = row.copy()
    split[backwards, KIND] = Pass.INPUT_GRAD
    after = backwards[np.minimum(np.arange(len(backwards)) + lag, len(backwards) - 1)]
    return np.insert(split, after + 1, weight_grads, axis=0)
