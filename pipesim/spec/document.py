"""A scenario as its user writes it: every key, each checked on its own.

`build_scenario` checks the keys against each other and fills in the defaults that depend on others.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from pipesim.errors import InputError, shown
from pipesim.schedule.catalog import AUTO, FAMILIES
from pipesim.spec import techniques, values
from pipesim.spec.measured import Measured
from pipesim.spec.model import Model
from pipesim.spec.model_keys import MAX_LAYERS
from pipesim.spec.profiles import Accelerator, Calibration, Framework
from pipesim.spec.section import Section
from pipesim.spec.settings import schedule_entries
from pipesim.spec.techniques import one_among, some_among
from pipesim.spec.values import (
    Count,
    Flag,
    NonNegative,
    Positive,
    Share,
    Text,
    number_between,
    one_of,
    whole_between,
)
from pipesim.spec.what_if import WhatIf

FORMAT_VERSION = 1
MAX_RANKS = 1024
MAX_CHUNKS = 256
MAX_SPLITS = 256
MAX_SCHEDULES = 64
SEARCHED_SIZES = {
    "cluster": ("devices",),
    "parallel": ("pp", "tp", "cp", "ep", "etp", "zero"),
    "training": ("micro_batch",),
}
_MOST_STRAY_KEYS = 4  # a file with more is another program's
NOT_A_SCENARIO = "is not a scenario; `pipesim import` makes one from a framework's file"

Split = Literal["even", "balanced"] | tuple[int, ...]
Recompute = Literal["none", "selective", "full", "auto"] | tuple[int, ...]
Dtype = Literal["bf16", "fp16", "fp32", "fp8"]
_DTYPE_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float8": "fp8"}
_RECOMPUTE_ALIASES = {"false": "none", "no": "none", "off": "none", "true": "full", "yes": "full"}


def _split_at_commas(value: Any) -> Any:
    """`a,b` for `[a, b]`, as people type it after --set."""
    return value.split(",") if isinstance(value, str) and "," in value else value


def _version(value: Any) -> int:
    if (version := values.whole(value)) > FORMAT_VERSION:
        raise ValueError(f"{version} is from a newer pipesim; upgrade, or write {FORMAT_VERSION}")
    return version


def _name_or_counts(*names: str, aliases: dict[str, str] | None = None) -> PlainValidator:
    def read(value: Any) -> str | tuple[int, ...]:
        if values.is_list(value := _split_at_commas(value)):
            return values.each(value, lambda count: values.whole(count, low=0))
        try:
            return values.choice(value, names, aliases)
        except ValueError as error:
            raise ValueError(f"{error}, or list one count per stage") from None

    return PlainValidator(read, json_schema_input_type=Literal[names] | list[int])


def _seconds(value: Any) -> float | tuple[float, ...]:
    return values.each(value, values.number) if values.is_list(value) else values.number(value)


def _layers(value: Any) -> int | tuple[int, ...]:
    if values.is_list(value := _split_at_commas(value)):
        return values.each(value, lambda count: values.whole(count, 0, MAX_LAYERS))
    return values.whole(value, 1, MAX_LAYERS)


def _rows(value: Any) -> tuple[str, ...]:
    rows = value.strip().splitlines() if isinstance(value, str) else value
    if not values.is_list(rows):
        raise ValueError(f'expected one row per rank, such as ["0F0,0B0"], not {shown(value)}')
    return tuple(",".join(map(str, row)) if values.is_list(row) else str(row) for row in rows)


def _schedule_list(value: Any) -> object:
    entries = schedule_entries(value)
    if not 1 <= len(entries) <= MAX_SCHEDULES:
        raise ValueError(f"list from 1 to {MAX_SCHEDULES} schedules, such as [gpipe, 1f1b]")
    return entries


def _sentences(value: Any) -> tuple[str, ...]:
    listed = value if values.is_list(value) else [value]
    if any(isinstance(sentence, Mapping) or values.is_list(sentence) for sentence in listed):
        raise ValueError("expected a list of sentences; put quotes around one that has a colon")
    printable = ("".join(c if c.isprintable() else " " for c in str(one)) for one in listed)
    return tuple(" ".join(sentence.split()) for sentence in printable if sentence.strip())


def _price(value: Any) -> float | dict[str, float]:
    if not isinstance(value, Mapping):
        return values.number(value, above_low=True)
    return {name: values.number(price, above_low=True) for name, price in value.items()}


_Split = Annotated[Split, _name_or_counts("even", "balanced")]
_Recompute = Annotated[
    Recompute, _name_or_counts("none", "selective", "full", "auto", aliases=_RECOMPUTE_ALIASES)
]
_Batch = Annotated[int, whole_between(1, 10**15)]  # its real limit depends on the stages
_Transfers = Annotated[Literal["async", "blocking"], one_of("async", "blocking")]
_GradientDtype = Annotated[Dtype, one_of("bf16", "fp16", "fp32", aliases=_DTYPE_ALIASES)]
_MasterDtype = Annotated[
    Dtype | Literal["none"], one_of("fp32", "bf16", "fp16", "none", aliases=_DTYPE_ALIASES)
]
_Price = Annotated[
    float | dict[str, float],
    PlainValidator(_price, json_schema_input_type=float | dict[str, float]),
]
_Sentences = Annotated[
    tuple[str, ...], PlainValidator(_sentences, json_schema_input_type=list[str])
]
_Dispatcher = Annotated[techniques.Dispatcher, one_among(techniques.Dispatcher)]
_ContextKind = Annotated[
    techniques.ContextKind,
    one_among(techniques.ContextKind, {"p2p": "ring", "a2a": "all-to-all", "a2a+p2p": "hybrid"}),
]
_Fp8Recipe = Annotated[techniques.Fp8Recipe, one_among(techniques.Fp8Recipe)]
_Optimizer = Annotated[techniques.Optimizer, one_among(techniques.Optimizer, {"adamw": "adam"})]
_Graphed = Annotated[tuple[techniques.GraphedModule, ...], some_among(techniques.GraphedModule)]
_Recomputed = Annotated[
    tuple[techniques.RecomputedModule, ...], some_among(techniques.RecomputedModule)
]
_Offloaded = Annotated[
    tuple[techniques.OffloadedModule, ...], some_among(techniques.OffloadedModule)
]
_Layers = Annotated[
    int | tuple[int, ...], PlainValidator(_layers, json_schema_input_type=int | list[int])
]
_Seconds = Annotated[
    float | tuple[float, ...], PlainValidator(_seconds, json_schema_input_type=float | list[float])
]


class Cluster(Section):
    accelerator: Accelerator = Field(examples=["h100"])
    devices: Count = Field(examples=[64])
    devices_per_node: Count | None = Field(None, description="size of the fast interconnect domain")
    network_gbit: Positive | None = Field(None, description="between nodes, per device")
    price_per_hour: _Price | None = Field(None, description="of one device, or by accelerator")
    mtbf_hours: Positive | None = Field(None, description="mean time between a device's failures")


class Parallel(Section):
    hints = {  # noqa: RUF012
        "pp": "add it, for example 8, or let `pipesim plan` choose it",
        "dp": "remove it, since dp is cluster.devices / (pp × tp × cp)",
        **dict.fromkeys(
            ("vpp", "chunks"),
            "it goes with a schedule: schedules: [{name: interleaved, chunks: 2}]",
        ),
    }

    pp: Annotated[int, whole_between(1, MAX_RANKS)] = Field(examples=[8], description="ranks")
    tp: Count = Field(1, description="tensor-parallel size")
    cp: Count = Field(1, description="context-parallel size")
    ep: Count = Field(1, description="expert-parallel size")
    etp: Count | None = Field(None, description="devices that split one expert; default tp")
    dispatcher: _Dispatcher = Field("alltoall", description="how tokens reach their experts")
    ep_overlap: Flag = Field(False, description="hide expert traffic behind another micro-batch")
    cp_kind: _ContextKind = Field("ring", description="what context-parallel peers exchange")
    vocab_parallel: Flag = Field(False, description="all ranks share the embedding and the head")
    zero: Annotated[int, whole_between(0, 3)] = Field(
        1, description="replicas shard: 1 the optimizer state, 2 also gradients, 3 also weights"
    )
    zero_group: Count | None = Field(None, description="replicas that shard together; default all")
    zero_threshold_kib: NonNegative = Field(0, description="smaller parameters stay whole")
    bucket_mib: Positive | None = Field(None, description="size of a fused gradient reduction")
    bucket_ends: tuple[values.CountOrZero, ...] | None = Field(
        None, description="fusion by index: the last parameter of each bucket, within a stage"
    )
    sequence_parallel: Flag | None = None
    tp_overlap: Flag | None = Field(None, description="hide tensor-parallel traffic behind compute")
    dp_overlap: Flag | None = Field(None, description="hide reductions and gathers behind compute")
    transfers: _Transfers | None = None
    interleave_num: Annotated[int, whole_between(1, 64)] = Field(
        1, description="MicroBatchInterleaved slices"
    )
    layers_per_stage: _Split = "even"


class Training(Section):
    framework: Framework = Field(default_factory=lambda: Framework.parse("megatron"))
    seq_len: Count | None = Field(None, description="tokens per sequence")
    global_batch: _Batch | None = Field(None, description="sequences per step")
    micro_batch: Count = Field(1, description="sequences per micro-batch")
    microbatches: _Batch | None = Field(None, description="with costs, in place of global_batch")
    dtype: Annotated[Dtype, one_of("bf16", "fp16", "fp32", "fp8", aliases=_DTYPE_ALIASES)] = "bf16"
    gradient_dtype: _GradientDtype | None = Field(None, description="of the accumulated gradients")
    reduce_dtype: _GradientDtype | None = Field(None, description="of gradients between replicas")
    moment_dtype: _GradientDtype = Field("fp32", description="of Adam's two moments")
    master_dtype: _MasterDtype | None = Field(None, description="of the optimizer's own weights")
    offload: Share = Field(0, description="share of the layers' activations held by the host")
    recompute: _Recompute | None = Field(None, description="auto: what each stage needs to fit")
    flash_attention: Flag | None = None
    fused_loss: techniques.FusedLoss | None = Field(
        None, description="cross-entropy without float32 logits; Megatron's native one has them"
    )
    loss_chunks: Count = Field(1, description="the head and the loss take their tokens in parts")
    dropout: Flag | None = None
    expert_imbalance: Annotated[float, number_between(1, 1000)] | None = Field(
        None, description="load of the busiest expert-parallel device over the mean"
    )
    expert_capacity: Annotated[float, number_between(0.01, 1000)] | None = Field(
        None, description="an expert drops tokens past this multiple of its even share"
    )
    expert_padding: Flag = Field(False, description="pad each expert's input to its capacity")
    grouped_gemm: Flag = Field(True, description="a device's experts run in one call")
    fp8_recipe: _Fp8Recipe = Field("delayed", description="how values are scaled, with dtype fp8")
    cuda_graphs: _Graphed = Field((), description="the parts replayed from a graph")
    recompute_modules: _Recomputed = Field((), description="the parts repeated in the backward")
    offload_modules: _Offloaded = Field((), description="the parts whose input the host holds")
    offload_optimizer: Flag = Field(False, description="the host holds moments and master weights")
    optimizer: _Optimizer = Field("adam", description="the update rule of the layers' matrices")
    compile: Flag = Field(False, description="under torch, each block is compiled")
    release: techniques.Month | None = Field(None, description="of the software; default newest")
    lora: techniques.Lora | None = None
    frozen_layers: values.CountOrZero = Field(
        0, description="the embedding and this many first layers are not trained"
    )
    checkpoint_s: NonNegative | None = Field(None, description="the stall of one save")
    restart_s: NonNegative | None = Field(None, description="from a failure to running again")
    sync_optimizer: Flag = Field(True, description="false: no rank waits for the others to step")


class DirectCosts(Section):
    """Seconds: a number is a rank's whole share of one micro-batch, a list is per stage."""

    hints = {"backward": "share it between backward_input and backward_weight"}  # noqa: RUF012

    forward: _Seconds = Field(examples=[1])
    backward_input: _Seconds = Field(examples=[1])
    backward_weight: _Seconds = Field(examples=[1])
    transfer: _Seconds = Field(0.0, description="one message; a list is per boundary of stages")
    kept_for_weight: Share = Field(1.0, description="activations held until the weight gradient")
    paired: Positive | None = Field(None, description="a forward and a backward issued together")
    vocabulary: NonNegative | None = Field(
        None, description="a rank's pass under vocab_parallel; default: as long as a forward"
    )
    layers: _Layers | None = Field(
        None, description="how many each listed time covers, so that they can be split anew"
    )

    @property
    def layer_count(self) -> int:
        if isinstance(self.layers, tuple):
            return sum(self.layers)
        return (self.layers or 0) * (len(self.forward) if isinstance(self.forward, tuple) else 1)


