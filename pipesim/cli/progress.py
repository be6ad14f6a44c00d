"""How far a long command has got, on standard error."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pipesim.cli.console import console

LOG_INTERVAL_S = 10


@contextmanager
def progress(title: str, unit: str, at_once: bool = True) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line now and then in a log: unless `at_once`, after a while."""
    from rich.progress import MofNCompleteColumn, Progress

    screen = console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Without a refresh thread, since workers are forked from this process.
    bar = Progress(*columns, console=screen, transient=True, auto_refresh=False)
    task, interval_s = bar.add_task(title), 0.1 if screen.is_terminal else LOG_INTERVAL_S
    due = time.monotonic() + interval_s * (not at_once and not screen.is_terminal)

    def show(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due or (done == total and at_once):
            due = time.monotonic() + interval_s
            if screen.is_terminal:
                bar.start()
                bar.update(task, completed=done, total=total, refresh=True)
            else:
                screen.print(f"{done:,} of {total:,} {unit}")

    try:
        yield show
    finally:
        if screen.is_terminal:
            bar.stop()
