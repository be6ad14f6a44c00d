"""The kinds of softmax attention: their projections around one core."""

from __future__ import annotations

from pipesim.cost.operators import FORWARD, INPUT, Exchange, Tally, Tensor
from pipesim.cost.parts.adapters import project
from pipesim.cost.parts.attention_core import Heads, add_core
from pipesim.cost.parts.mlp import add_projections
from pipesim.model.mixers import CompressedAttentionSpec
from pipesim.model.parts import AttentionSpec, LatentAttentionSpec


def add_attention(tally: Tally, part: AttentionSpec) -> None:
    setup, tp = tally.setup, tally.setup.work.tp
    heads = Heads(part.heads // tp, max(1, part.kv_heads // tp), part.head_dim, part.value_dim)
    widths = [width / tp for width in part.projected]
    redone = sum(widths[1:2]) / sum(widths)
    project(tally, "qkv", part.hidden, widths, "columns", bias=part.qkv_bias, redone=redone)
    if tp > part.kv_heads:  # each device has a slice of a key head, so the outputs are gathered
        size, group = tp * sum(widths) * setup.tokens * setup.value_bytes, setup.tensor_group
        tally.exchanges.append(Exchange("tensor", FORWARD, "all_gather", size, group))
        tally.exchanges.append(Exchange("tensor", INPUT, "reduce_scatter", size, group))
    tally.offloadable("qkv_linear", setup.own_hidden_bytes / (1 + setup.fp8))
    for count in part.normed_heads:
        own = max(1, count // tp)
        spanned = own if part.norm_across_heads else 1
        tally.inner_norm(setup.tokens * own / spanned, spanned * part.head_dim)
    add_core(tally, part, heads)
    width = heads.queries * heads.value_dim
    if part.gate:
        size = setup.tokens * width * setup.value_bytes
        tally.elementwise(3 * size, 5 * size, saved=2 * size)
    project(tally, "proj", width, [part.hidden], "rows", bias=part.output_bias, redone=1)


def add_latent_attention(tally: Tally, part: LatentAttentionSpec) -> None:
    """Every device computes the low-rank vectors; only their expansions are split."""
    setup, count = tally.setup, part.heads // tally.setup.work.tp
    heads = Heads(count, count, part.head_dim + part.rope_dim, part.value_dim)
    if part.query_rank:
        _compress(tally, part.hidden, part.query_rank, saves_input=True)
    _compress(tally, part.hidden, part.kv_rank, part.rope_dim)
    tally.offloadable("qkv_linear", setup.own_hidden_bytes / (1 + setup.fp8))
    expanded = count * heads.key_dim + heads.key_value_width
    with tally.module("mla_up_proj", frees=setup.tokens * expanded * setup.value_bytes):
        for inputs, width in (
            (part.query_rank or part.hidden, heads.key_dim),
            (part.kv_rank, part.head_dim + part.value_dim),
        ):
            project(tally, "qkv", inputs, [count * width], "columns", redone=1)
    # Sparse kernels share each picked key among the heads, so they attend to the low-rank vector.
    absorbed = (part.kv_rank + part.rope_dim, part.kv_rank) if part.picked else None
    add_core(tally, part, heads, kernel_widths=absorbed)
    width = count * part.value_dim
    project(tally, "proj", width, [part.hidden], "rows", bias=part.output_bias, redone=1)


def add_compressed_attention(tally: Tally, part: CompressedAttentionSpec) -> None:
    tp = tally.setup.work.tp
    heads = Heads(part.heads // tp, 0.5, part.head_dim, part.head_dim)  # one tensor serves as both
    width, groups = heads.queries * part.head_dim, part.output_groups // tp
    _compress(tally, part.hidden, part.query_rank, saves_input=True)
    project(tally, "qkv", part.query_rank, [width], "columns", redone=1)
    _compress(tally, part.hidden, part.head_dim)
    if part.compressor:
        add_projections(tally, part.compressor)
    add_core(tally, part, heads)
    sizes = tally.setup.tokens, width / groups, part.output_rank
    tally.products(*sizes, fp8=tally.setup.fp8, experts=groups)
    tally.tensors.append(Tensor(width * part.output_rank))
    tally.saved_bytes += tally.setup.tokens * width * tally.setup.value_bytes * tally.trains
    project(tally, "proj", groups * part.output_rank, [part.hidden], "rows", redone=1)


def _compress(
    tally: Tally, hidden: int, rank: int, unnormed: int = 0, saves_input: bool = False
) -> None:
    project(tally, "qkv", hidden, [rank + unnormed], "none", saves_input=saves_input)
    tally.inner_norm(tally.setup.own_tokens, rank)