class ScheduleEntry(Section):
    name: Annotated[str, one_of(*FAMILIES, AUTO)] | None = None
    csv: Path | None = Field(None, description="a schedule file in PyTorch's format")
    rows: (
        Annotated[
            tuple[str, ...], PlainValidator(_rows, json_schema_input_type=list[str | list[str]])
        ]
        | None
    ) = Field(None, description="the lines of such a file")
    label: Text | None = None
    chunks: Annotated[int, whole_between(1, MAX_CHUNKS)] | None = None
    group: Count | None = Field(None, description="micro-batches per interleaving group")
    splits: Annotated[int, whole_between(1, MAX_SPLITS)] | None = Field(
        None, description="pieces of a sequence"
    )
    pieces: Annotated[Literal["equal", "balanced"], one_of("equal", "balanced")] | None = Field(
        None, description="of equal length, or of equal cost"
    )
    vocab_parallel: Flag | None = None
    max_in_flight: Positive | None = Field(None, description="activation budget of auto")
    layers_per_stage: _Split | None = None
    recompute: _Recompute | None = None
    transfers: _Transfers | None = None
    costs: DirectCosts | None = None

    @classmethod
    def expand(cls, settings: object) -> object:
        return settings if isinstance(settings, Mapping) else {"name": settings}


