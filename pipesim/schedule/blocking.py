"""Where a rank stops to send and receive when transfers block.

No single rule is free of deadlock for every schedule, so each function here serves one order. The
two Megatron rules reproduce the calls of Megatron-core 0.16 with transfer overlap off.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pipesim.schedule.actions import Action, Exchange, Exchanges, Message, Pass, Schedule
from pipesim.schedule.classic import interleaved_warmup, one_f_one_b_warmup
from pipesim.schedule.shape import Shape

_Messages = tuple[Message, ...]


def one_at_a_time(schedule: Schedule, shape: Shape) -> Exchanges:
    """Receive, compute, send."""
    return _per_rank(schedule, lambda rank: _around_each(schedule, rank, batched=range(0)))


def megatron_one_f_one_b(schedule: Schedule, shape: Shape) -> Exchanges:
    """As `one_at_a_time`, but in the steady phase a send and the next receive form one batch."""
    if shape.paired:
        return _per_rank(schedule, lambda rank: _in_rounds(schedule, shape, rank))

    def exchanges(rank: int) -> Iterator[Exchange]:
        warmup = one_f_one_b_warmup(shape, rank)
        return _around_each(schedule, rank, range(warmup + 1, 2 * shape.microbatches - warmup))

    return _per_rank(schedule, exchanges)


def megatron_interleaved(schedule: Schedule, shape: Shape) -> Exchanges:
    """One batch after each warm-up forward, each forward-backward pair and each late backward."""
    if shape.chunks == 1:
        return megatron_one_f_one_b(schedule, shape)
    return _per_rank(schedule, lambda rank: _in_rounds(schedule, shape, rank))


def _per_rank(schedule: Schedule, exchanges: Callable[[int], Iterator[Exchange]]) -> Exchanges:
    return tuple(
        tuple(batch for batch in exchanges(rank) if batch.sends or batch.receives)
        for rank in range(schedule.ranks)
    )


def _around_each(schedule: Schedule, rank: int, batched: range) -> Iterator[Exchange]:
    actions = schedule.actions(rank)
    outputs = [(), *(_output(schedule, action) for action in actions)]
    inputs = [*(_input(schedule, action) for action in actions), ()]
    for position, (sends, receives) in enumerate(zip(outputs, inputs, strict=True)):
        if position in batched:
            yield Exchange(position, sends, receives)
        else:
            yield Exchange(position, sends=sends)
            yield Exchange(position, receives=receives)


def _in_rounds(schedule: Schedule, shape: Shape, rank: int) -> Iterator[Exchange]:
    total = shape.chunks * shape.microbatches
    warmup = interleaved_warmup(shape, rank)
    sent_forward, sent_backward = _outputs(schedule, rank)
    from_earlier, _ = _outputs(schedule, (rank - 1) % shape.ranks)
    _, from_later = _outputs(schedule, (rank + 1) % shape.ranks)

    def fetch(outputs: list[_Messages], done: int, wraps: bool) -> _Messages:
        # A rank fetches its next input. Where the ring wraps, the sender is a whole pipeline
        # behind, so the rank takes what that one has just finished and keeps it until needed.
        index = done - shape.ranks if wraps else done
        return outputs[index] if 0 <= index < total else ()

    def activation(done: int) -> _Messages:
        return fetch(from_earlier, done, wraps=rank == 0)

    def gradient(done: int) -> _Messages:
        return fetch(from_later, done, wraps=rank == shape.ranks - 1)

    yield Exchange(0, receives=activation(0))
    for done in range(1, warmup + 1):
        first_gradient = gradient(0) if done == warmup < total else ()
        yield Exchange(done, sent_forward[done - 1], activation(done) + first_gradient)
    if warmup == total:
        yield Exchange(total, receives=gradient(0))
    for done in range(1, total + 1):
        forwards = min(warmup + done, total)
        sends, receives = sent_backward[done - 1], gradient(done)
        if warmup + done <= total:
            sends, receives = sent_forward[forwards - 1] + sends, activation(forwards) + receives
        yield Exchange(forwards + done, sends, receives)


def _outputs(schedule: Schedule, rank: int) -> tuple[list[_Messages], list[_Messages]]:
    """What each forward of the rank sends, and what each backward sends."""
    actions = schedule.actions(rank)
    return (
        [_output(schedule, action) for action in actions if action.kind == Pass.FORWARD],
        [_output(schedule, action) for action in actions if action.kind == Pass.BACKWARD],
    )


def _output(schedule: Schedule, action: Action) -> _Messages:
    return schedule.between_ranks(Message(action.kind, action.stage, action.microbatch))


def _input(schedule: Schedule, action: Action) -> _Messages:
    producer = action.stage - 1 if action.kind == Pass.FORWARD else action.stage + 1
    return schedule.between_ranks(Message(action.kind, producer, action.microbatch))
