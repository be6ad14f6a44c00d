"""From a model's keys to its list of layers. Nothing else works out what layer n is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from pipesim.model import mixers, parts
from pipesim.model.layers import LayerSpec, ModelSpec
from pipesim.model.parts import Part, ProjectionsSpec
from pipesim.spec.model_keys import DeltaNet, LayerChange, Mamba, ModelKeys

Changes = tuple[tuple[str, Any], ...]


def build_spec(model: ModelKeys) -> ModelSpec:
    hidden, norm, streams = model.hidden, _norm(model), model.residual_streams
    layer = cache(lambda blocks, changes: _layer(model, blocks, changes))
    layers = tuple(layer(*described) for described in _described_layers(model))
    first_norm = norm if model.embedding_norm else None
    sizes = hidden, model.vocab
    return ModelSpec(
        parts.EmbeddingSpec(
            *sizes, model.learned_positions, first_norm, model.layer_embedding or 0
        ),
        layers,
        parts.HeadSpec(
            *sizes,
            None if streams and streams.rank else norm,
            model.tied_embeddings,
            _stream_mixer(model, writes=False),
        ),
        tuple(_prediction(model, layers) for _ in range(model.mtp_layers)),
        model.mtp_tied,
        streams.count if streams else 1,
    )


def _described_layers(model: ModelKeys) -> Iterator[tuple[str, Changes]]:
    """Each layer's symbols, and the keys in which it differs from the model."""
    changes: dict[int, dict[str, Any]] = defaultdict(dict)
    for change in model.layer_changes:
        given = change.model_dump(exclude={"layers"}, exclude_none=True)
        for number in change.layers:
            changes[number] |= given
    usual, attentions = model.layer_blocks or ("*E" if model.experts else "*-"), 0
    for number, blocks in enumerate(model.layer_pattern or [usual] * model.layers):
        attentions += "*" in blocks
        is_full = model.full_attention_every and attentions % model.full_attention_every == 0
        own = ({"sliding_window": 0} if is_full else {}) | changes[number]
        is_dense = own.get("dense", number < model.dense_layers)
        yield blocks.replace("E", "-") if is_dense else blocks, tuple(own.items())


def _layer(model: ModelKeys, blocks: str, changes: Changes) -> LayerSpec:
    own = LayerChange.model_construct(layers=(), **dict(changes))
    model = model.model_copy(update={k: v for k, v in changes if k in ModelKeys.model_fields})
    built = [_PARTS[symbol](model, own) for symbol in blocks]
    norms = 1 if model.layer_pattern else model.norms_per_layer
    if width := model.layer_embedding:
        matrices = (model.hidden, width), (model.hidden, width), (width, model.hidden)
        table = model.vocab * width
        built.append(ProjectionsSpec("per-layer embeddings", matrices, 0, 2 * width, table))
    if mixer := _stream_mixer(model, writes=True):
        built += [mixer] * len(blocks)
        norms *= not (model.residual_streams and model.residual_streams.rank)
    return LayerSpec(tuple(built), _norm(model), norms)


def _prediction(model: ModelKeys, layers: tuple[LayerSpec, ...]) -> LayerSpec:
    """Norms and joins the hidden state and the next token, runs one more layer, and norms again.

    In a pattern, that layer is attention (or else the first mixer) and experts or an MLP.
    """
    last = layers[-1]
    if pattern := model.layer_pattern:
        preferred = ("*" + pattern.replace("E", "").replace("-", ""), "E-")
        chosen = [next((s for s in symbols if s in pattern), "") for symbols in preferred]
        blocks = [layers[pattern.rindex(symbol)] for symbol in chosen if symbol]
        joined = tuple(part for block in blocks for part in block.parts)
        last = replace(last, parts=joined, norms=sum(block.norms for block in blocks))
    join = ProjectionsSpec("multi-token prediction", ((2 * model.hidden, model.hidden),))
    return replace(last, parts=(join, *last.parts), norms=last.norms + 3)


def _norm(model: ModelKeys) -> parts.NormSpec:
    return parts.NormSpec(model.hidden, bias=model.norm == "layer")


def _stream_mixer(model: ModelKeys, writes: bool) -> ProjectionsSpec | None:
    """Reads a block's input off the streams and, except before the head, writes its output back."""
    if not (streams := model.residual_streams):
        return None
    count, rank, wide = streams.count, streams.rank, streams.count * model.hidden
    if rank:
        matrices = ((wide, rank), (rank, wide), (wide, count))[: 2 + writes]
        return ProjectionsSpec("residual streams", matrices, wide, 2 * wide)
    outputs = count * (2 + count) if writes else count
    return ProjectionsSpec("residual streams", ((wide, outputs),), outputs + 1 + 2 * writes, wide)


