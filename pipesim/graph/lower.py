"""Schedule to task graph. The rules of what waits for what are here and nowhere else."""

from __future__ import annotations

import numpy as np

from pipesim.graph.builder import AT_PASS, BEFORE_PASS, GraphBuilder, place
from pipesim.graph.deadlock import deadlock_error
from pipesim.graph.step_end import add_step_end
from pipesim.graph.tasks import NOTHING, Kind, StepOptions, TaskGraph
from pipesim.graph.transfers import add_async_sends, add_blocking_sends
from pipesim.schedule.actions import Ints, Pass, Schedule
from pipesim.schedule.check import ActionIndex, index_actions


def lower(schedule: Schedule, options: StepOptions = StepOptions()) -> TaskGraph:  # noqa: B008
    """The graph of one training step. Raises ScenarioError if the schedule cannot finish."""
    actions = index_actions(schedule)
    builder = GraphBuilder(schedule)
    passes = builder.add(  # added first, so that a pass has the number of its action
        actions.kind,
        actions.rank,
        place(actions.position, AT_PASS),
        stage=actions.stage,
        index=actions.microbatch,
    )
    needs = _producers(actions)
    consumers = np.flatnonzero((needs != NOTHING) & (actions.rank[needs] != actions.rank))
    producers = needs[consumers]
    released_by = producers + actions.paired[producers]  # a pair releases both outputs at its end
    if schedule.exchanges is not None:
        needs[consumers] = add_blocking_sends(builder, actions, producers, schedule.exchanges)
    elif options.free_transfers:
        needs[consumers] = released_by
    else:
        needs[consumers] = add_async_sends(builder, actions, producers, released_by)
    builder.require(passes, needs)

    seconds_of_pairs = np.flatnonzero(actions.paired) + 1
    waiting = np.intersect1d(seconds_of_pairs, consumers, assume_unique=True)
    before_pair = place(actions.position[waiting - 1], BEFORE_PASS)
    builder.add(Kind.WAIT, actions.rank[waiting], before_pair, needs=needs[waiting])

    final_backwards = actions.number[[Pass.BACKWARD, Pass.WEIGHT_GRAD]].max(axis=(0, 2))
    add_step_end(builder, actions, options, final_backwards, needs[final_backwards])
    paired = np.concatenate([seconds_of_pairs - 1, seconds_of_pairs])
    graph = builder.finish(options, paired, final_backwards)
    if len(graph.order) < len(graph):
        raise deadlock_error(graph)
    return graph


def _producers(actions: ActionIndex) -> Ints:
    """For each action, the one whose result it takes."""
    forward, whole, input_grad, _ = actions.number
    backward = np.maximum(whole, input_grad)
    previous_forward = np.vstack([np.full_like(forward[:1], NOTHING), forward[:-1]])
    next_backward = np.vstack([backward[1:], forward[-1:]])  # the last stage starts from its loss
    by_kind = np.stack([previous_forward, next_backward, next_backward, input_grad])
    producers: Ints = by_kind[actions.kind, actions.stage, actions.microbatch]
    return producers
