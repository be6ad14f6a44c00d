import importlib
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from pipesim.runtime.processes import mpiexec
from pipesim.runtime.processes.board import Board, State
from pipesim.runtime.processes.launch import ProcessFailure, _hang, run_processes
from pipesim.runtime.transport import InProcessTransport

pytestmark = pytest.mark.skipif(not mpiexec.find_mpiexec(), reason="needs mpi4py and mpiexec")
SECOND = r"process 1 \(rank 1, replica 0, tensor shard 0\)"


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("mpi_jobs")


def test_messages_and_collectives_equal_those_of_one_process(jobs):
    results = run_processes(jobs.exchange, 3)
    for process, (received, _) in enumerate(results):
        values = [np.unique(message).tolist() for message in received]
        assert values == [[10 * ((process - 1) % 3) + microbatch] for microbatch in (2, 0, 1)]
    for number, (call, dtype) in enumerate(jobs.CALLS):
        arrays = [jobs.array_of(device, dtype) for device in call.group]
        expected = InProcessTransport().collective(call, arrays)
        for device, array in zip(call.group, expected, strict=True):
            np.testing.assert_array_equal(results[device.rank][1][number], array, strict=True)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", f"^{SECOND} failed in task 1B3: ZeroDivisionError: no luck"),
        ("kill", f"^{SECOND} died in task 1B3: it was killed"),
        ("sleep", f"^{SECOND} hangs in task 1B3: nothing"),
    ],
)
def test_the_process_that_fails_is_named(jobs, how, message):
    timeout_s = 60 if how in ("raise", "kill") else 1
    with pytest.raises(ProcessFailure, match=message):
        run_processes(partial(jobs.fail, how), 2, timeout_s)


def test_of_waiting_processes_only_one_that_stopped_polling_is_blamed(tmp_path):
    board = Board(tmp_path, 2)
    for process in range(2):
        board.post(process, state=State.WAITING, awaited=f"process {1 - process}")
    before = board.read()
    board.poll(0)
    assert _hang(before, board.read(), 5).startswith("process 1 hangs while waiting for process 0:")
    board.poll(1)
    assert _hang(before, board.read(), 5).startswith("all processes have waited for 5 s: process 0")


@pytest.mark.parametrize("user", [0, 1000])
def test_only_root_asks_to_run_as_root(monkeypatch, user):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(mpiexec, "_version", lambda _: "mpiexec (OpenRTE) 4.1.4")
    assert ("--allow-run-as-root" in mpiexec.mpiexec_command(2)[0]) == (user == 0)
