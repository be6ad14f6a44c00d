"""What closes a step, in Megatron's order: reduce gradients, sum the tied ones, update, gather."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipesim.graph.builder import BEFORE_PASS, GraphBuilder, place
from pipesim.graph.tasks import NOTHING, Kind, Lane, StepOptions
from pipesim.schedule.actions import Ints, Pass
from pipesim.schedule.check import ActionIndex

_GATHER_PARTS = np.arange(2)


class _Copies(NamedTuple):
    """An entry for each stage on each rank that holds it."""

    stage: Ints
    rank: Ints
    first_forward: Ints
    final_backward: Ints  # the pass that completes its gradients

    @classmethod
    def of(cls, actions: ActionIndex) -> _Copies:
        schedule, number = actions.schedule, actions.number
        stage, rank = np.array([(s, r) for s, own in enumerate(schedule.holders) for r in own]).T
        here = (schedule.homes[stage] == rank[:, None])[..., None]
        adding = np.maximum(number[Pass.BACKWARD], number[Pass.WEIGHT_GRAD])
        first = number[Pass.FORWARD, stage].min(axis=(1, 2), where=here, initial=len(actions.kind))
        return cls(stage, rank, first, adding[stage].max(axis=(1, 2), where=here, initial=0))


def add_step_end(
    builder: GraphBuilder, actions: ActionIndex, options: StepOptions, needs: Ints
) -> Ints:
    """`needs` is by action. Returns the pass that completes the gradients of each stage."""
    schedule, copies = builder.schedule, _Copies.of(actions)
    ranks = np.arange(schedule.ranks)
    collectives = np.zeros(0, np.int64)
    if any(options.buckets) or options.gather != "none":
        lanes = [builder.add_lane(Lane("collective", rank)) for rank in ranks.tolist()]
        collectives = np.array(lanes)
    if options.gather == "overlapped":  # that of the previous step's update, which opens this step
        gathered = _gather(builder, copies, collectives, np.full_like(ranks, NOTHING))
        _wait_before(builder, copies, copies.first_forward, gathered)
    if any(options.buckets):
        _reduce(builder, copies, options, collectives, needs[copies.final_backward])
    for stage, holders in enumerate(schedule.holders):
        if len(holders) > 1:
            _sum_copies(builder, stage, holders)
    ends = np.array(schedule.placement)[[0, -1]]
    if options.tied_embeddings and ends[0] != ends[1]:
        ready = builder.add(Kind.WAIT, ends)
        builder.add(Kind.EXCHANGE_TIED, ends, stage=[0, schedule.stages - 1], needs=ready[::-1])
    all_ready = NOTHING
    if options.sync_optimizer:  # the gradient norm and the overflow flag are global
        all_ready = _barrier(builder, ranks)
    first_stages = copies.stage[np.unique(copies.rank, return_index=True)[1]]
    updates = builder.add(Kind.UPDATE, ranks, stage=first_stages, needs=all_ready)
    if options.gather == "after_update":
        _gather(builder, copies, collectives, updates)
    return np.asarray(copies.final_backward[np.unique(copies.stage, return_index=True)[1]])


def _barrier(builder: GraphBuilder, ranks: Ints) -> int:
    """A task that ends once these ranks have done all that they have been given so far."""
    lane = builder.add_lane(Lane("barrier", 0))
    return int(builder.add(Kind.WAIT, lane, needs=builder.add(Kind.WAIT, ranks))[-1])


def _sum_copies(builder: GraphBuilder, stage: int, holders: tuple[int, ...]) -> None:
    builder.add(Kind.SUM_COPIES, holders, stage=stage, needs=_barrier(builder, np.array(holders)))


def _gather(builder: GraphBuilder, copies: _Copies, collectives: Ints, needs: Ints) -> Ints:
    """Add both parts of every copy's gather, and return the first parts. `needs` is by rank."""
    stage, rank = (np.repeat(column, len(_GATHER_PARTS)) for column in (copies.stage, copies.rank))
    part = np.tile(_GATHER_PARTS, len(copies.stage))
    tasks = builder.add(Kind.GATHER, collectives[rank], stage=stage, index=part, needs=needs[rank])
    return tasks[:: len(_GATHER_PARTS)]


def _reduce(
    builder: GraphBuilder, copies: _Copies, options: StepOptions, collectives: Ints, inputs: Ints
) -> None:
    """`inputs` are what the final backwards need."""
    rank_done = builder.add(Kind.WAIT, np.arange(len(collectives)))
    backward_starts = _wait_before(builder, copies, copies.final_backward, inputs)
    last_reduction = np.full(len(collectives), NOTHING)
    for copy in np.argsort(copies.final_backward).tolist():
        stage, rank = int(copies.stage[copy]), int(copies.rank[copy])
        if not len(buckets := np.arange(options.buckets[stage])):
            continue
        ready = np.full_like(buckets, rank_done[rank])
        if options.overlap_reduce:
            ready[-1] = copies.final_backward[copy]
        if options.overlap_reduce and len(buckets) > 1:
            lane, begun = builder.add_lane(Lane("bucket", rank)), backward_starts[copy]
            ready[:-1] = builder.add(
                Kind.FILL_BUCKET, lane, stage=stage, index=buckets[:-1], needs=begun
            )
        tasks = builder.add(Kind.REDUCE, collectives[rank], stage=stage, index=buckets, needs=ready)
        last_reduction[rank] = tasks[-1]
    builder.add(Kind.WAIT, np.arange(len(collectives)), needs=last_reduction)


def _wait_before(builder: GraphBuilder, copies: _Copies, passes: Ints, needs: Ints) -> Ints:
    return builder.add(Kind.WAIT, copies.rank, place(passes, BEFORE_PASS), needs=needs)
