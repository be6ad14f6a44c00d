"""From queries, keys and values to attention's output, with context parallelism's traffic."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

from pipesim.cost.kernels import BACKWARD_ATTENTION_FLOPS
from pipesim.cost.operators import FORWARD, INPUT, Exchange, Tally, Tensor
from pipesim.cost.parts.mlp import add_projections
from pipesim.cost.setup import FP32_BYTES, Setup
from pipesim.model.mixers import CompressedAttentionSpec
from pipesim.model.parts import Attending, IndexerSpec
from pipesim.spec.workload import divisors

RANDOM_MASK_SLOWDOWN = 2.0  # drawing dropout's mask takes about as long again as moving its bytes
KEY_TILE = 128  # flash kernels skip only whole tiles of keys
INDEX_BYTES = 4
TOP_K_READS = 3  # of each score: its write, and a radix selection's two passes


class Heads(NamedTuple):
    """One device's share."""

    queries: int
    keys: float
    key_dim: int
    value_dim: int

    @property
    def key_value_width(self) -> float:
        return self.keys * (self.key_dim + self.value_dim)


def add_core(
    tally: Tally, part: Attending, heads: Heads, kernel_widths: tuple[int, int] | None = None
) -> None:
    setup = tally.setup
    token_bytes = setup.tokens * setup.value_bytes
    traded = _trading_peers(setup, heads)
    if traded > max(1, heads.keys):  # each peer needs a key head, so they are repeated
        heads = heads._replace(keys=traded)
    inputs = token_bytes * (heads.queries * heads.key_dim + heads.key_value_width)
    output = token_bytes * heads.queries * heads.value_dim
    if part.rotary:
        rotated = token_bytes * (heads.queries + heads.keys) * heads.key_dim
        tally.elementwise(2 * rotated, 2 * rotated)
    if part.sinks:
        tally.tensors.append(Tensor(heads.queries))
    if part.indexer:
        _add_indexer(tally, part, part.indexer)

    seen = _over_documents(setup, lambda length: keys_seen(part, length))
    flops = 2 * setup.tokens * heads.queries * seen * (heads.key_dim + heads.value_dim)
    tally.flops += flops
    tally.core_flops += flops
    tally.key_value_bytes += token_bytes * heads.key_value_width
    steps = setup.work.cp // traded
    if setup.work.flash_attention:
        tiled = min(seen + KEY_TILE, max(seen, _over_documents(setup, _earlier_keys)))
        widths = kernel_widths or (heads.key_dim, heads.value_dim)
        forward_s, backward_s = _flash_core(tally, heads, widths, tiled, inputs + output, steps)
        is_next_input = tally.trains and not setup.fp8 and setup.work.cp == 1
        tally.saved_bytes += output * (not is_next_input)
    else:
        forward_s, backward_s = _plain_core(tally, heads)
    tally.spend(FORWARD, forward_s, tally.core_launches)
    tally.spend(INPUT, backward_s, tally.core_launches)
    tally.core_s += forward_s
    tally.saved_bytes += inputs + tally.core_bytes
    tally.offloadable("core_attn", inputs)
    tally.offloadable("attn_proj", output)
    tally.stored_s += forward_s
    tally.stored_bytes += output
    trade_tokens(tally, traded, inputs, output)
    _ring(tally, steps, token_bytes * heads.key_value_width, forward_s, backward_s)


def keys_seen(part: Attending, length: int) -> float:
    """By a query of one document, on average."""
    if isinstance(part, CompressedAttentionSpec):
        pooled = _earlier_keys(length / part.stride, part.picked) if part.stride else 0
        return _earlier_keys(length, part.window) + pooled
    if part.chunked and part.window:
        chunks, rest = divmod(length, part.window)
        return (chunks * part.window**2 + rest**2) / length / 2
    return _earlier_keys(length, min(part.window or length, part.picked or length))


def _earlier_keys(length: float, most: float | None = None) -> float:
    span = min(most or length, length)
    return span * (1 - span / length / 2)


def _over_documents(setup: Setup, per_query: Callable[[int], float]) -> float:
    """The mean over the tokens being priced. No query sees another document's keys.

    `per_query` gives the mean over a document's first tokens.
    """
    work, total = setup.work, 0.0
    first, last = work.earlier_tokens, work.earlier_tokens + work.seq_len
    for start, end in pairwise(accumulate(work.documents or (last,), initial=0)):
        before, through = (min(token, end) - start for token in (first, last))
        total += sum(sign * n * per_query(n) for sign, n in ((-1, before), (1, through)) if n > 0)
    return total / work.seq_len


