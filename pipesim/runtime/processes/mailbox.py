"""The transport between the processes of one machine, which also times their tasks.

A message is a file in a folder that only this user can read. So nothing listens on a socket, and
a send never waits for its receiver.
"""

from __future__ import annotations

import pickle
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pipesim.graph.tasks import Task
from pipesim.runtime.devices import Device, Grid
from pipesim.runtime.messages.transport import Collective, Tag, results_of
from pipesim.runtime.messages.waiting import wait_for
from pipesim.runtime.precision import Array
from pipesim.runtime.processes.board import Board, State


class Span(NamedTuple):
    """A task on the machine's monotonic clock, which all its processes share."""

    task: Task
    end_s: float
    waited_s: float  # for other processes


class MailboxTransport:
    """Process i runs device i of the grid, and posts what it is doing on the board."""

    def __init__(self, folder: Path, process: int, timeout_s: float) -> None:
        self.spans: list[Span] = []
        self._folder, self._me, self._timeout_s = folder, process, timeout_s
        self._board = Board(folder)
        self._process_of: dict[Device, int] = {}
        self._passed: Counter[str] = Counter()  # messages so far, by address
        self._waited_s = 0.0
        self._board.post(process, state=State.WORKING)

    def local_devices(self, grid: Grid) -> Sequence[Device]:
        self._process_of = {device: process for process, device in enumerate(grid.devices)}
        device = grid.devices[self._me]
        self._board.post(self._me, device=str(device))
        return [device]

    def send(self, source: Device, target: Device, tag: Tag, array: Array) -> None:
        self._put(self._process_of[target], tag, array)

    def receive(self, source: Device, target: Device, tag: Tag) -> Array:
        sender = self._process_of[source]
        what = f"the {tag.purpose} of micro-batch {tag.microbatch} from process {sender}"
        array: Array = self._take(sender, tag, what)
        return array

    def collective(self, call: Collective, arrays: Sequence[Array]) -> Sequence[Array]:
        members = [self._process_of[device] for device in call.group]
        what = f"the {call.operation} ({call.purpose}) of processes {', '.join(map(str, members))}"
        results = results_of(call.operation, self._share(members, arrays[0], what))
        return [results[members.index(self._me)]]

    def barrier(self) -> None:
        self._share(range(len(self._board)), None, "the other processes")

    @contextmanager
    def running(self, device: Device, task: Task) -> Iterator[None]:
        self._board.post(self._me, task=str(task))
        self._waited_s = 0.0
        yield
        self.spans.append(Span(task, time.monotonic(), self._waited_s))
        self._board.post(self._me, task="")

    def _share(self, members: Sequence[int], value: Any, what: str) -> list[Any]:
        """Every member's value. Two processes meet their common collectives in the same order."""
        for member in members:
            if member != self._me:
                self._put(member, (), value)
        return [value if one == self._me else self._take(one, (), what) for one in members]

    def _next_file(self, *parts: object) -> Path:
        address = "-".join(map(str, parts))
        self._passed[address] += 1
        return self._folder / f"{address}-{self._passed[address]}"

    def _put(self, target: int, tag: Sequence[object], value: Any) -> None:
        unfinished = self._folder / f"writing-{self._me}"
        unfinished.write_bytes(pickle.dumps(value))
        unfinished.rename(self._next_file(self._me, target, *tag))

    def _take(self, sender: int, tag: Sequence[object], what: str) -> Any:
        file = self._next_file(sender, self._me, *tag)

        def has_come() -> bool:
            self._board.poll(self._me)
            return file.exists()

        if not has_come():
            self._board.post(self._me, awaited=what, state=State.WAITING)
            start_s = time.monotonic()
            wait_for(has_come, what, self._me, self._timeout_s)
            self._waited_s += time.monotonic() - start_s
            self._board.post(self._me, state=State.WORKING)
        value = pickle.loads(file.read_bytes())
        file.unlink()
        return value
