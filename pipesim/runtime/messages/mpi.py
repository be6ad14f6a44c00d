"""The transport for one process per device, under `mpiexec`."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pipesim.errors import InputError
from pipesim.runtime.devices import Device, Grid
from pipesim.runtime.messages.transport import Collective, Tag, Transport
from pipesim.runtime.messages.waiting import wait_for
from pipesim.runtime.precision import Array, like, wide

T = TypeVar("T")
_MESSAGE, _GREETING, _CREATION = range(3)  # MPI tags
_INSTALL_ADVICE = (
    'install the mpi extra (pip install ".[mpi]") and an MPI library, such as '
    "`apt install openmpi-bin`, `brew install open-mpi` or `pip install mpich`"
)


class MpiTransport(Transport):
    """Process i of the communicator, by default the world, runs device i of the grid.

    All processes create it together. A wait of more than `timeout_s` raises TimeoutError.
    """

    def __init__(self, communicator: Any = None, *, timeout_s: float = 600.0) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise InputError(f"MPI cannot be loaded; {_INSTALL_ADVICE}") from error
        self._mpi: Any = MPI
        self._world: Any = (MPI.COMM_WORLD if communicator is None else communicator).Dup()
        self._timeout_s = timeout_s
        self._process_of: dict[Device, int] = {}
        self._communicators: dict[tuple[int, ...], Any] = {}
        self._sending: list[Any] = []
        self._early: dict[tuple[int, Tag], deque[Array]] = defaultdict(deque)

    @property
    def process(self) -> int:
        return int(self._world.Get_rank())

    def local_devices(self, grid: Grid) -> Sequence[Device]:
        devices = grid.devices
        if (size := self._world.Get_size()) != len(devices):
            raise InputError(
                f"pp {grid.pp} × dp {grid.dp} × tp {grid.tp} needs {len(devices)} processes, but "
                f"there are {size}; start it with mpiexec -n {len(devices)}"
            )
        self._process_of = {device: process for process, device in enumerate(devices)}
        return [devices[self.process]]

    def send(self, source: Device, target: Device, tag: Tag, array: Array) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending.append(self._world.isend((tag, array), self._process_of[target], _MESSAGE))

    def receive(self, source: Device, target: Device, tag: Tag) -> Array:
        sender = self._process_of[source]
        probe = partial(self._world.improbe, sender, _MESSAGE)
        while not self._early.get((sender, tag)):
            what = f"the {tag.purpose} of micro-batch {tag.microbatch} from process {sender}"
            # A probe that finds nothing takes in what has come, and only the next one sees it.
            arrived_tag, array = self._wait(lambda: probe() or probe(), what).recv()
            self._early[sender, arrived_tag].append(array)
        return np.asarray(self._early[sender, tag].popleft(), order="C")

    def collective(self, call: Collective, arrays: Sequence[Array]) -> Sequence[Array]:
        members = tuple(self._process_of[device] for device in call.group)
        what = f"the {call.operation} ({call.purpose}) of processes {', '.join(map(str, members))}"
        group = self._join(members, what)
        array = np.asarray(arrays[0], order="C")
        if call.operation == "broadcast":
            result = array.copy()
            group.Bcast(_raw(result))
        elif call.operation == "all_gather":
            result = np.empty((len(members) * len(array), *array.shape[1:]), array.dtype)
            group.Allgather(_raw(array), _raw(result))
        elif call.operation == "all_to_all":
            result = np.empty_like(array)
            group.Alltoall(_raw(array), _raw(result))
        else:
            result = like(self._reduce(group, call, wide(array)), array)  # MPI has no 16-bit sums
        return [result]

    def barrier(self) -> None:
        """Returns once every process has called it and this one's messages have left."""
        self._wait(self._world.Ibarrier().Test, "the other processes")
        self._wait(lambda: self._mpi.Request.Testall(self._sending), "its messages to be received")

    def _reduce(self, group: Any, call: Collective, array: Array) -> Array:
        if call.operation == "reduce_scatter":
            result = np.empty((len(array) // len(call.group), *array.shape[1:]), array.dtype)
            group.Reduce_scatter_block(array, result)
        else:
            result = np.empty_like(array)
            operation = self._mpi.MAX if call.operation == "all_max" else self._mpi.SUM
            group.Allreduce(array, result, operation)
        return result

    def _join(self, members: tuple[int, ...], what: str) -> Any:
        """The group's communicator, once all members are here: the call then cannot block long."""
        if members not in self._communicators:
            others = [member for member in members if member != self.process]
            greetings = [self._world.Isend(b"", other, tag=_GREETING) for other in others]
            greetings += [self._world.Irecv(bytearray(), other, tag=_GREETING) for other in others]
            self._wait(lambda: self._mpi.Request.Testall(greetings), what)
            self._communicators[members] = self._world.Create_group(
                self._world.group.Incl(members), _CREATION
            )
        self._wait(self._communicators[members].Ibarrier().Test, what)
        return self._communicators[members]

    def _wait(self, poll: Callable[[], T], what: str) -> T:
        return wait_for(poll, what, self.process, self._timeout_s)  # MPI's own waits spin


def _raw(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
