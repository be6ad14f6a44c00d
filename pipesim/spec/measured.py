"""What a run that really happened showed."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from pipesim.spec.profiles import Accelerator, Framework
from pipesim.spec.section import Section
from pipesim.spec.values import CountOrZero, Flag, NonNegative, Text, number_between, one_of

_MemoryKind = Annotated[
    Literal["allocated", "device", "unstated"], one_of("allocated", "device", "unstated")
]


class Crash(Section):
    """What an out-of-memory error says."""

    rank: CountOrZero | None = Field(None, description="of the pipeline")
    requested_gib: NonNegative | None = Field(None, description="the allocation that failed")
    allocated_gib: NonNegative | None = Field(None, description="held by tensors before it")
    capacity_gib: NonNegative | None = None


class Measured(Section):
    step_time_s: Annotated[float, number_between(1e-6, 1e9)] | None = None
    peak_memory_gib: Annotated[float, number_between(1e-3, 1e5)] | None = None
    memory_kind: _MemoryKind = Field("unstated", description="which counter was read")
    out_of_memory: Flag = False
    crash: Crash | None = None
    changed_since: tuple[Text, ...] = Field((), description="keys that the run had otherwise")
    unexplained_gib: Annotated[float, number_between(0, 1e5)] | None = Field(
        None, description="added to every device; found from a run that needed more than predicted"
    )
    memory_scale: Annotated[float, number_between(1e-3, 1)] | None = Field(
        None, description="of the tensors' memory; found from a run that was predicted not to fit"
    )

    def correct(self, device: Accelerator, software: Framework) -> tuple[Accelerator, Framework]:
        if scale := self.memory_scale:
            excess = (1 + software.fragmentation) * scale - 1
            software = software.model_copy(update={"fragmentation": excess})
        context_gib = device.context_gib + (self.unexplained_gib or 0)
        return device.model_copy(update={"context_gib": context_gib}), software