def _attention(model: ModelKeys, own: LayerChange) -> Part:
    indexer = model.indexer if own.index != "none" else None
    common: dict[str, Any] = {
        "hidden": model.hidden,
        "heads": model.heads,
        "head_dim": model.head_dim,
        "window": model.sliding_window or None,
        "chunked": model.chunked_window and bool(model.sliding_window),
        "rotary": not model.learned_positions,
        "output_bias": model.attention_output_bias,
        "sinks": model.attention_sinks,
        "picked": indexer and indexer.top_k,
        "indexer": _indexer(model) if own.index in (None, "own") else None,
    }
    if model.latent_attention:
        return parts.LatentAttentionSpec(**common, **dict(model.latent_attention))
    if compressed := model.compressed_attention:
        stride = compressed.stride if own.stride is None else own.stride
        pooling = _compressor(model.hidden, model.head_dim, stride, overlaps=bool(indexer))
        sizes: dict[str, Any] = dict(compressed)
        sizes |= {"stride": stride, "compressor": pooling if stride else None}
        return mixers.CompressedAttentionSpec(**common, **sizes)
    return parts.AttentionSpec(
        **common,
        kv_heads=model.kv_heads,
        value_dim=model.value_dim or model.head_dim,
        qkv_bias=model.qkv_bias,
        qk_norm=model.qk_norm,
        norm_across_heads=model.qk_norm_across_heads,
        gate=model.attention_gate,
        keys=own.keys or "own",
    )


def _compressor(hidden: int, head_dim: int, stride: int, overlaps: bool) -> ProjectionsSpec:
    """A key and its weight in the pool, for one pool or for two that overlap."""
    width = (1 + overlaps) * head_dim
    return ProjectionsSpec("compressor", ((hidden, 2 * width),), stride * width + head_dim, width)


def _indexer(model: ModelKeys) -> parts.IndexerSpec | None:
    """With a low-rank query, as in DeepSeek's models, it reads that and weighs its heads."""
    if not (keys := model.indexer):
        return None
    hidden, size, low_rank = model.hidden, keys.head_dim, model.latent_attention
    key = ProjectionsSpec("indexer", ((hidden, size),), 2 * size)
    if model.compressed_attention:
        key = _compressor(hidden, size, keys.stride, overlaps=True)
    matrices = [(hidden, keys.heads * size)]
    if queries := low_rank or model.compressed_attention:
        matrices = [(queries.query_rank or hidden, keys.heads * size), (hidden, keys.heads)]
    weights = replace(key, name="indexer", matrices=(*key.matrices, *matrices))
    return parts.IndexerSpec(keys.heads, size, keys.stride, weights)


def _mamba(model: ModelKeys, _: LayerChange) -> Part:
    keys = model.mamba or Mamba.parse({})
    heads = keys.heads or max(1, 2 * model.hidden // keys.head_dim)
    return mixers.MambaSpec(hidden=model.hidden, **dict(keys.model_copy(update={"heads": heads})))


def _delta_net(model: ModelKeys, _: LayerChange) -> Part:
    return mixers.DeltaNetSpec(hidden=model.hidden, **dict(model.delta_net or DeltaNet.parse({})))


def _mlp(model: ModelKeys, hidden: int, width: int) -> parts.MlpSpec:
    return parts.MlpSpec(
        hidden, width, model.gated_mlp, model.mlp_bias, model.activation_parameters
    )


def _experts(model: ModelKeys, _: LayerChange) -> Part:
    return parts.MoeSpec(
        model.hidden,
        model.experts,
        model.top_k,
        _mlp(model, model.expert_latent or model.hidden, model.expert_ffn_hidden),
        shared=model.shared_experts,
        shared_gate=model.shared_expert_gate,
        shared_width=model.shared_ffn_hidden or model.expert_ffn_hidden,
        groups=model.expert_groups,
        top_groups=model.top_groups or model.expert_groups,
        router_bias=model.router_bias,
        zero_experts=model.zero_experts,
    )


_PARTS: dict[str, Callable[[ModelKeys, LayerChange], Part]] = {
    "*": _attention,
    "M": _mamba,
    "G": _delta_net,
    "C": lambda model, _: mixers.ShortConvSpec(model.hidden, model.conv_taps or 3),
    "-": lambda model, _: _mlp(model, model.hidden, model.ffn_hidden),
    "E": _experts,
}
