"""Accelerators and frameworks: the constants of the cost model, kept as data files."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from pipesim.schedule.shape import FrameworkFamily
from pipesim.spec.section import Section
from pipesim.spec.values import Count, Flag, Positive, Text, one_of


class Accelerator(Section):
    preset_folder = "accelerators"

    name: Text = "custom"
    source: str | None = None
    bf16_tflops: Positive = Field(examples=[989])
    fp8_tflops: Positive | None = None
    memory_gib: Positive = Field(examples=[80])
    memory_gb_per_s: Positive = Field(examples=[3350])
    link_gb_per_s: Positive = Field(examples=[450])
    devices_per_node: Count = 8
    network_gbit: Positive = 400


class Framework(Section):
    preset_folder = "frameworks"

    name: Text = "custom"
    source: str | None = None
    family: Annotated[FrameworkFamily, one_of("megatron", "torch", "mindspore")] = "megatron"
    blocking_1f1b: Flag = True
    sequence_parallel: Flag = True
    tp_overlap: Flag = False
    dp_overlap: Flag = True
    flash_attention: Flag = True


class Calibration(Section):
    version: Literal[1]

    def apply(
        self, accelerator: Accelerator, framework: Framework
    ) -> tuple[Accelerator, Framework]:
        return accelerator, framework
