"""The values of keys that name parts of a layer or ways to train it."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PlainValidator

from pipesim.errors import shown
from pipesim.spec import values
from pipesim.spec.section import Section

Dispatcher = Literal["alltoall", "allgather", "deepep", "hybridep"]
ContextKind = Literal["ring", "all_to_all", "hybrid"]
Fp8Recipe = Literal["delayed", "tensorwise", "blockwise", "mxfp8"]
Optimizer = Literal["adam", "muon"]
GraphedModule = Literal[
    "full_iteration", "attn", "mamba", "mlp", "moe", "moe_router", "moe_preprocess"
]
RecomputedModule = Literal[
    "core_attn", "layernorm", "moe_act", "mla_up_proj", "mlp", "moe", "shared_experts"
]
OffloadedModule = Literal[
    "attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act"
]
LossFusion = bool | Literal["native"]
LoraTarget = Literal["qkv", "proj", "fc1", "fc2"]


def _reader(kind: Any, aliases: dict[str, str] | None = None) -> Any:
    spelled = {name.replace("_", "-"): name for name in get_args(kind)}

    def read(value: object) -> str:
        try:
            return str(spelled[values.choice(value, spelled, aliases)])
        except ValueError:
            names = ", ".join(spelled.values())
            raise ValueError(f"unknown name {shown(value)}; choose from {names}") from None

    return read


def one_among(kind: Any, aliases: dict[str, str] | None = None) -> PlainValidator:
    return PlainValidator(_reader(kind, aliases), json_schema_input_type=kind)


def some_among(kind: Any, least: int = 0) -> PlainValidator:
    """A set of names, kept in the order of `kind` so that equal sets compare equal."""
    read_one = _reader(kind)

    def read(value: Any) -> tuple[str, ...]:
        if not values.is_list(value):
            words = str(value).replace(",", " ").split()
            value = [] if str(value).strip().lower() in ("none", "false") else words
        if len(given := values.each(value, read_one)) < least:
            raise ValueError(f"list at least one of {', '.join(get_args(kind))}")
        return tuple(name for name in get_args(kind) if name in given)

    return PlainValidator(read, json_schema_input_type=list[kind] | kind)


def _month(value: object) -> str:
    match = re.fullmatch(r"(20\d\d)[-/](0?[1-9]|1[0-2])([-/]\d\d?)?", str(value).strip())
    if not match:
        raise ValueError(f"expected a year and month such as 2026-04, not {shown(value)}")
    return f"{match[1]}-{match[2]:0>2}"


def _loss_fusion(value: object) -> LossFusion:
    try:
        return "native" if str(value).strip().lower() == "native" else values.flag(value)
    except ValueError:
        raise ValueError(f"expected true, false or native, not {shown(value)}") from None


Month = Annotated[str, PlainValidator(_month, json_schema_input_type=str)]
FusedLoss = Annotated[LossFusion, PlainValidator(_loss_fusion, json_schema_input_type=LossFusion)]


class Lora(Section):
    """Freezes the model, and trains adapters beside the matrices in `targets`."""

    rank: Annotated[int, values.whole_between(1, 65536)] = Field(examples=[16])
    targets: Annotated[tuple[LoraTarget, ...], some_among(LoraTarget, least=1)] = Field(
        get_args(LoraTarget), description="attention's input and output, the MLP's input and output"
    )
