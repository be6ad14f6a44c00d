"""What a run that really happened showed."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from pipesim.spec.profiles import Framework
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

    def scaled(self, software: Framework) -> Framework:
        if not self.memory_scale:
            return software
        excess = (1 + software.fragmentation) * self.memory_scale - 1
        return software.model_copy(update={"fragmentation": excess})
