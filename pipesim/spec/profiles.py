"""Accelerators and frameworks: the constants of the cost model, kept as data files.

In a file, a constant that is not read off a datasheet is a table: the `value` in use, the `prior`
and the range (`low`, `high`) that a fit starts from and keeps to, and their `source`. The
defaults here serve profiles that users write themselves.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from pipesim.errors import InputError, shown, suggest
from pipesim.schedule.shape import FrameworkFamily
from pipesim.spec.section import Section, preset, preset_names
from pipesim.spec.techniques import Dispatcher, FusedLoss, Month
from pipesim.spec.values import (
    Count,
    CountOrZero,
    Flag,
    Positive,
    Text,
    choice,
    number,
    number_between,
    one_of,
    whole_between,
)

CALIBRATION_VERSION = 2
KERNELS = ("kernels", "common")  # the folder and name of the constants that frameworks share
GENERATIONS = ("a100-80g", "h100", "b200")
_OLDER_MEGATRONS = ("megatron-2024", "megatron-2022", "megatron-deepspeed")
_BY_GENERATION = (
    *("matmul_efficiency", "fp8_efficiency", "matmul_ramp_depth", "matmul_idle_outputs"),
    *("attention_efficiency", "portable_attention_efficiency", "attention_ramp_keys"),
    *("softmax_share", "wide_head_speed", "grouped_speed"),
)
_OF_PEAK = ("matmul_efficiency", "attention_efficiency", "portable_attention_efficiency")
_IN_USE = BeforeValidator(lambda given: given.get("value") if isinstance(given, Mapping) else given)


class Limits(NamedTuple):
    """Of what a constant can mean at all, as against its plausible range."""

    least: float
    most: float


Efficiency = Annotated[float, Limits(0.001, 1), number_between(0.001, 1), _IN_USE]
Part = Annotated[float, Limits(0, 1), number_between(0, 1), _IN_USE]
Amount = Annotated[float, Limits(0, 1e8), number_between(0, 1e8), _IN_USE]
Factor = Annotated[float, Limits(0.1, 10), number_between(0.1, 10), _IN_USE]


class Profile(Section):
    preset_folder: ClassVar[str]

    name: Text = "custom"
    source: str | None = Field(None, description="where the figures come from")
    based_on: Text | None = Field(None, description="the preset that supplies what this one omits")

    @classmethod
    def expand(cls, settings: object) -> object:
        settings = super().expand(settings)
        if not isinstance(settings, Mapping):
            return settings
        given = dict(settings)
        if "preset" in given:
            name = cls.known_name(given.pop("preset"))
            given = {"name": name} | preset(cls.preset_folder, name) | given
        if "based_on" in given:
            given["based_on"] = cls.known_name(given["based_on"])
            given = cls.preset_settings(given["based_on"]) | {"name": "custom"} | given
        return given

    @classmethod
    def known_name(cls, name: object) -> str:
        return choice(name, preset_names(cls.preset_folder))

    @classmethod
    def preset_settings(cls, name: str) -> dict[str, Any]:
        """A preset as its file has it, with what it inherits."""
        own = preset(cls.preset_folder, name)
        return (cls.preset_settings(own["based_on"]) if "based_on" in own else {}) | own

    def stated_settings(self) -> dict[str, Any]:
        """Those of the preset that this profile was made from, if any."""
        names = [n for n in (self.name, self.based_on) if n in preset_names(self.preset_folder)]
        return self.preset_settings(names[0]) if names and names[0] else {}

    @classmethod
    def limits_of(cls, constant: str) -> Limits:
        return next(m for m in cls.model_fields[constant].metadata if isinstance(m, Limits))

    @classmethod
    def constant_names(cls) -> list[str]:
        return [name for name, field in cls.model_fields.items() if _IN_USE in field.metadata]


class Accelerator(Profile):
    preset_folder = "accelerators"

    bf16_tflops: Positive = Field(examples=[989], description="dense peak")
    fp8_tflops: Positive | None = Field(None, description="dense peak")
    has_bf16: Flag = Field(True, description="false: the 16-bit peak is that of fp16 alone")
    has_graphs: Flag = Field(True, description="CUDA or HIP graphs, for advice")
    microscaling: Flag = Field(False, description="its tensor cores apply MXFP8's scales")
    memory_gib: Positive = Field(examples=[80], description="what one process can have")
    memory_gb_per_s: Positive = Field(examples=[3350])
    link_gb_per_s: Positive = Field(examples=[450], description="inside a node, one direction")
    peer_gb_per_s: Positive | None = Field(None, description="to one peer, if links form a mesh")
    host_gb_per_s: Positive = Field(31, description="to host memory, one direction; PCIe 4")
    devices_per_node: Count = 8
    network_gbit: Positive = 400
    dispatchers: tuple[Dispatcher, ...] = Field(("alltoall",), description="for plan and advice")
    calibrated_on_runs: CountOrZero = Field(0, description="set by a calibration")

    speed: Factor = Field(
        1, description="of all kernels, against the devices of the published runs"
    )
    host_speed: Factor = Field(1, description="of the processor that launches its kernels")
    matmul_efficiency: Efficiency = Field(0.72, description="sustained on large products, of peak")
    fp8_efficiency: Efficiency = Field(0.68, description="the same, of the FP8 peak")
    matmul_ramp_depth: Amount = Field(128, description="inner steps lost in starting a tile")
    matmul_idle_outputs: Amount = Field(1e6, description="outputs forgone in the last wave")
    attention_efficiency: Efficiency = Field(0.55, description="kernels made for the chip, of peak")
    portable_attention_efficiency: Efficiency = Field(0.4, description="without Transformer Engine")
    attention_ramp_keys: Amount = Field(384, description="keys lost in starting a row of tiles")
    softmax_share: Part = Field(
        0.4, description="of attention at head size 128; no size shortens it"
    )
    wide_head_speed: Factor = Field(0.85, description="of attention at head sizes above 128")
    grouped_speed: Factor = Field(0.95, description="of experts' products, against dense ones")
    memory_efficiency: Efficiency = Field(0.75, description="of the memory bandwidth")
    kernel_us: Amount = Field(4, description="the device's own cost of starting a kernel")
    link_efficiency: Efficiency = Field(0.75, description="of the bandwidth inside a node")
    link_latency_us: Amount = Field(12, description="per doubling of a collective's devices")
    switch_reduction: Factor = Field(1, description="speed-up of an all-reduce in the switch")
    network_efficiency: Efficiency = Field(0.8, description="of the bandwidth between nodes")
    network_latency_us: Amount = Field(20, description="per hop between nodes")
    speed_spread: Part = Field(0.01, description="standard deviation of the devices' speeds")
    context_gib: Amount = Field(1, description="driver context and kernel images")
    communicator_gib: Amount = Field(0.4, description="library buffers per kind of parallelism")

    @classmethod
    def known_name(cls, name: object) -> str:
        """Names that differ by a letter are different chips, so only the same one is suggested."""
        names = preset_names(cls.preset_folder)
        try:
            return choice(name, names)
        except ValueError:
            figures = "bf16_tflops: 989, memory_gib: 80, memory_gb_per_s: 3350, link_gb_per_s: 450"
            words = re.split(r"[\W_]+", str(name).lower())
            if same := [known for known in names if re.findall(r"[a-z]*\d\w*", known)[0] in words]:
                raise ValueError(
                    f"unknown name {shown(name)}; did you mean {' or '.join(same)}?"
                ) from None
            raise ValueError(
                f"unknown name {shown(name)}; describe the device by its datasheet, as in "
                f"{{name: mine, {figures}}}. The presets are {', '.join(names)}"
            ) from None

    @classmethod
    def expand(cls, settings: object) -> object:
        """One given by its datasheet gets the efficiencies of the generation nearest in speed."""
        given = super().expand(settings)
        if not isinstance(given, dict):
            return given
        try:
            peak = number(given.get("bf16_tflops"), above_low=True)
        except ValueError:
            return given  # the field's own check names the key
        generations = (preset(cls.preset_folder, name) for name in GENERATIONS)
        nearest = min(generations, key=lambda other: abs(math.log(other["bf16_tflops"] / peak)))
        return {key: nearest[key] for key in _BY_GENERATION if key in nearest} | given


class Framework(Profile):
    preset_folder = "frameworks"

    family: Annotated[FrameworkFamily, one_of("megatron", "torch", "mindspore")] = "megatron"
    launch_rules: Annotated[str, one_of(*_OLDER_MEGATRONS)] | None = Field(
        None, description="the framework whose limits apply; default: the family's current one"
    )
    blocking_1f1b: Flag = True
    sequence_parallel: Flag = True
    tp_overlap: Flag = False
    dp_overlap: Flag = True
    flash_attention: Flag = True
    fused_loss: FusedLoss = True
    dropout: Flag = Field(False, description="in models without a gated MLP")

    native_attention: Flag = Field(True, description="attention kernels made for the chip")
    release: Month = Field("2026-06", description="of the software that its constants describe")
    selective_recompute: Annotated[
        Literal["attention", "operators"], one_of("attention", "operators")
    ] = Field("attention", description="redo the attention core, or every second product")
    recompute_stops_early: Flag = Field(False, description="a layer's last product is not redone")
    vocab_multiple: Count = Field(1, description="each device's vocabulary is padded to this")
    regathers_inputs: Flag = Field(True, description="sequence parallelism saves only its slice")
    fp32_reductions: Flag = Field(False, description="tensor-parallel and tied sums go in fp32")
    exchanges_tied_shards: Flag = Field(False, description="under ZeRO-1, not the whole table")
    splits_messages: Flag = Field(False, description="tensor-parallel peers each send a slice")
    keeps_gradient_buffers: Flag = Field(True, description="even for a single micro-batch")
    keeps_receive_buffers: Flag = Field(False, description="one for every micro-batch")
    fused_accumulation: Flag = Field(True, description="products add into the gradient buffer")
    fused_gate: Flag = Field(True, description="a gated activation is one kernel")
    keeps_expert_outputs: Flag = Field(False, description="routing weights apply after the experts")
    balances_in_turn: Flag = Field(False, description="forced balance deals experts round-robin")
    placeholder_gradients: Flag = Field(False, description="one unused gradient per weight shape")
    separate_accumulator: Flag = Field(False, description="fp32 sums beside 16-bit gradients")
    separate_buckets: Flag = Field(False, description="DDP sums copies of unsharded gradients")
    fp16_gradients: Flag = Field(False, description="fp16 training accumulates in fp16")
    fp8_weight_copies: Flag = Field(False, description="FP8 weights beside the 16-bit ones")
    scatters_gradients: Flag = Field(True, description="ZeRO-1 reduce-scatters, not all-reduces")
    casts_on_gather: Flag = Field(False, description="ZeRO-3 keeps no 16-bit shard of the weights")
    pipeline_stays_gathered: Flag = Field(False, description="ZeRO-2 and 3 communicate once a step")

    matmul_speed: Factor = Field(1, description="of its libraries, against the accelerator's rate")
    attention_speed: Factor = Field(1, description="the same for flash attention")
    elementwise_traffic: Factor = Field(1.3, description="bytes moved, over those of fused kernels")
    compiled_traffic: Factor = Field(1.2, description="the same under training.compile, in torch")
    score_traffic: Factor = Field(1.2, description="the same for the scores of plain attention")
    launch_us: Amount = Field(60, description="host time per operator")
    pass_us: Amount = Field(300, description="scheduling time per forward or backward")
    message_us: Amount = Field(100, description="software time per pipeline message")
    step_ms: Amount = Field(15, description="data loading, gradient norm and logging per step")
    update_traffic_bytes: Amount = Field(50, description="moved per parameter by the optimizer")
    collective_speed: Factor = Field(1, description="inside a node, against the accelerator's rate")
    async_overlap: Part = Field(0.6, description="hidden share of a collective beside a product")
    tensor_overlap: Part = Field(0.7, description="hidden share of a collective under tp_overlap")
    prefetch_overlap: Part = Field(0.85, description="hidden share of ZeRO and ring traffic")
    extra_saved_bytes: Amount = Field(0.5, description="copies kept per layer, token and channel")
    workspace_gib: Amount = Field(0.1, description="allocated for libraries and input batches")
    fragmentation: Part = Field(0.05, description="reserved but unallocated, over the peak")

    # Those of kernels and libraries, whose values are in data/kernels.
    copy_traffic: Factor = Field(description="of sorting tokens, over that of a streaming kernel")
    all_to_all_speed: Factor = Field(description="against the rates of a gather")
    dispatch_speed: Factor = Field(description="the same for DeepEP and HybridEP, in a node")
    dispatch_network_efficiency: Efficiency = Field(description="of the network, for the same")
    pair_overlap: Part = Field(description="hidden share of expert traffic beside another pass")
    routing_excess: Amount = Field(description="of the busiest device, under learned routing")
    routing_launches: Amount = Field(description="operators of a router and its counting")
    dispatch_launches: Amount = Field(description="those of a dispatch and its combine")
    sorting_launches: Amount = Field(description="what alltoall and allgather add to them")
    expert_launches: Amount = Field(description="what each expert adds to a grouped product")
    expert_cast_launches: Amount = Field(description="and to each kernel of an FP8 cast")
    sync_launches: Amount = Field(description="those that the device waits for after token counts")
    expert_cast_traffic: Factor = Field(description="with padding, over that of a dense cast")
    blockwise_speed: Factor = Field(description="of its products, against one scale a tensor")
    mxfp8_speed: Factor = Field(description="the same for MXFP8")
    frozen_speed: Factor = Field(
        description="of a frozen matrix's products, against the mean of all"
    )
    scan_traffic: Factor = Field(description="of Mamba's scan and the delta rule, over the count")
    expert_us: Amount = Field(description="the device's time for each expert of a grouped product")
    fused_expert_speed: Factor = Field(
        description="of the expert kernels of whole-iteration graphs"
    )
    yearly_traffic: Factor = Field(description="of memory-bound operators, a year earlier")
    scan_launch_cost: Factor = Field(description="host time of one of their kernels, in operators")
    yearly_overhead: Factor = Field(description="of host time and fusable traffic, a year earlier")

    @classmethod
    def expand(cls, settings: object) -> object:
        given = super().expand(settings)
        return preset(*KERNELS) | given if isinstance(given, dict) else given

    def stated_settings(self) -> dict[str, Any]:
        return preset(*KERNELS) | super().stated_settings()

    @property
    def is_current_megatron(self) -> bool:
        return self.family == "megatron" and not self.launch_rules


class Calibration(Section):
    """Constants fitted to a user's own runs, by the name of the profile that they adjust."""

    version: Annotated[int, whole_between(1, 10**6)] = Field(examples=[CALIBRATION_VERSION])
    runs: Count = Field(1, description="how many measured runs it rests on")
    accelerators: dict[str, dict[str, Any]] = Field(default_factory=dict)
    frameworks: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @classmethod
    def expand(cls, settings: object) -> object:
        """A newer file is refused for its version, before its unknown keys are."""
        version = str(settings.get("version")) if isinstance(settings, Mapping) else ""
        if version.isdecimal() and int(version) > CALIBRATION_VERSION:
            problem = f"{version} is newer than this pipesim reads ({CALIBRATION_VERSION})"
            raise InputError(f"{problem}; upgrade pipesim or calibrate again", key="version")
        return settings

    @model_validator(mode="after")
    def _check_constants(self) -> Self:
        for kind, examples in ((Accelerator, {"preset": "h100"}), (Framework, {})):
            known = kind.constant_names()
            for name, constants in getattr(self, kind.preset_folder).items():
                key = f"{kind.preset_folder}.{name}"
                for unknown in sorted(constants.keys() - known):
                    problem = f"unknown constant; {suggest(unknown, known)}"
                    raise InputError(problem, key=f"{key}.{unknown}")
                checked = kind.parse(examples | constants, key)
                constants.update({constant: getattr(checked, constant) for constant in constants})
        return self

    def _device_constants(self, name: str) -> dict[str, Any] | None:
        constants = self.accelerators.get(name)
        if constants is None or self.version > 1:
            return constants
        # Version 1 had all of the host's time in launch_us, and the 910B's peak at 320 TFLOP/s.
        of_peak = 320 / 354 if name == "ascend-910b" else 1
        rescaled = {key: constants[key] * of_peak for key in _OF_PEAK if key in constants}
        states_host = any("launch_us" in software for software in self.frameworks.values())
        return ({"host_speed": 1.0} if states_host else {}) | constants | rescaled

    def apply(
        self, accelerator: Accelerator, framework: Framework
    ) -> tuple[Accelerator, Framework]:
        """Another framework keeps its own constants; another accelerator is refused."""
        if not self.accelerators and not self.frameworks:
            return accelerator, framework
        device = self._device_constants(accelerator.name.lower())
        if device is None and self.accelerators:
            problem = f"was made for {', '.join(self.accelerators)}, not {accelerator.name}"
            raise InputError(f"{problem}; remove it, or calibrate on such runs", key="calibration")
        software = self.frameworks.get(framework.name.lower())
        runs = {"calibrated_on_runs": self.runs if software is not None else 0}
        return (
            accelerator.model_copy(update=(device or {}) | runs),
            framework.model_copy(update=software),
        )
