"""Times steps on one process per rank, task by task."""

from __future__ import annotations

import gc
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pipesim import nn
from pipesim.graph.tasks import Task
from pipesim.runtime.processes.launch import run_processes
from pipesim.runtime.processes.mailbox import MailboxTransport, Span
from pipesim.verification.twin import Twin

WARM_UP_ROUNDS = 1


class TimedTask(NamedTuple):
    """Seconds from the start of the step. A task starts when its rank is free and has its input."""

    task: Task
    start_s: float
    end_s: float
    waited_s: float = 0.0  # for its input


@dataclass(frozen=True)
class TimedStep:
    seconds: float  # from the first rank's call of the step to the last rank's return
    tasks: tuple[TimedTask, ...]
    core_share: float = 1.0  # processor time over the time in tasks


class _RankStep(NamedTuple):
    start_s: float
    end_s: float
    spans: list[Span]
    processor_s: float = 0.0


def time_steps(twins: Sequence[Twin], repeats: int, timeout_s: float) -> list[list[TimedStep]]:
    """Each twin's repeats. The twins take turns, so a drift in the machine's speed hits all."""
    job = partial(_run_rounds, twins, repeats)
    by_rank = run_processes(job, twins[0].schedule.ranks, timeout_s)
    return [
        [_merged(ranks) for ranks in zip(*of_twin, strict=True)]
        for of_twin in zip(*by_rank, strict=True)
    ]


def _run_rounds(
    twins: Sequence[Twin], repeats: int, transport: MailboxTransport
) -> list[list[_RankStep]]:
    keep_weights = partial(nn.SGD, learning_rate=0.0)  # every repeat does the same arithmetic
    steps = [twin.step(keep_weights, transport=transport) for twin in twins]
    records: list[list[_RankStep]] = [[] for _ in twins]
    for _ in range(WARM_UP_ROUNDS + repeats):
        for twin, step, record in zip(twins, steps, records, strict=True):
            gc.collect()
            gc.freeze()  # or a full collection would fall into some task
            transport.spans = []
            transport.barrier()
            transport.barrier()  # the wait for this one is short, so all leave it together
            start_s, used_s = time.monotonic(), time.process_time()
            step(twin.tokens, twin.labels)
            end_s, used_s = time.monotonic(), time.process_time() - used_s
            record.append(_RankStep(start_s, end_s, transport.spans, used_s))
    return [record[WARM_UP_ROUNDS:] for record in records]


def _merged(ranks: Sequence[_RankStep]) -> TimedStep:
    """The bookkeeping between two tasks counts as part of the second."""
    origin_s = min(rank.start_s for rank in ranks)
    tasks = []
    for rank in ranks:
        free_s = rank.start_s
        for task, end_s, waited_s in rank.spans:
            start_s = free_s + waited_s
            tasks.append(TimedTask(task, start_s - origin_s, end_s - origin_s, waited_s))
            free_s = end_s
    share = sum(rank.processor_s for rank in ranks) / sum(t.end_s - t.start_s for t in tasks)
    return TimedStep(max(rank.end_s for rank in ranks) - origin_s, tuple(tasks), share)
