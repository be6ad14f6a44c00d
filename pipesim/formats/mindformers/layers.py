"""MindFormers' `offset` and `recompute` lists, to and from a count for each stage.

Both are tables of chunks by ranks. Under `zero_bubble_v` the second chunk runs back up the ranks,
and both stay indexed by rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from pipesim.errors import shown
from pipesim.spec import values
from pipesim.spec.model_keys import MAX_LAYERS

Table = list[list[int]]


def place_layers(offset: Any, layers: int, ranks: int, chunks: int, folded: bool) -> list[int]:
    """The layers of each stage, in model order. Raises ValueError where MindFormers would."""
    written = [offset] if _is_row(offset) else offset if isinstance(offset, list) else [[offset]]
    if not all(map(_is_row, written)):
        raise ValueError(f"expected a number, a list or a list of lists, not {shown(offset)}")
    rows = [[values.whole(n, -MAX_LAYERS, MAX_LAYERS) for n in row] for row in written]
    widths = {len(row) for row in rows}
    if len(rows) not in (1, chunks) or widths != {ranks if isinstance(offset, list) else 1}:
        raise ValueError(
            f"must be a number, a list of {ranks}, or {chunks} such lists; pp_interleave_num "
            "counts only if parallel.pipeline_config.pipeline_interleave is True"
        )
    share, rest = divmod(layers, ranks * chunks)
    if (total := sum(map(sum, rows))) != rest:
        raise ValueError(
            f"adds up to {total}, but {layers} layers on {ranks * chunks} stages leave {rest}; "
            f"make it add up to {rest}"
        )
    table = [row * (ranks // len(row)) for row in rows] * (chunks // len(rows))
    counts = [share + n for row in _folded(table, folded) for n in row]
    if min(counts) < 0 or sum(counts) < layers:
        raise ValueError(f"gives the stages {shown(counts)} layers; none may get fewer than 0")
    return first_layers(counts, layers)


def first_layers(counts: Sequence[int], layers: int) -> list[int]:
    """The counts once the model runs out, which leaves the last stages short."""
    ends = [min(end, layers) for end in accumulate(counts, initial=0)]
    return [end - start for start, end in pairwise(ends)]


def recomputed_layers(recompute: Any, layers: Sequence[int], ranks: int, folded: bool) -> list[int]:
    """How many of each stage's layers are recomputed, in model order."""
    if not isinstance(recompute, list):
        return list(layers) if values.flag(recompute) else [0] * len(layers)
    counts = [0] * len(layers)
    if _is_row(recompute):  # one count for each rank, dealt over its chunks a layer at a time
        for rank, wanted in enumerate(recompute[:ranks]):
            stages = range(rank, len(layers), ranks)
            turns = sorted((n, stage) for stage in stages for n in range(layers[stage]))
            for _, stage in turns[: _count(wanted)]:
                counts[stage] += 1
        return counts
    if not all(map(_is_row, recompute)):
        raise ValueError(f"expected True, a list or a list of lists, not {shown(recompute)}")
    for chunk, row in enumerate(_folded(recompute[: len(layers) // ranks], folded)):
        for stage, wanted in enumerate(row[:ranks], start=chunk * ranks):
            counts[stage] = min(_count(wanted), layers[stage])
    return counts


def offsets(counts: Sequence[int], ranks: int, folded: bool) -> Table | list[int]:
    share = sum(counts) // len(counts)
    return as_table([count - share for count in counts], ranks, folded)


def as_table(counts: Sequence[int], ranks: int, folded: bool) -> Table | list[int]:
    rows = [list(counts[start : start + ranks]) for start in range(0, len(counts), ranks)]
    return _folded(rows, folded) if len(rows) > 1 else rows[0]


def _folded(table: Table, folded: bool) -> Table:
    return [row[::-1] if folded and chunk % 2 else row for chunk, row in enumerate(table)]


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, list) for item in value)


def _count(value: Any) -> int:
    if str(value).strip().lstrip("-").isdecimal():
        return values.whole(value, low=0)
    return MAX_LAYERS * values.flag(value)