def _add_indexer(tally: Tally, part: Attending, indexer: IndexerSpec) -> None:
    """Every device scores all earlier keys. The indexer's own loss covers only the picked ones."""
    setup, kernels, stride = tally.setup, tally.setup.kernels, indexer.stride
    add_projections(tally, indexer.weights)
    scored = _over_documents(setup, lambda length: _earlier_keys(length / stride))
    picked = _over_documents(setup, lambda length: _earlier_keys(length / stride, part.picked))
    rows, widths = setup.tokens * indexer.heads, (indexer.head_dim, 0)
    queries = rows * indexer.head_dim * setup.value_bytes
    scores = setup.tokens * scored * FP32_BYTES
    picking_s = kernels.stream_s(TOP_K_READS * scores, 2)
    tally.spend(FORWARD, kernels.attention_s(rows, scored, widths, queries) + picking_s, 3)
    tally.spend(INPUT, 3 * kernels.attention_s(rows, picked, widths, queries), 3)
    tally.flops += 2 * rows * scored * indexer.head_dim / setup.work.tp / 3  # it has one pass
    tally.saved_bytes += queries + setup.tokens * min(part.picked or 0, 2 * scored) * INDEX_BYTES
    tally.need_scratch(FORWARD, 2 * scores)


def _flash_core(
    tally: Tally, heads: Heads, widths: tuple[int, int], keys: float, moved: float, steps: int
) -> tuple[float, float]:
    """One kernel for each step of the ring, whose partial outputs are then merged."""
    kernels, rows = tally.setup.kernels, tally.setup.tokens * heads.queries
    step_s = kernels.attention_s(rows, keys / steps, widths, moved)
    merge_s = (steps - 1) * kernels.stream_s(1.5 * moved)
    tally.core_bytes, tally.core_launches = rows * FP32_BYTES, 2 * steps
    tally.need_scratch(INPUT, moved + rows * heads.key_dim * FP32_BYTES)
    return steps * step_s + merge_s, BACKWARD_ATTENTION_FLOPS * steps * step_s + merge_s


def _plain_core(tally: Tally, heads: Heads) -> tuple[float, float]:
    """Every score is computed and stored, also those that a mask or a window hides."""
    setup, kernels, size = tally.setup, tally.setup.kernels, tally.setup.value_bytes
    count, queries = setup.sequences * heads.queries, setup.work.seq_len / setup.work.cp
    keys = setup.work.earlier_tokens + setup.work.seq_len
    scores = count * queries * keys

    def product_s(width: int, makes_scores: bool) -> float:
        shape = (queries, keys, width) if makes_scores else (queries, width, keys)
        moved = size * (scores + count * (queries + keys) * width)
        return kernels.matmul_s(shape, moved, count=count, widths=(width,))

    dropout = setup.dropout * (2 * size + 1)  # read, write, and the mask
    traffic = setup.framework.score_traffic * scores
    forward_s = product_s(heads.key_dim, True) + product_s(heads.value_dim, False)
    backward_s = product_s(heads.value_dim, True) + product_s(heads.value_dim, False)
    backward_s += 2 * product_s(heads.key_dim, False)
    context = count * queries * heads.value_dim * size  # is transposed, and its gradient too
    tally.elementwise(2 * context, 4 * context)
    tally.core_bytes = scores * (size + setup.dropout * (size + 1))
    tally.core_launches = 4 + setup.dropout
    tally.need_scratch(FORWARD, scores * size)
    tally.need_scratch(INPUT, 2 * scores * size)
    return (
        forward_s + kernels.stream_s(traffic * (2 * size + RANDOM_MASK_SLOWDOWN * dropout), 2),
        backward_s + kernels.stream_s(traffic * (3 * size + dropout), 2),
    )


def _trading_peers(setup: Setup, heads: Heads) -> int:
    """How many context-parallel devices trade tokens for heads; the rest of `cp` is a ring."""
    work = setup.work
    if work.cp_kind != "hybrid":
        return work.cp if work.cp_kind == "all_to_all" else 1
    sizes = divisors(math.gcd(work.cp, math.ceil(heads.keys)))
    return max(size for size in sizes if size <= setup.context_group.per_node)


def trade_tokens(tally: Tally, peers: int, input_bytes: float, output_bytes: float) -> None:
    """All-to-alls around a mixer that needs whole sequences, each with a copy into their order."""
    if peers == 1:
        return
    group = tally.setup.network.group(peers, tally.setup.work.tp)
    for size in (input_bytes, output_bytes):
        tally.elementwise(2 * size, 2 * size)
        for phase in (FORWARD, INPUT):
            tally.exchanges.append(Exchange("context", phase, "all_to_all", size, group))
            tally.need_scratch(phase, size)


def _ring(
    tally: Tally, steps: int, key_value_bytes: float, forward_s: float, backward_s: float
) -> None:
    """Keys and values pass from device to device, and in the backward their gradients too."""
    if steps == 1:
        return
    setup, overlap = tally.setup, tally.setup.framework.prefetch_overlap
    group = setup.network.group(steps, setup.work.tp * setup.work.cp // steps)
    for phase, payload, compute_s in (
        (FORWARD, key_value_bytes, forward_s),
        (INPUT, 2 * key_value_bytes, backward_s),
    ):
        step = Exchange("context", phase, "send", payload, group, compute_s / steps)
        tally.exchanges.append(step._replace(overlap=overlap, repeats=steps - 1))
        tally.need_scratch(phase, 2 * payload)
