"""Mixers that scan the sequence: Mamba-2, the gated delta net and the short convolution.

Between two projections runs a chain of small kernels that memory limits, so it is priced by the
bytes that they read and write for a token.
"""

from __future__ import annotations

from typing import NamedTuple

from pipesim.cost.operators import FORWARD, INPUT, Tally, Tensor
from pipesim.cost.parts.adapters import project
from pipesim.cost.parts.attention_core import trade_tokens
from pipesim.cost.setup import FP32_BYTES
from pipesim.model.mixers import DeltaNetSpec, MambaSpec, ShortConvSpec

MAMBA_CHUNK, DELTA_CHUNK = 128, 64  # tokens between two stored states
BACKWARD_SCANS = 3  # the backward rebuilds the states, and moves a gradient beside each value


class Scan(NamedTuple):
    """For one token, before tensor parallelism splits the heads."""

    moved_values: float  # in the forward
    state_bytes: float  # of the chunks' states and scores, each written once and read once
    saved_values: float
    flops: float
    launches: tuple[int, int]  # of the forward and the backward


def add_mamba(tally: Tally, part: MambaSpec) -> None:
    """Convolution, chunk states, their recurrence, scores within a chunk, output, gated norm."""
    inner, maps = part.inner, part.groups * part.state
    states = inner * part.state / MAMBA_CHUNK * (FP32_BYTES + tally.setup.value_bytes)
    scan = Scan(
        moved_values=2 * part.convolved + 4 * maps + 6 * inner,
        state_bytes=states + part.groups * MAMBA_CHUNK * FP32_BYTES,
        saved_values=part.projected + 2 * inner,
        flops=2 * MAMBA_CHUNK * (maps + inner) + 4 * inner * part.state,
        launches=(8, 18),
    )
    _add_scan(tally, part, scan)


def add_delta_net(tally: Tally, part: DeltaNetSpec) -> None:
    """Convolution, normed and repeated keys, a triangular solve, states, output, gated norm."""
    keys, inner = part.key_heads * part.key_dim, part.inner
    repeated, scores = part.value_heads * part.key_dim, part.value_heads * DELTA_CHUNK
    states = repeated * part.value_dim / DELTA_CHUNK * tally.setup.value_bytes
    gates = sum(part.low_rank_gates)
    scan = Scan(
        moved_values=2 * part.convolved + 4 * keys + 9 * (repeated + inner) + 2 * gates,
        state_bytes=states + scores * (FP32_BYTES + tally.setup.value_bytes),
        saved_values=part.projected + gates + 2 * (keys + inner + repeated) + scores,
        flops=8 * repeated * part.value_dim,
        launches=(16, 28),
    )
    for width in part.low_rank_gates:
        tally.linear(part.hidden, [part.value_dim], "none", saves_input=False)
        tally.linear(part.value_dim, [width / tally.setup.work.tp], "columns")
    _add_scan(tally, part, scan)


def _add_scan(tally: Tally, part: MambaSpec | DeltaNetSpec, scan: Scan) -> None:
    setup, tp = tally.setup, tally.setup.work.tp
    tokens = setup.tokens / tp  # as a share of all the heads
    size = tokens * setup.value_bytes
    project(tally, "qkv", part.hidden, [part.projected / tp], "columns")
    moved = size * scan.moved_values + 2 * tokens * scan.state_bytes
    moved *= setup.framework.scan_traffic
    for phase, passes, launches in zip(
        (FORWARD, INPUT), (1, BACKWARD_SCANS), scan.launches, strict=True
    ):
        seconds = setup.kernels.stream_s(passes * moved, launches)
        tally.spend(phase, seconds, launches * setup.framework.scan_launch_cost)
        tally.need_scratch(phase, passes * tokens * scan.state_bytes + size * part.convolved)
    tally.saved_bytes += size * scan.saved_values
    tally.flops += tokens * scan.flops
    tally.tensors.append(Tensor(part.vectors / tp))
    trade_tokens(tally, setup.work.cp, size * part.projected, size * part.inner)
    project(tally, "proj", part.inner / tp, [part.hidden], "rows", redone=1)


def add_short_conv(tally: Tally, part: ShortConvSpec) -> None:
    """A gate, the convolution and another gate."""
    setup, width = tally.setup, part.hidden / tally.setup.work.tp
    size = setup.tokens * width * setup.value_bytes
    project(tally, "qkv", part.hidden, [3 * width], "columns")
    for moved, saved in ((3, 2), (2, 1), (3, 2)):
        tally.elementwise(moved * size, (2 * moved - 1) * size, saved * size)
    tally.tensors.append(Tensor(part.taps * width))
    project(tally, "proj", width, [part.hidden], "rows", redone=1)
