"""The rules that only one family has."""

from __future__ import annotations

from collections import defaultdict

from pipesim.formats.hf.layers import (
    Flat,
    change,
    full_layers,
    kinds,
    listed,
    numbers,
    set_dense,
    set_pattern,
    wide_shared,
)
from pipesim.formats.keys import Keys
from pipesim.spec import values

_NEMOTRON_BLOCKS = {"linear_attention": "M", "mamba": "M", "moe": "E", "mlp": "-"}


def mamba_head_dim(config: Keys) -> int:
    if config.word("mamba_head_dim|mamba_d_head", "auto") != "auto":
        return config.whole("mamba_head_dim|mamba_d_head", 64)
    inner = config.whole("mamba_expand", 2) * config.whole("hidden_size", 1)
    return config.whole("mamba_d_ssm", inner) // config.whole("mamba_n_heads", 128)


def lfm_width(config: Keys) -> int:
    width = config.whole("block_ff_dim|intermediate_size", 1)
    unit = config.whole("block_multiple_of", 256)
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    scaled = int(config.read("block_ffn_dim_multiplier", values.number, 1) * (2 * width // 3))
    return scaled + -scaled % unit


def nemotron_pattern(model: Flat, config: Keys) -> None:
    blocks = config.get("layers_block_type", [])
    symbols = "".join(
        _NEMOTRON_BLOCKS.get(str(block), "*") for block in blocks * isinstance(blocks, list)
    )
    set_pattern(model, symbols or config.word("hybrid_override_pattern", "me*-").upper())


def granite_shared(model: Flat, config: Keys) -> None:
    width = config.whole("shared_intermediate_size", 0, low=0)
    model["shared_ffn_hidden" if model.get("experts") else "ffn_hidden"] = width
    wide_shared(model, config)


def olmo_delta_net(model: Flat, _: Keys) -> None:
    """Unless they are stated, its keys take three quarters of the hidden size."""
    heads = model.get("delta_net.key_heads") or model["heads"]
    size = model.get("delta_net.key_dim") or 3 * model["hidden"] // 4 // heads
    usual = {
        "key_heads": heads,
        "key_dim": size,
        "value_heads": model["heads"],
        "value_dim": 2 * size,
    }
    for key, value in usual.items():
        model[f"delta_net.{key}"] = model.get(f"delta_net.{key}") or value


def qwen_dense_layers(model: Flat, config: Keys) -> None:
    step, only = config.whole("decoder_sparse_step", 1), listed(config, "mlp_only_layers") or ()
    set_dense(model, (n for n in numbers(model) if n in only or (n + 1) % step))


def llama4_experts(model: Flat, config: Keys) -> None:
    step, routed = config.whole("interleave_moe_layer_step", 1), listed(config, "moe_layers")
    sparse = numbers(model)[step - 1 :: step] if routed is None else routed
    set_dense(model, {*numbers(model)} - {*sparse})


def ernie_experts(model: Flat, config: Keys) -> None:
    first = config.whole("moe_layer_start_index", 1, low=0)
    step = config.whole("moe_layer_interval", 1)
    last = config.whole("moe_layer_end_index", -1, low=-1) % model["layers"]
    set_dense(model, (n for n in numbers(model) if (n + 1) % step or not first <= n <= last))


def shared_indexers(model: Flat, config: Keys) -> None:
    period = config.whole("index_topk_freq", 1)
    usual = ["shared" if max(n - 1, 0) % period else "full" for n in numbers(model)]
    given = kinds(model, config, "indexer_types") or usual
    change(model, (n for n, kind in enumerate(given) if kind == "shared"), index="earlier")


def compressors(model: Flat, config: Keys) -> None:
    """Only the layers that pool few tokens into a key have an indexer."""
    fine = config.whole("compress_rates.compressed_sparse_attention", 4)
    coarse = config.whole("compress_rates.heavily_compressed_attention", 128)
    by_kind = {"compressed_sparse_attention": fine, "heavily_compressed_attention": coarse}
    strides = [by_kind.get(kind, 0) for kind in kinds(model, config, "layer_types")]
    usual = [fine if n > 2 and n % 2 else coarse for n in numbers(model)]
    strides = strides or [*(listed(config, "compress_ratios") or usual)][: model["layers"]]
    model["indexer.stride"] = model["compressed_attention.stride"] = fine
    for stride in sorted({*strides} - {fine}):
        alike = (n for n, own in enumerate(strides) if own == stride)
        change(model, alike, stride=stride, index="none")


def mimo_windows(model: Flat, config: Keys) -> None:
    full = full_layers(model, config)
    if not config.get("layer_types"):
        full = [n for n in numbers(model) if n == 0 or (n + 1) % 6 == 0]
        change(model, full, sliding_window=0)
    windowed = (n for n in numbers(model) if n not in full)
    kv_heads = 2 * (model.get("kv_heads") or model["heads"])
    change(model, windowed, kv_heads=kv_heads, attention_sinks=True)


def gemma4_layers(model: Flat, config: Keys) -> None:
    has_experts, reuses_keys = config.flag("enable_moe_block"), config.flag("attention_k_eq_v")
    model |= {"layer_blocks": "*-E"} if has_experts else dict.fromkeys(("experts", "top_k"))
    # The router's scale is as large as a norm.
    model["norms_per_layer"] = 4 + 4 * has_experts + bool(model.get("layer_embedding"))
    model["router_bias"] = has_experts
    by_layer, sizes = config.section("per_layer_config"), defaultdict(list)
    full = sorted({*full_layers(model, config), model["layers"] - 1})
    for layer in full:
        names = (name for name in by_layer.entries if name.lstrip("0") == f"{layer or ''}")
        own = next(map(by_layer.section, names), None)
        head_dim = config.whole("global_head_dim", 512)
        kv_heads = config.whole("num_global_key_value_heads", 0) * reuses_keys
        if by_layer.entries:
            head_dim, kv_heads = (
                own.whole(key, 0) if own else 0 for key in ("head_dim", "num_key_value_heads")
            )
        sizes[head_dim, kv_heads].append(layer)
    for (head_dim, kv_heads), layers in sizes.items():
        keys = {"head_dim": head_dim, "kv_heads": kv_heads, "keys": reuses_keys and "shared"}
        change(model, layers, **{key: value for key, value in keys.items() if value})
    sharing = numbers(model)[model["layers"] - config.whole("num_kv_shared_layers", 0, low=0) :]
    wider = {"ffn_hidden": 2 * model["ffn_hidden"]} if config.flag("use_double_wide_mlp") else {}
    change(model, sharing, keys="earlier", **wider)
