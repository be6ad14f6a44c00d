"""Where a sequence is cut into pieces: at equal lengths, or at equal cost.

A later piece attends to more keys, so pieces of equal cost get shorter (arXiv:2406.03488).
"""

from __future__ import annotations

import math
from dataclasses import replace

from pipesim.cost.workload import layout_prices
from pipesim.errors import ScenarioError
from pipesim.spec.job import Job, Workload


def piece_of(job: Job, work: Workload, piece: int) -> Workload:
    if job.shape.splits == 1:
        return work
    start, end = piece_bounds(job, work)[piece : piece + 2]
    return replace(work, seq_len=end - start, earlier_tokens=start)


def piece_bounds(job: Job, work: Workload) -> list[int]:
    """The first token of each piece, and then the sequence's length."""
    splits, unit = job.shape.splits, work.cp * (work.tp if work.sequence_parallel else 1)
    if (units := work.seq_len // unit) < splits:
        problem = f"{work.seq_len} tokens do not give each device one in each of {splits} pieces"
        raise ScenarioError(f"{problem}; use at most {max(1, units)}", key=f"{job.key}.splits")
    quadratic = _quadratic_share(job, work) if job.balanced_pieces else 0.0
    linear, starts = 1 - quadratic, [0]
    for piece in range(1, splits):
        cost = piece / splits  # of the tokens before it: linear × share + quadratic × share²
        share = 2 * cost / (linear + math.sqrt(linear**2 + 4 * quadratic * cost))
        starts.append(min(max(round(share * units), starts[-1] + 1), units - splits + piece))
    return [start * unit for start in starts] + [work.seq_len]


def _quadratic_share(job: Job, work: Workload) -> float:
    """The share of a sequence's FLOPs that grows with the square of its length."""
    whole, half = (
        layout_prices(job, replace(work, seq_len=length, documents=())).ideal_s
        for length in (work.seq_len, work.seq_len // 2)
    )
    return min(1.0, max(0.0, 2 - 4 * half / whole))
