"""What a parameter's name tells about its place in the model, in any framework's spelling."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from pipesim.tensor_files import natural_order

# What DDP, Megatron, torch.compile, FSDP, activation checkpointing and MindSpore's cells insert.
_WRAPPERS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
    | {"network", "_backbone"}
)
_LAYER = re.compile(r"(?:^|[._/])(?:layers?|blocks?|blk|h)[._/]?([0-9]{1,6})(?:[._/]|$)", re.I)
_NUMBER = re.compile(r"(?:^|[./])([0-9]{1,6})[./]")
_HEAD = re.compile(r"(?:^|[._/])(?:head|output|embed_out|unembed)|_for_head", re.I)
_INPUT = re.compile(r"embed|(?:^|[./])w[tp]e(?:[./]|$)", re.I)
_NOT_TOKENS = re.compile(r"pos|wpe|norm|bias|type", re.I)
_FINAL = re.compile(r"norm|ln_f|final", re.I)
_ROUTER = re.compile(r"router|(?:mlp|moe|feed_forward|ffn)\.gate\.(?:wg\.)?(?:weight|bias)", re.I)
_EXPERT = re.compile(r"(?<!shared_)expert", re.I)
_NORM = re.compile(r"norm|(?:^|[./])ln_?\w?(?:[./]|$)|gamma|beta", re.I)


def is_router(name: str) -> bool:
    return bool(_ROUTER.search(name))


def is_expert(name: str) -> bool:
    """A routed one."""
    return bool(_EXPERT.search(name)) and not is_router(name)


def is_replicated(name: str) -> bool:
    """Whether tensor parallelism leaves it whole, with a part of its gradient on each device."""
    return bool(_NORM.search(name)) or is_router(name) or name.endswith("bias")


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name) or _NUMBER.search(name)
    return int(match[1]) if match else None


def is_head(name: str) -> bool:
    return _is_outer_matrix(name) and bool(_HEAD.search(name))


def is_embedding(name: str) -> bool:
    return _is_outer_matrix(name) and bool(_INPUT.search(name)) and not _HEAD.search(name)


def _is_outer_matrix(name: str) -> bool:
    return not _LAYER.search(name) and not _NOT_TOKENS.search(name)


def depth_of(name: str) -> float | None:
    """The layer's index, with the embeddings before all layers and the head after them."""
    if (layer := layer_of(name)) is not None:
        return layer
    if _INPUT.search(name) and not _HEAD.search(name):
        return -1
    return float("inf") if _HEAD.search(name) or _FINAL.search(name) else None


def stage_of(name: str, layers_per_stage: Sequence[int]) -> int | None:
    if (depth := depth_of(name)) is None:
        return None
    return min(bisect_right(list(accumulate(layers_per_stage)), depth), len(layers_per_stage) - 1)


def in_model_order(names: Iterable[str]) -> tuple[str, ...]:
    def place(name: str) -> tuple[float, list[tuple[int, str]]]:
        depth = depth_of(name)
        return float("inf") if depth is None else depth, natural_order(name)

    return tuple(sorted(names, key=place))
