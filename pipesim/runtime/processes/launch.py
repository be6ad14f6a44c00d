"""Runs a function on local MPI processes, and watches them from outside."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pipesim.errors import InputError
from pipesim.runtime.processes.board import Board, State, Status
from pipesim.runtime.processes.mpiexec import mpiexec_command
from pipesim.runtime.processes.watched import WatchedTransport

T = TypeVar("T")
TIMEOUT_S = 60.0
_LAUNCH_TIMEOUT_S = 60.0  # at least; importing numpy many times over can be slow
_LOOK_EVERY_S = 0.1
_GRACE_S = 5.0


class ProcessFailure(RuntimeError):
    """A process died or hung. The message names it."""


def run_processes(
    function: Callable[[WatchedTransport], T], processes: int, timeout_s: float = TIMEOUT_S
) -> list[T]:
    """Each process's result. The job ends when one dies, or none moves on for `timeout_s`.

    The function and its results are pickled, through a folder that only this user can read.
    """
    command, environment = mpiexec_command(processes)
    with tempfile.TemporaryDirectory(prefix="pipesim-") as name:
        folder = Path(name)
        # The processes' own limit ends them even if this one is killed.
        own_limit_s = 2 * max(timeout_s, _LAUNCH_TIMEOUT_S)
        (folder / "job").write_bytes(pickle.dumps((function, own_limit_s)))
        board = Board(folder, processes)
        with (folder / "log").open("wb") as log:
            job = subprocess.Popen(
                [*command, sys.executable, "-P", "-m", "pipesim.runtime.processes.worker", name],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            _watch(job, board, folder, timeout_s)
        finally:
            _end(job, board)
        return [pickle.loads((folder / f"result-{n}").read_bytes()) for n in range(processes)]


def _watch(job: subprocess.Popen[bytes], board: Board, folder: Path, timeout_s: float) -> None:
    moves, moved_at_s = 0, time.monotonic()
    while True:
        with suppress(subprocess.TimeoutExpired):
            job.wait(_LOOK_EVERY_S)
        statuses = board.read()
        if dead := [s for s in statuses if s.exited_at_s and s.state != State.DONE]:
            raise _death(min(dead, key=lambda status: status.exited_at_s), folder)
        if job.returncode is not None:
            if all(status.state == State.DONE for status in statuses):
                return
            raise ProcessFailure(
                f"mpiexec ended with status {job.returncode}: {_last_words(folder)}"
            )
        if (total := sum(status.moves for status in statuses)) != moves:
            moves, moved_at_s = total, time.monotonic()
        is_launching = any(status.state == State.LAUNCHING for status in statuses)
        limit_s = max(timeout_s, is_launching * _LAUNCH_TIMEOUT_S)
        if time.monotonic() - moved_at_s > limit_s:
            time.sleep(3 * _LOOK_EVERY_S)
            raise ProcessFailure(_hang(statuses, board.read(), limit_s))


def _death(status: Status, folder: Path) -> Exception:
    if (file := folder / f"failure-{status.process}").exists():
        failure = pickle.loads(file.read_bytes())
        if isinstance(failure, InputError):
            return failure
        return ProcessFailure(f"{status.name} failed {status.place}: {failure}")
    if status.exit_code >= 0:
        how = f"it exited with status {status.exit_code}. {_last_words(folder)}".strip()
    elif status.exit_code == -signal.SIGKILL:
        how = "it was killed (SIGKILL), perhaps for lack of memory"
    else:
        how = f"signal {-status.exit_code} ({signal.strsignal(-status.exit_code)})"
    return ProcessFailure(f"{status.name} died {status.place}: {how}")


def _hang(before: list[Status], after: list[Status], limit_s: float) -> str:
    """A process that still polls is only waiting for another."""
    running = [
        (old, new) for old, new in zip(before, after, strict=True) if new.state != State.DONE
    ]
    if stuck := [new for old, new in running if new.polls == old.polls]:
        culprits = "; ".join(f"{status.name} hangs {status.place}" for status in stuck)
        return f"{culprits}: nothing has moved for {limit_s:g} s"
    waits = "; ".join(f"{new.name} waits for {new.awaited}" for _, new in running)
    return f"all processes have waited for {limit_s:g} s: {waits or 'MPI does not shut down'}"


def _last_words(folder: Path) -> str:
    lines = (folder / "log").read_text(errors="replace").splitlines()
    return " ".join(line.strip() for line in lines if line.strip("- "))[:600]


def _end(job: subprocess.Popen[bytes], board: Board) -> None:
    if job.poll() is not None:
        return
    for status in board.read():  # mpiexec would ask politely, and a frozen process cannot answer
        if status.pid and not status.exited_at_s:
            with suppress(ProcessLookupError):
                os.kill(status.pid, signal.SIGKILL)
    job.terminate()
    try:
        job.wait(_GRACE_S)
    except subprocess.TimeoutExpired:
        job.kill()
        job.wait()
