"""Runs a function on several processes, and watches them from outside."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from pipesim.errors import InputError
from pipesim.runtime.processes.board import Board, State, Status
from pipesim.runtime.processes.mailbox import MailboxTransport

T = TypeVar("T")
TIMEOUT_S = 60.0
_LAUNCH_TIMEOUT_S = 60.0  # at least; importing numpy many times over can be slow
_LOOK_EVERY_S = 0.1
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
# glibc otherwise hands freed arrays back to the system, and a task's time then depends on how many
# fresh pages it touches, which differs between schedules. Accelerators' allocators cache likewise.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class ProcessFailure(RuntimeError):
    """A process died or hung. The message names it."""


def run_processes(
    function: Callable[[MailboxTransport], T], processes: int, timeout_s: float = TIMEOUT_S
) -> list[T]:
    """Each process's result. The job ends when one dies, or none moves on for `timeout_s`.

    The function and its results are pickled, through a folder that only this user can read.
    """
    with tempfile.TemporaryDirectory(prefix="pipesim-") as name:
        folder = Path(name)
        # The processes' own limit ends them even if this one is killed.
        own_limit_s = 2 * max(timeout_s, _LAUNCH_TIMEOUT_S)
        (folder / "job").write_bytes(pickle.dumps((function, own_limit_s)))
        board = Board(folder, processes)
        with ExitStack() as started:
            jobs = []
            for process in range(processes):
                jobs.append(started.enter_context(_start(folder, process)))
                started.callback(jobs[-1].kill)
            _watch(jobs, board, folder, timeout_s)
        return [pickle.loads((folder / f"result-{n}").read_bytes()) for n in range(processes)]


def _start(folder: Path, process: int) -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    worker = [sys.executable, "-P", "-m", "pipesim.runtime.processes.worker"]
    with (folder / f"log-{process}").open("wb") as log:
        return subprocess.Popen(
            [*worker, str(folder), str(process)],
            env=_KEEP_FREED_MEMORY | os.environ | _ONE_THREAD | {"PYTHONPATH": search_path},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _watch(
    jobs: list[subprocess.Popen[bytes]], board: Board, folder: Path, timeout_s: float
) -> None:
    moves, moved_at_s = 0, time.monotonic()
    while True:
        time.sleep(_LOOK_EVERY_S)
        exit_codes, statuses = [job.poll() for job in jobs], board.read()
        if all(status.state == State.DONE for status in statuses):
            return
        for status, exit_code in zip(statuses, exit_codes, strict=True):
            if exit_code is not None and status.state != State.DONE:
                raise _death(status, exit_code, folder)
        if (total := sum(status.moves for status in statuses)) != moves:
            moves, moved_at_s = total, time.monotonic()
        is_launching = any(status.state == State.LAUNCHING for status in statuses)
        limit_s = max(timeout_s, is_launching * _LAUNCH_TIMEOUT_S)
        if time.monotonic() - moved_at_s > limit_s:
            time.sleep(3 * _LOOK_EVERY_S)
            raise ProcessFailure(_hang(statuses, board.read(), limit_s))


def _death(status: Status, exit_code: int, folder: Path) -> Exception:
    if (file := folder / f"failure-{status.process}").exists():
        failure = pickle.loads(file.read_bytes())
        if isinstance(failure, InputError):
            return failure
        return ProcessFailure(f"{status.name} failed {status.place}: {failure}")
    if exit_code >= 0:
        last_words = (folder / f"log-{status.process}").read_text(errors="replace")[-600:]
        how = " ".join([f"it exited with status {exit_code}.", *last_words.split()])
    elif exit_code == -signal.SIGKILL:
        how = "it was killed (SIGKILL), perhaps for lack of memory"
    else:
        how = f"signal {-exit_code} ({signal.strsignal(-exit_code)})"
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
    return f"all processes have waited for {limit_s:g} s: {waits}"
