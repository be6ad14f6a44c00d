"""Lets each device's program be written once, whether it has a process to itself or not.

A program is a coroutine that awaits its collectives. `Lockstep` parks it there until the group's
other local members have arrived, and then calls the transport. With one device to a process that
is at once. There is no event loop and no thread, so the order of all arithmetic is fixed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pipesim.runtime.devices import Device
from pipesim.runtime.messages.transport import Collective, Operation, Purpose, Transport
from pipesim.runtime.precision import Array, like, wide

T = TypeVar("T")
Program = Coroutine[Any, Any, T]


class _Request(NamedTuple):
    call: Collective
    array: Array

    def __await__(self) -> Generator[_Request, Array, Array]:
        return (yield self)


@dataclass(frozen=True)
class Group:
    """One device's handle on a group. Alone in it, the device gets its own array back."""

    members: tuple[Device, ...] = (Device(),)
    index: int = 0
    sums_in_fp32: bool = False
    record: Callable[[Collective, int], None] | None = None

    def __len__(self) -> int:
        return len(self.members)

    async def all_reduce(self, array: Array, purpose: Purpose) -> Array:
        return await self._sum("all_reduce", array, purpose)

    async def all_max(self, array: Array, purpose: Purpose) -> Array:
        return await self._call("all_max", array, purpose)

    async def broadcast(self, array: Array, purpose: Purpose) -> Array:
        return await self._call("broadcast", array, purpose)

    async def all_to_all(self, array: Array, purpose: Purpose) -> Array:
        """Block i of axis 0 goes to member i, and comes from it."""
        return await self._call("all_to_all", array, purpose)

    async def all_gather(self, array: Array, purpose: Purpose, axis: int = 0) -> Array:
        gathered = await self._call("all_gather", array.swapaxes(0, axis), purpose)
        return np.ascontiguousarray(gathered.swapaxes(0, axis))

    async def reduce_scatter(self, array: Array, purpose: Purpose, axis: int = 0) -> Array:
        block = await self._sum("reduce_scatter", array.swapaxes(0, axis), purpose)
        return np.ascontiguousarray(block.swapaxes(0, axis))

    async def _sum(self, operation: Operation, array: Array, purpose: Purpose) -> Array:
        if not self.sums_in_fp32:
            return await self._call(operation, array, purpose)
        return like(await self._call(operation, wide(array), purpose), array)

    async def _call(self, operation: Operation, array: Array, purpose: Purpose) -> Array:
        if len(self) == 1:
            return array
        call = Collective(operation, self.members, purpose)
        result: Array = await _Request(call, np.ascontiguousarray(array))
        if self.record:
            self.record(call, max(array.nbytes, result.nbytes))
        return result.reshape(array.shape) if array.ndim == 0 else result


def run_alone(program: Program[T]) -> T:
    """The result of a program whose groups all have one member."""
    try:
        program.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    raise RuntimeError("a program that runs alone waited for other devices")


class Lockstep:
    """Runs each device's programs in the order in which they were submitted."""

    def __init__(self, transport: Transport, devices: Iterable[Device]) -> None:
        self._transport = transport
        self._queues: dict[Device, deque[Program[None]]] = {device: deque() for device in devices}
        self._arrived: dict[Collective, dict[Device, Array]] = {}

    def submit(self, device: Device, program: Program[None]) -> None:
        """Run the program, and those that it releases, as far as they can go."""
        self._queues[device].append(program)
        if len(self._queues[device]) > 1:
            return
        runnable: deque[tuple[Device, Array | None]] = deque([(device, None)])
        while runnable:
            device, answer = runnable.popleft()
            try:
                request = self._queues[device][0].send(answer)
            except StopIteration:
                self._queues[device].popleft().close()
                if self._queues[device]:
                    runnable.append((device, None))
            else:
                runnable += self._arrive(device, request)

    def _arrive(self, device: Device, request: _Request) -> Iterable[tuple[Device, Array]]:
        arrived = self._arrived.setdefault(request.call, {})
        arrived[device] = request.array
        local = [member for member in request.call.group if member in self._queues]
        if len(arrived) < len(local):
            return ()
        del self._arrived[request.call]
        results = self._transport.collective(request.call, [arrived[member] for member in local])
        return zip(local, results, strict=True)

    def __enter__(self) -> Lockstep:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for queue in self._queues.values():
            for program in queue:
                program.close()
        if self._arrived and not failure:
            call, arrived = next(iter(self._arrived.items()))
            missing = next(member for member in call.group if member not in arrived)
            raise RuntimeError(f"{missing} never joined the {call.operation} ({call.purpose})")
