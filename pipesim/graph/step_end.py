"""What closes a step, in Megatron's order: reduce gradients, sum the tied ones, update, gather."""

from __future__ import annotations

import numpy as np

from pipesim.graph.builder import BEFORE_PASS, GraphBuilder, place
from pipesim.graph.tasks import NOTHING, Kind, Lane, StepOptions
from pipesim.schedule.actions import Ints, Pass
from pipesim.schedule.check import ActionIndex

_GATHER_PARTS = np.arange(2)


def add_step_end(
    builder: GraphBuilder,
    actions: ActionIndex,
    options: StepOptions,
    final_backwards: Ints,
    their_inputs: Ints,
) -> None:
    """`final_backwards` holds each stage's last weight gradient, `their_inputs` what they need."""
    rank_of = np.array(builder.schedule.placement)
    ranks = np.arange(builder.schedule.ranks)
    collectives = np.zeros(0, np.int64)
    if any(options.buckets) or options.gather != "none":
        lanes = [builder.add_lane(Lane("collective", rank)) for rank in ranks.tolist()]
        collectives = np.array(lanes)
    if options.gather == "overlapped":
        _gather_before_use(builder, actions, collectives[rank_of])
    if any(options.buckets):
        _reduce(builder, actions, options, collectives, final_backwards, their_inputs)
    ends = rank_of[[0, -1]]
    if options.tied_embeddings and ends[0] != ends[1]:
        ready = builder.add(Kind.WAIT, ends)
        builder.add(Kind.EXCHANGE_TIED, ends, stage=[0, len(rank_of) - 1], needs=ready[::-1])
    all_ready = NOTHING
    if options.sync_optimizer:  # the gradient norm and the overflow flag are global
        barrier = builder.add_lane(Lane("barrier", 0))
        all_ready = builder.add(Kind.WAIT, barrier, needs=builder.add(Kind.WAIT, ranks))[-1]
    first_stages = np.unique(rank_of, return_index=True)[1]
    updates = builder.add(Kind.UPDATE, ranks, stage=first_stages, needs=all_ready)
    if options.gather == "after_update":
        _gather(builder, collectives[rank_of], updates[rank_of])


def _gather(builder: GraphBuilder, lane_of_stage: Ints, needs: Ints) -> Ints:
    """Add both parts of every stage's gather, and return the first parts."""
    stage = np.repeat(np.arange(len(lane_of_stage)), len(_GATHER_PARTS))
    part = np.tile(_GATHER_PARTS, len(lane_of_stage))
    tasks = builder.add(
        Kind.GATHER, lane_of_stage[stage], stage=stage, index=part, needs=needs[stage]
    )
    return tasks[:: len(_GATHER_PARTS)]


def _gather_before_use(builder: GraphBuilder, actions: ActionIndex, lane_of_stage: Ints) -> None:
    """The gather of the previous step's update, which opens this step."""
    gathered = _gather(builder, lane_of_stage, np.full_like(lane_of_stage, NOTHING))
    first_forwards = actions.number[Pass.FORWARD].min(axis=1)
    _wait_before(builder, actions, first_forwards, gathered)


def _reduce(
    builder: GraphBuilder,
    actions: ActionIndex,
    options: StepOptions,
    collectives: Ints,
    final_backwards: Ints,
    their_inputs: Ints,
) -> None:
    rank_of = builder.schedule.placement
    rank_done = builder.add(Kind.WAIT, np.arange(len(collectives)))
    backward_starts = _wait_before(builder, actions, final_backwards, their_inputs)
    last_reduction = np.full(len(collectives), NOTHING)
    for stage in np.argsort(final_backwards).tolist():
        rank, buckets = rank_of[stage], np.arange(options.buckets[stage])
        if not len(buckets):
            continue
        ready = np.full_like(buckets, rank_done[rank])
        if options.overlap_reduce:
            ready[-1] = final_backwards[stage]
        if options.overlap_reduce and len(buckets) > 1:
            lane = builder.add_lane(Lane("bucket", rank))
            ready[:-1] = builder.add(
                Kind.FILL_BUCKET,
                lane,
                stage=stage,
                index=buckets[:-1],
                needs=backward_starts[stage],
            )
        tasks = builder.add(Kind.REDUCE, collectives[rank], stage=stage, index=buckets, needs=ready)
        last_reduction[rank] = tasks[-1]
    builder.add(Kind.WAIT, np.arange(len(collectives)), needs=last_reduction)


def _wait_before(builder: GraphBuilder, actions: ActionIndex, passes: Ints, needs: Ints) -> Ints:
    before = place(actions.position[passes], BEFORE_PASS)
    return builder.add(Kind.WAIT, actions.rank[passes], before, needs=needs)
