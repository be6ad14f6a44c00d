"""The tasks that carry activations and gradients between ranks.

Messages of one kind between two ranks share a link lane, in the order of their sending. Each
function returns the send of every one of `producers`, the actions whose result leaves their rank.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.graph.builder import AT_EXCHANGE, GraphBuilder, place
from pipesim.graph.tasks import DIRECTION, NOTHING, Kind, Lane
from pipesim.schedule.actions import Ints, Message
from pipesim.schedule.check import ActionIndex


def add_async_sends(
    builder: GraphBuilder, actions: ActionIndex, producers: Ints, consumers: Ints, released_by: Ints
) -> Ints:
    """A message leaves as soon as it exists, and only its consumer waits for it."""
    lanes = _add_links(builder, actions, producers, consumers)
    return _add_sends(builder, actions, producers, lanes, producers, released_by)


def add_blocking_sends(
    builder: GraphBuilder, actions: ActionIndex, producers: Ints, consumers: Ints
) -> Ints:
    """A message leaves once both ends have posted it, and both wait for their whole batch."""
    batches = [
        (rank, batch) for rank, row in enumerate(builder.schedule.exchanges or ()) for batch in row
    ]
    ends = [
        (number, is_receive, *message)
        for number, (_, batch) in enumerate(batches)
        for is_receive, messages in enumerate((batch.sends, batch.receives))
        for message in messages
    ]
    batch_of_end, side, *message = np.array(ends, np.int64).reshape(-1, 2 + len(Message._fields)).T
    makers = actions.makers[tuple(message)]
    if any(not np.array_equal(np.sort(makers[side == s]), np.sort(producers)) for s in (0, 1)):
        raise ScenarioError("every message needs exactly one send and one receive")

    # On the compute lane each batch is a marker, which ends when the rank posts it, and then a
    # wait for each of its messages. They share a place, so they are added in that order.
    batch_of_task = np.sort(np.concatenate([np.arange(len(batches)), batch_of_end]))
    rank, position = np.array([(r, b.position) for r, b in batches], np.int64).reshape(-1, 2).T
    at = place((actions.row_starts[rank] + position)[batch_of_task], AT_EXCHANGE)
    tasks = builder.add(Kind.WAIT, rank[batch_of_task], at)
    is_marker = np.diff(batch_of_task, prepend=-1) > 0
    posted = np.full((2, len(actions.kind)), NOTHING)
    posted[side, makers] = tasks[is_marker][batch_of_end]
    sender_posted, receiver_posted = posted[:, producers]

    lanes = _add_links(builder, actions, producers, consumers)
    turn = np.empty(len(actions.kind), np.int64)
    turn[makers[side == 0]] = 2 * np.arange(len(producers))
    builder.add(Kind.WAIT, lanes, turn[producers], needs=receiver_posted)
    sends = _add_sends(builder, actions, producers, lanes, turn[producers] + 1, sender_posted)
    send_of = np.empty(len(actions.kind), np.int64)
    send_of[producers] = sends
    builder.require(tasks[~is_marker], send_of[makers])
    return sends


def _add_links(
    builder: GraphBuilder, actions: ActionIndex, producers: Ints, consumers: Ints
) -> Ints:
    """Add the link lanes, and return the lane of each producer's message."""
    schedule = builder.schedule
    lane_of = np.zeros((2, schedule.ranks, schedule.ranks), np.int64)  # by direction and both ends
    for one, next_one in dict.fromkeys(hop for route in schedule.routes for hop in pairwise(route)):
        if one != next_one:
            lane_of[0, one, next_one] = builder.add_lane(Lane("link", one))
            lane_of[1, next_one, one] = builder.add_lane(Lane("link", next_one))
    at = DIRECTION[actions.kind[producers]], actions.rank[producers], actions.rank[consumers]
    return np.asarray(lane_of[at])


def _add_sends(
    builder: GraphBuilder, actions: ActionIndex, makers: Ints, lanes: Ints, turn: Ints, needs: Ints
) -> Ints:
    kind = np.array([Kind.SEND_ACTIVATION, Kind.SEND_GRADIENT])[DIRECTION[actions.kind[makers]]]
    stage, index, piece = actions.stage[makers], actions.microbatch[makers], actions.piece[makers]
    return builder.add(kind, lanes, turn, stage=stage, index=index, piece=piece, needs=needs)
