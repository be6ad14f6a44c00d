"""What a step did, as each device reported it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from pipesim.graph.tasks import Kind, Task
from pipesim.runtime.devices import Device, Grid, Piece, assemble
from pipesim.runtime.messages.transport import Operation, Purpose
from pipesim.runtime.precision import Array


class Traffic(NamedTuple):
    """A send, or one device's part in a collective, whose size is that of the whole buffer."""

    device: Device
    task: Task | None  # None before the first task and after the last
    operation: Operation | Literal["send"]
    purpose: Purpose
    size_bytes: int


@dataclass
class DeviceReport:
    loss: Array | None = None  # or the network's output; None where it did not arrive
    gradients: dict[str, Piece] = field(default_factory=dict)
    live_bytes: list[tuple[Task, int]] = field(default_factory=list)  # after each pass
    traffic: list[Traffic] = field(default_factory=list)
    local_norms: tuple[float, ...] | None = None
    norm: float | None = None
    overflow: bool = False


@dataclass(frozen=True, eq=False)
class Execution:
    """`reports` has this process's devices. The loss is the one that `viewer`'s replica saw."""

    grid: Grid
    order: tuple[Task, ...]
    names: tuple[str, ...]  # of the trained parameters, in the optimizer's order
    viewer: Device
    reports: Mapping[Device, DeviceReport]

    @property
    def _own(self) -> DeviceReport:
        return self.reports.get(self.viewer) or next(iter(self.reports.values()))

    @property
    def loss(self) -> Array | None:
        return self._own.loss

    @property
    def overflow(self) -> bool:
        return self._own.overflow

    @property
    def norm(self) -> float | None:
        """Of all gradients before clipping. It is measured only for clipping or loss scaling."""
        return self._own.norm

    @property
    def local_norms(self) -> tuple[float, ...] | None:
        """Each rank's share of `norm`. A tied weight counts on the first rank that uses it."""
        return self._own.local_norms

    @cached_property
    def gradients(self) -> dict[str, Array]:
        """Whole tensors as the optimizer gets them, but for clipping."""
        devices = sorted(self.reports, key=lambda device: device.replica != self.viewer.replica)
        held = [self.reports[device].gradients for device in devices]
        return {name: assemble(name, (h[name] for h in held if name in h)) for name in self.names}

    @property
    def traffic(self) -> list[Traffic]:
        return [moved for report in self.reports.values() for moved in report.traffic]

    @property
    def peak_bytes(self) -> tuple[int, ...]:
        """Per rank, the most that one of its devices kept between two passes."""
        peaks = [0] * self.grid.pp
        for device, report in self.reports.items():
            peaks[device.rank] = max([peaks[device.rank], *(n for _, n in report.live_bytes)])
        return tuple(peaks)

    def largest_change(self, kind: Kind, sign: int, piece: int) -> tuple[int, ...]:
        """Per stage, the most that one such pass adds to the live bytes, or with -1 frees."""
        changes = [0] * (1 + max(task.stage for task in self.order))
        for report in self.reports.values():
            before = 0
            for task, after in report.live_bytes:
                if (task.kind, task.piece) == (kind, piece):
                    changes[task.stage] = max(changes[task.stage], sign * (after - before))
                before = after
        return tuple(changes)
