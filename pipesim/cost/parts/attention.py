"""The attention half of a layer: projections, and a flash or plain core with its context ring."""

from __future__ import annotations

from typing import NamedTuple

from pipesim.cost.kernels import BACKWARD_ATTENTION_FLOPS
from pipesim.cost.operators import FORWARD, INPUT, Exchange, Tally
from pipesim.cost.setup import FP32_BYTES
from pipesim.model.parts import Attending, AttentionSpec, LatentAttentionSpec

RANDOM_MASK_SLOWDOWN = 2.0  # drawing dropout's mask takes about as long again as moving its bytes


class Heads(NamedTuple):
    """One device's share."""

    queries: int
    keys: int
    key_dim: int
    value_dim: int

    @property
    def key_value_width(self) -> int:
        return self.keys * (self.key_dim + self.value_dim)


def add_attention(tally: Tally, part: AttentionSpec) -> None:
    setup = tally.setup
    tp, size = setup.work.tp, part.head_dim
    heads = Heads(part.heads // tp, part.kv_heads // tp, size, size)
    parts = [heads.queries * size, heads.keys * size, heads.keys * size]
    tally.linear(part.hidden, parts, "columns", bias=part.qkv_bias, redone=parts[1] / sum(parts))
    for count in (heads.queries, heads.keys) if part.qk_norm else ():
        tally.inner_norm(setup.tokens * count, size)
    _attend(tally, part, heads)


def add_latent_attention(tally: Tally, part: LatentAttentionSpec) -> None:
    """Every device computes the low-rank vectors; only their expansions are split."""
    setup = tally.setup
    count = part.heads // setup.work.tp
    heads = Heads(count, count, part.head_dim + part.rope_dim, part.value_dim)

    def compress(rank: int, unnormed: int, saves_input: bool) -> None:
        tally.linear(part.hidden, [rank + unnormed], "none", saves_input=saves_input)
        tally.inner_norm(setup.own_tokens, rank)

    if part.query_rank:
        compress(part.query_rank, 0, saves_input=True)
    tally.linear(part.query_rank or part.hidden, [count * heads.key_dim], "columns", redone=1)
    compress(part.kv_rank, part.rope_dim, saves_input=False)
    tally.linear(part.kv_rank, [count * (part.head_dim + part.value_dim)], "columns", redone=1)
    _attend(tally, part, heads)


def _attend(tally: Tally, part: Attending, heads: Heads) -> None:
    """From queries, keys and values to the output."""
    setup = tally.setup
    token_bytes = setup.tokens * setup.value_bytes
    inputs = token_bytes * (heads.queries * heads.key_dim + heads.key_value_width)
    output = token_bytes * heads.queries * heads.value_dim
    if part.rotary:
        rotated = token_bytes * (heads.queries + heads.keys) * heads.key_dim
        tally.elementwise(2 * rotated, 2 * rotated)

    length = setup.work.seq_len
    span = min(part.window or length, length)
    keys_seen = span * (1 - span / length / 2)  # on average, under the causal mask
    rows = setup.tokens * heads.queries
    tally.flops += 2 * rows * keys_seen * (heads.key_dim + heads.value_dim)
    if setup.work.flash_attention:
        forward_s, backward_s = _flash_core(tally, heads, keys_seen, inputs + output)
        tally.saved_bytes += output * (setup.fp8 or setup.work.cp > 1)  # else the next one's input
    else:
        forward_s, backward_s = _plain_core(tally, heads)
    tally.spend(FORWARD, forward_s, tally.core_launches)
    tally.spend(INPUT, backward_s, tally.core_launches)
    tally.core_s = forward_s
    tally.saved_bytes += inputs + tally.core_bytes
    tally.stored_s += forward_s
    tally.stored_bytes += output
    _ring(tally, token_bytes * heads.key_value_width, forward_s, backward_s)

    width = heads.queries * heads.value_dim
    tally.linear(width, [part.hidden], "rows", bias=part.output_bias, redone=1)


def _flash_core(tally: Tally, heads: Heads, keys_seen: float, moved: float) -> tuple[float, float]:
    """One kernel for each step of the ring, whose partial outputs are then merged."""
    setup, kernels, steps = tally.setup, tally.setup.kernels, tally.setup.work.cp
    rows = setup.tokens * heads.queries
    step_s = kernels.attention_s(rows, keys_seen / steps, (heads.key_dim, heads.value_dim), moved)
    merge_s = (steps - 1) * kernels.stream_s(1.5 * moved)
    tally.core_bytes, tally.core_launches = rows * FP32_BYTES, 2 * steps
    tally.need_scratch(INPUT, moved + rows * heads.key_dim * FP32_BYTES)
    return steps * step_s + merge_s, BACKWARD_ATTENTION_FLOPS * steps * step_s + merge_s


def _plain_core(tally: Tally, heads: Heads) -> tuple[float, float]:
    """Every score is computed and stored, also those that a mask or a window hides."""
    setup, kernels, size = tally.setup, tally.setup.kernels, tally.setup.value_bytes
    count, keys = setup.sequences * heads.queries, setup.work.seq_len
    queries = keys / setup.work.cp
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


def _ring(tally: Tally, key_value_bytes: float, forward_s: float, backward_s: float) -> None:
    """Keys and values pass from device to device, and in the backward their gradients too."""
    setup, steps = tally.setup, tally.setup.work.cp
    if steps == 1:
        return
    for phase, payload, compute_s in (
        (FORWARD, key_value_bytes, forward_s),
        (INPUT, 2 * key_value_bytes, backward_s),
    ):
        overlap = setup.framework.prefetch_overlap
        step = Exchange("context", phase, "send", payload, setup.context_group, compute_s / steps)
        tally.exchanges.append(step._replace(overlap=overlap, repeats=steps - 1))
        tally.need_scratch(phase, 2 * payload)
