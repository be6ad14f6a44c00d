"""Runs a function on many inputs: here, on the local cores, or on a Dask cluster."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

from pipesim.errors import InputError, shown

CONNECT_TIMEOUT_S = 10
In = TypeVar("In")
Out = TypeVar("Out")


def as_finished(
    function: Callable[[In], Out], inputs: Mapping[str, In], workers: int | None, dask: str | None
) -> Iterator[tuple[str, Out]]:
    """Each input's key and output, in the order in which they finish."""
    workers = min(workers or local_cores(), len(inputs))
    if not inputs or (workers == 1 and not dask):
        yield from ((key, function(value)) for key, value in inputs.items())
        return
    with _dask_executor(dask) if dask else _process_executor(workers) as executor:
        keys = {executor.submit(function, value): key for key, value in inputs.items()}
        for future in as_completed(keys):
            yield keys[future], future.result()


@contextmanager
def meanwhile(function: Callable[[In], Out], value: In) -> Iterator[Callable[[], Out]]:
    """Start the call on another core, and yield a function that waits for its result.

    Where there is no other core, or no process can be had, that function makes the call itself.
    """
    with ExitStack() as stack:
        future = None
        if local_cores() > 1:
            with suppress(OSError, NotImplementedError):
                # Pickled here, since the executor's thread would race with the caller's use of it.
                call = pickle.dumps(partial(function, value))
                future = stack.enter_context(_process_executor(1)).submit(_call_pickled, call)

        def result() -> Out:
            with suppress(BrokenExecutor):
                if future:
                    return cast("Out", future.result())
            return function(value)

        yield result


def _call_pickled(call: bytes) -> Any:
    return pickle.loads(call)()


def local_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # a container may be given fewer than the machine has
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def _process_executor(workers: int) -> Iterator[Executor]:
    executor = ProcessPoolExecutor(workers, initializer=end_with_parent)
    try:
        yield executor
    except BrokenExecutor:
        problem = "a worker was ended, perhaps for lack of memory; run again with fewer to resume"
        raise InputError(problem, key="--workers") from None
    finally:
        executor.shutdown(cancel_futures=True)


def end_with_parent() -> None:
    """Leave no traceback on Ctrl-C, and no orphan if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        problem = 'needs Dask; install it with pip install ".[dask]" in pipesim\'s folder'
        raise InputError(problem, key="--dask") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError):
        problem = (
            f"no Dask scheduler answers at {shown(address)}; start one with `dask scheduler` "
            "and give its address, such as tcp://127.0.0.1:8786"
        )
        raise InputError(problem, key="--dask") from None
    with client:
        yield client.get_executor(pure=False)
