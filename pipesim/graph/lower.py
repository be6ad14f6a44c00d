"""Schedule to task graph. The rules of what waits for what are here and nowhere else."""

from __future__ import annotations

import numpy as np

from pipesim.graph.builder import AT_PASS, BEFORE_PASS, GraphBuilder, place
from pipesim.graph.deadlock import deadlock_error
from pipesim.graph.step_end import add_step_end
from pipesim.graph.tasks import NOTHING, Kind, StepOptions, TaskGraph
from pipesim.graph.transfers import add_async_sends, add_blocking_sends
from pipesim.graph.vocabulary import add_vocab_passes
from pipesim.schedule.actions import Ints, Pass, Schedule
from pipesim.schedule.check import ActionIndex, index_actions


def lower(schedule: Schedule, options: StepOptions = StepOptions()) -> TaskGraph:  # noqa: B008
    """The graph of one training step. Raises ScenarioError if the schedule cannot finish."""
    actions = index_actions(schedule)
    builder = GraphBuilder(schedule)
    passes = builder.add(  # added first, so that a pass has the number of its action
        actions.kind,
        actions.rank,
        place(np.arange(len(actions.kind)), AT_PASS),
        stage=actions.stage,
        index=actions.microbatch,
        piece=actions.piece,
    )
    needs = _producers(actions)
    consumers = np.flatnonzero((needs != NOTHING) & (actions.rank[needs] != actions.rank))
    producers = needs[consumers]
    released_by = producers + actions.paired[producers]  # a pair releases both outputs at its end
    if schedule.exchanges is not None:
        needs[consumers] = add_blocking_sends(builder, actions, producers, consumers)
    elif options.free_transfers:
        needs[consumers] = released_by
    else:
        needs[consumers] = add_async_sends(builder, actions, producers, consumers, released_by)
    if schedule.vocab_slots is not None:
        needs[actions.makers[1, -1, :, 0]] = add_vocab_passes(
            builder, actions, schedule.vocab_slots
        )
    builder.require(passes, needs)

    seconds_of_pairs = np.flatnonzero(actions.paired) + 1
    waiting = seconds_of_pairs[np.isin(seconds_of_pairs, consumers, kind="table")]
    before_pair = place(waiting - 1, BEFORE_PASS)
    builder.add(Kind.WAIT, actions.rank[waiting], before_pair, needs=needs[waiting])

    final_backwards = add_step_end(builder, actions, options, needs)
    paired = np.concatenate([seconds_of_pairs - 1, seconds_of_pairs])
    graph = builder.finish(options, paired, final_backwards)
    if not graph.can_finish:
        raise deadlock_error(graph)
    return graph


def _producers(actions: ActionIndex) -> Ints:
    """For each action, the one whose result it takes."""
    (forward, backward), weight_grad = actions.makers, actions.number[Pass.WEIGHT_GRAD]
    producers = np.empty(len(actions.kind) + 1, np.int64)  # the spare entry takes ABSENT
    producers[forward[0]], producers[forward[1:]] = NOTHING, forward[:-1]
    producers[backward[:-1]] = backward[1:]
    producers[backward[-1]] = forward[-1]  # the last stage starts from its loss
    producers[weight_grad] = backward
    return producers[:-1]
