"""The passes and collectives of an output head that all ranks share."""

from __future__ import annotations

import numpy as np

from pipesim.graph.builder import AT_VOCAB, GraphBuilder, place
from pipesim.graph.tasks import NOTHING, Kind, Lane
from pipesim.schedule.actions import Ints
from pipesim.schedule.check import ActionIndex


def add_vocab_passes(builder: GraphBuilder, actions: ActionIndex, slots: Ints) -> Ints:
    """Returns each micro-batch's sum over the ranks, which the last stage's backward needs."""
    ranks, cells = slots.shape
    last, each = builder.schedule.stages - 1, np.arange(cells - 1)
    root = builder.schedule.placement[last]
    outward, inward = (builder.add_lane(Lane("vocabulary", root)) for _ in range(2))
    outputs = actions.makers[0, last, :, 0]
    sent = builder.add(Kind.BROADCAST_OUTPUT, outward, stage=last, index=each, needs=outputs)

    # A pass finishes the micro-batch before its own, so a wait for that one's sum precedes it.
    rank, index, is_pass = np.indices((ranks, cells, 2)).reshape(3, -1)
    at = place(actions.row_starts[rank] + slots[rank, index], AT_VOCAB)
    kind = np.where(is_pass, Kind.VOCAB, Kind.WAIT)
    tasks = builder.add(kind, rank, at, stage=rank, index=index).reshape(ranks, cells, 2)
    waits, passes = tasks[..., 0], tasks[..., 1]

    # A sum starts once every rank has ended its pass: a wait for each, and then the sum.
    index, turn = np.indices((cells - 1, ranks + 1)).reshape(2, -1)
    kind = np.where(turn == ranks, Kind.SUM_VOCAB, Kind.WAIT)
    needs = np.vstack([passes[:, :-1], np.full_like(each, NOTHING)])[turn, index]
    sums = builder.add(kind, inward, stage=last, index=index, needs=needs)[turn == ranks]
    builder.require(waits[:, 1:], sums)
    builder.require(passes[:, :-1], sent)
    return np.asarray(sums)
