"""The MPI transport of a launched process, which also posts its state and times its tasks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from pipesim.graph.tasks import Task
from pipesim.runtime.devices import Device, Grid
from pipesim.runtime.mpi import MpiTransport
from pipesim.runtime.processes.board import Board, State

T = TypeVar("T")


class Span(NamedTuple):
    """A task on the machine's monotonic clock, which all its processes share."""

    task: Task
    end_s: float
    waited_s: float  # for other processes


class WatchedTransport(MpiTransport):
    def __init__(self, board: Board, timeout_s: float) -> None:
        super().__init__(timeout_s=timeout_s)
        self.spans: list[Span] = []
        self._board, self._me = board, self.process
        self._waited_s = 0.0
        board.post(self._me, state=State.WORKING)

    def local_devices(self, grid: Grid) -> Sequence[Device]:
        devices = super().local_devices(grid)
        self._board.post(self._me, device=str(devices[0]))
        return devices

    @contextmanager
    def running(self, device: Device, task: Task) -> Iterator[None]:
        self._board.post(self._me, task=str(task))
        self._waited_s = 0.0
        yield
        self.spans.append(Span(task, time.monotonic(), self._waited_s))
        self._board.post(self._me, task="")

    def _wait(self, poll: Callable[[], T], what: str) -> T:
        if outcome := poll():
            return outcome

        def watched_poll() -> T:
            self._board.poll(self._me)
            return poll()

        self._board.post(self._me, awaited=what, state=State.WAITING)
        start_s = time.monotonic()
        outcome = super()._wait(watched_poll, what)
        self._waited_s += time.monotonic() - start_s
        self._board.post(self._me, state=State.WORKING)
        return outcome
