import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from pipesim.runtime.messages.transport import InProcessTransport
from pipesim.runtime.processes.board import Board, State
from pipesim.runtime.processes.launch import ProcessFailure, _hang, run_processes

SECOND = r"process 1 \(rank 1, replica 0, tensor shard 0\)"


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("process_jobs")


def test_local_processes_exchange_as_one_process_does_and_open_no_socket(jobs):
    outcomes = run_processes(partial(jobs.exchange_and_list_sockets, os.getpid()), 3)
    assert [sockets for _, sockets in outcomes] == [[]] * 3
    assert_as_in_one_process(jobs, [result for result, _ in outcomes])


@pytest.mark.skipif(
    not (shutil.which("mpiexec") and importlib.util.find_spec("mpi4py")), reason="needs MPI"
)
def test_mpi_exchanges_as_one_process_does(jobs, tmp_path):
    open_mpi = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_plm": "isolated",
        "OMPI_MCA_oob_tcp_if_include": "127.0.0.1/8",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    command = ["mpiexec", "-n", "3", sys.executable, "-m", "mpi4py", jobs.__file__, tmp_path]
    subprocess.run(command, env=os.environ | open_mpi, check=True, timeout=200)
    results = [pickle.loads((tmp_path / str(process)).read_bytes()) for process in range(3)]
    assert_as_in_one_process(jobs, results)


def assert_as_in_one_process(jobs, results):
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
