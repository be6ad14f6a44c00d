"""Runs twins on one process per device, and compares them with the same run in one process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pipesim.errors import ScenarioError
from pipesim.runtime.execution import Execution
from pipesim.runtime.processes.launch import TIMEOUT_S, run_processes
from pipesim.runtime.processes.mailbox import MailboxTransport
from pipesim.verification import checks
from pipesim.verification.twin import Twin

MAX_PROCESSES = 64  # each is a Python interpreter of about 100 MB


@dataclass(frozen=True)
class ProcessCheck:
    """The errors are the largest over the parameters, and over the loss."""

    label: str
    twin: Twin
    one_process_error: float
    full_batch_error: float

    @property
    def passed(self) -> bool:
        return max(self.one_process_error, self.full_batch_error) <= self.twin.tolerance


def processes_of(twin: Twin) -> int:
    return twin.schedule.ranks * twin.work.rank_devices


def check_processes(
    twins: Sequence[tuple[str, Twin]], timeout_s: float = TIMEOUT_S
) -> tuple[ProcessCheck, ...]:
    """The labelled twins, which must have equally many devices, all run in one job."""
    first = twins[0][1]
    if (processes := processes_of(first)) > MAX_PROCESSES:
        most = MAX_PROCESSES * first.schedule.ranks // processes
        problem = f"needs {processes} processes, and the limit is {MAX_PROCESSES}"
        raise ScenarioError(f"{problem}; use at most {most}", key="parallel.pp")
    job = partial(_execute_all, [twin for _, twin in twins])
    by_twin = zip(*run_processes(job, processes, timeout_s), strict=True)
    return tuple(_check(*twin, parts) for twin, parts in zip(twins, by_twin, strict=True))


def _execute_all(twins: Sequence[Twin], transport: MailboxTransport) -> list[Execution]:
    executions = []
    for twin in twins:
        executions.append(checks.execute(twin, transport=transport))
        transport.barrier()
    return executions


def _check(label: str, twin: Twin, parts: Sequence[Execution]) -> ProcessCheck:
    alone = checks.execute(twin)
    reports = {device: report for part in parts for device, report in part.reports.items()}
    together = replace(alone, reports=reports)
    errors: list[float] = []
    for device, report in alone.reports.items():  # every copy and shard, not just one of each
        expected, actual = (
            {name: piece.array for name, piece in one.gradients.items() if piece.array.size}
            for one in (report, reports[device])
        )
        errors += checks.relative_errors(actual, expected).values() if expected else ()
    assert together.loss is not None and alone.loss is not None
    errors += checks.relative_errors({"loss": together.loss}, {"loss": alone.loss}).values()
    unsplit = checks.relative_errors(together.gradients, checks.Unsplit(twin).step().gradients)
    return ProcessCheck(label, twin, max(errors), max(unsplit.values()))
