"""A file that all processes of a job map, where each posts what it is doing.

It can still be read after a process has frozen or died.
"""

from __future__ import annotations

from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

_ENTRY = np.dtype(
    [
        ("state", "i8"),
        ("moves", "i8"),  # changes of state, so it stands still in a hang
        ("polls", "i8"),  # moves while it waits, so it stands still only in a frozen process
        ("device", "S64"),
        ("task", "S64"),
        ("awaited", "S160"),
    ]
)


class State(IntEnum):
    LAUNCHING = 0
    WORKING = 1
    WAITING = 2
    DONE = 3


class Status(NamedTuple):
    process: int
    state: State
    moves: int
    polls: int
    device: str
    task: str
    awaited: str

    @property
    def name(self) -> str:
        return f"process {self.process}" + (f" ({self.device})" if self.device else "")

    @property
    def place(self) -> str:
        if self.state == State.WAITING:
            return f"while waiting for {self.awaited}"
        if self.state == State.LAUNCHING:
            return "while starting"
        return f"in task {self.task}" if self.task else "between tasks"


class Board:
    def __init__(self, folder: Path, processes: int | None = None) -> None:
        """With `processes` it creates the board, and without it opens it."""
        mapped = np.memmap(folder / "board", _ENTRY, "w+" if processes else "r+", shape=processes)
        self._entries = np.asarray(mapped)

    def __len__(self) -> int:
        return len(self._entries)

    def post(self, process: int, **fields: float | str) -> None:
        for field, value in fields.items():
            self._entries[field][process] = value.encode() if isinstance(value, str) else value
        self._entries["moves"][process] += 1

    def poll(self, process: int) -> None:
        self._entries["polls"][process] += 1

    def read(self) -> list[Status]:
        statuses = []
        for process, (state, *numbers, device, task, awaited) in enumerate(self._entries.tolist()):
            texts = (text.decode(errors="replace") for text in (device, task, awaited))
            statuses.append(Status._make((process, State(state), *numbers, *texts)))
        return statuses
