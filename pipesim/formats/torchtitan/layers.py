"""torchtitan's names for models, and its ways of placing layers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pipesim.errors import shown

_QWEN3 = ("0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B", "235B-A22B")
FLAVOURS = {
    **{f"llama3-{size}".lower(): ("llama3", size) for size in ("8B", "70B", "405B")},
    **{f"qwen3-{size}".lower(): ("qwen3", size) for size in _QWEN3},
    "deepseek-v2-lite": ("deepseek_v3", "16B"),
    "deepseek-v2": ("deepseek_v3", "236B"),
    "deepseek-v3": ("deepseek_v3", "671B"),
    **{f"gpt-oss-{size}": ("gpt_oss", size) for size in ("20b", "120b")},
}
SINGLE_STAGE = ("gpipe", "1f1b")


def weighted_split(layers: int, stages: int, first_less: int, last_less: int) -> tuple[int, ...]:
    """The embedding and the head count as layers, and earlier stages take the remainder."""
    if stages == 1:
        return (layers,)
    share, rest = divmod(layers + first_less + last_less, stages)
    if share < max(first_less, last_less, 1):
        raise ValueError(f"{layers} layers are too few for {stages} stages; use fewer stages")
    counts = [share + (stage < rest) for stage in range(stages)]
    counts[0] -= first_less
    counts[-1] -= last_less
    return tuple(counts)


def module_names(counts: Sequence[int], head: str) -> list[list[str]]:
    ends = accumulate(counts)
    parts = [
        [f"layers.{n}" for n in range(end - count, end)]
        for count, end in zip(counts, ends, strict=True)
    ]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", head]
    return parts


def count_modules(parts: Any) -> tuple[int, ...]:
    if not parts or not isinstance(parts, list) or not all(isinstance(p, list) for p in parts):
        raise ValueError(f'expected lists such as ["norm", "layers.0"], not {shown(parts)}')
    layers = [[name for name in part if re.fullmatch(r"layers\.\d+", str(name))] for part in parts]
    listed = [name for part in layers for name in part]
    if listed != [f"layers.{number}" for number in range(len(listed))]:
        raise ValueError("must list each layer once, in order, from layers.0")
    return tuple(map(len, layers))
