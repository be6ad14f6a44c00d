"""What the tests run in other processes, which have to be able to import it."""

import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from pipesim.graph.tasks import Kind, Task
from pipesim.runtime.devices import Grid
from pipesim.runtime.messages.mpi import MpiTransport
from pipesim.runtime.messages.transport import Collective, Tag
from pipesim.runtime.precision import bfloat16

GRID = Grid(pp=3)
OPERATIONS = ("all_reduce", "all_max", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
# The group is out of order, and one process is not in it.
CALLS = [
    (Collective(operation, (GRID.devices[2], GRID.devices[0]), "reduce"), dtype)
    for operation in OPERATIONS
    for dtype in (np.float64, np.float16, bfloat16, np.int64)
]


def array_of(device, dtype):
    return (10 * np.random.default_rng(device.rank).normal(size=(4, 3))).astype(dtype)


def exchange(transport):
    (me,) = transport.local_devices(GRID)
    after, before = (GRID.devices[(me.rank + step) % 3] for step in (1, -1))
    for microbatch in range(3):
        message = np.full((300, 200), 10 * me.rank + microbatch, bfloat16)
        transport.send(me, after, Tag("activation", 0, microbatch), message)
        message[:] = -1
    received = [transport.receive(before, me, Tag("activation", 0, n)) for n in (2, 0, 1)]
    calls = [(call, dtype) for call, dtype in CALLS if me in call.group]
    return received, [transport.collective(c, [array_of(me, dtype)])[0] for c, dtype in calls]


def fail(how, transport):
    """Process 1 fails in its task, and process 0 waits for it."""
    (me,) = transport.local_devices(Grid(pp=2))
    with transport.running(me, Task(Kind.BACKWARD, me.rank, 3, me.rank)):
        if me.rank == 1 and how == "raise":
            raise ZeroDivisionError("no luck")
        if me.rank == 1 and how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if me.rank == 1 and how == "sleep":
            time.sleep(100)
        transport.receive(me._replace(rank=1 - me.rank), me, Tag("gradient", 0, 3))


def sockets_of_job(first_outsider):
    """Those that this process and its ancestors below that one have open."""
    pid, links = os.getpid(), []
    while pid != first_outsider:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                links.append(os.readlink(descriptor))
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return [link for link in links if link.startswith("socket:")]


def exchange_and_list_sockets(first_outsider, transport):
    return exchange(transport), sockets_of_job(first_outsider) if sys.platform == "linux" else []


if __name__ == "__main__":  # under mpiexec
    mpi = MpiTransport(timeout_s=60)
    Path(sys.argv[1], str(mpi.process)).write_bytes(pickle.dumps(exchange(mpi)))
    mpi.barrier()
