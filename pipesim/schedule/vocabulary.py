"""1F1B with the output head shared by all ranks (Yeung et al., arXiv:2411.05288, "vocab-2").

Every rank takes part in each micro-batch's softmax, between the last stage's forward and its
backward. One more warm-up forward leaves time for that.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pipesim.schedule.actions import KIND, Pass, Schedule
from pipesim.schedule.classic import warm_up_then_alternate
from pipesim.schedule.shape import Shape


def shared_vocabulary(shape: Shape) -> Schedule:
    """The passes stand where all ranks reach them together, if a backward takes two forwards."""
    schedule = warm_up_then_alternate(shape, lambda shape, rank: shape.ranks - rank)
    slots = np.empty((shape.ranks, shape.microbatches + 1), np.int64)
    for rank, (row, own) in enumerate(zip(schedule.rows, slots, strict=True)):
        later_ranks = shape.ranks - 1 - rank
        early = 1 + later_ranks - max(0, later_ranks - 1) // 3  # before the first backward
        after = np.flatnonzero(row[:, KIND] == Pass.BACKWARD) + 1
        own[:early] = after[0] - 1
        own[0] = min(later_ranks + 1, shape.microbatches)
        if later_ranks and later_ranks % 3 == 0:  # these ranks first run their next forward
            after[:-1] += row[after[:-1], KIND] == Pass.FORWARD
        own[early:] = after[: len(own[early:])]
        own[-1] = len(row)
    return replace(schedule, vocab_slots=slots)