class Document(Section):
    version: Annotated[int, PlainValidator(_version, json_schema_input_type=Literal[1])] = Field(
        FORMAT_VERSION, description="of the scenario format"
    )
    name: Text | None = Field(None, description="default: the file's stem")
    model: Model | None = None
    cluster: Cluster | None = None
    parallel: Parallel = Field(examples=["parallel: {pp: 8}"])
    training: Training = Field(default_factory=lambda: Training.parse({}))
    costs: DirectCosts | None = None
    schedules: Annotated[tuple[ScheduleEntry, ...], BeforeValidator(_schedule_list)] | None = None
    what_if: WhatIf = Field(default_factory=lambda: WhatIf.parse({}))
    calibration: Calibration | None = Field(None, description="written by pipesim calibrate")
    measured: Measured | None = Field(None, description="of a real run of the first schedule")
    not_modelled: _Sentences = Field((), description="what the real job has that this one lacks")

    @classmethod
    def expand(cls, settings: object) -> object:
        if not isinstance(settings, Mapping):
            return settings
        keys = {key for section in (cls, *_SECTIONS.values()) for key in section.model_fields}
        if len(settings.keys() - keys) > _MOST_STRAY_KEYS:
            raise InputError(NOT_A_SCENARIO)
        _refuse_misplaced(settings, cls, "")
        for name, section in _SECTIONS.items():
            if isinstance(settings.get(name), Mapping):
                _refuse_misplaced(settings[name], section, f"{name}.")
                _refuse_candidates(settings[name], name)
        return {"parallel": {}, **settings}  # so that the missing key is named in full


_SECTIONS: dict[str, type[Section]] = {
    "cluster": Cluster,
    "parallel": Parallel,
    "training": Training,
}


def _refuse_misplaced(settings: Mapping[str, object], section: type[Section], prefix: str) -> None:
    for key in sorted(settings.keys() - section.model_fields.keys()):
        for name, home in _SECTIONS.items():
            if key in home.model_fields:
                raise InputError(f"unknown key here; move it to {name}.{key}", key=prefix + key)


def _refuse_candidates(settings: Mapping[str, object], section: str) -> None:
    if isinstance(settings.get("accelerator"), list):
        problem = "takes one here; `pipesim plan` chooses among several"
        raise InputError(problem, key="cluster.accelerator")
    for key in SEARCHED_SIZES.get(section, ()):
        if isinstance(settings.get(key), list | Mapping):
            problem = "takes one whole number here; `pipesim plan` chooses among several"
            raise InputError(problem, key=f"{section}.{key}")
