"""A tiny transformer, ragged batches, and the unsplit run that all layouts are compared with."""

import numpy as np

from pipesim import nn
from pipesim.nn.parallel.context import ParallelContext

LLAMA = {"layers": 4, "hidden": 8, "heads": 4, "kv_heads": 2, "head_dim": 4, "ffn_hidden": 12}
LLAMA |= {"vocab": 16, "gated_mlp": True}
LATENT = {"query_rank": 6, "kv_rank": 4, "rope_dim": 2, "value_dim": 6}
VARIANTS = {
    "llama": {},
    "gpt2": {"norm": "layer", "gated_mlp": False, "learned_positions": 8, "vocab": 17}
    | dict.fromkeys(["qkv_bias", "attention_output_bias", "mlp_bias", "tied_embeddings"], True),
    "gemma": {
        "qk_norm": True,
        "norms_per_layer": 4,
        "sliding_window": 2,
        "full_attention_every": 2,
    },
    "falcon": {"norms_per_layer": 1, "embedding_norm": True},
    "mixtral": {"experts": 4, "top_k": 2, "mlp_bias": True},
    "deepseek": {"experts": 4, "shared_experts": 1, "dense_layers": 1, "latent_attention": LATENT},
}


def transformer(variant="llama", changes=(), **options):
    return nn.Transformer(LLAMA | VARIANTS[variant] | dict(changes), **{"dtype": "fp64"} | options)


def ragged_batch(rows, length=4, seed=0):
    """Rows with different numbers of labelled tokens."""
    random = np.random.default_rng(seed)
    tokens, labels = random.integers(0, 16, (2, rows, length))
    labels[np.arange(length) >= random.integers(1, length + 1, (rows, 1))] = -100
    return tokens, labels


def per_token(net):
    return nn.WithLossCell(net, nn.CrossEntropyLoss(reduction="token_mean"))


def context(devices=1, zero=0, group=-1, threshold=0, **keys):
    if zero:
        keys["enable_parallel_optimizer"] = True
        keys["parallel_optimizer_config"] = {
            "optimizer_level": f"level{zero}",
            "optimizer_weight_shard_size": group,
            "parallel_optimizer_threshold": threshold,
        }
    return ParallelContext().updated(device_num=devices, **keys)


def unsplit(net, *batch):
    """The loss and gradients of the whole batch on one device, with a plain mean."""
    cell = nn.value_and_grad(nn.WithLossCell(net, nn.CrossEntropyLoss()))
    return cell(*batch)[0], cell.execution.gradients


def largest_error(arrays, reference):
    """Relative to each tensor's largest entry, or to the model's where a tensor is only noise."""
    assert arrays.keys() == reference.keys()
    largest = max(np.abs(array).max() for array in reference.values())
    scales = {name: np.abs(array).max() for name, array in reference.items()}
    return max(
        np.abs(arrays[name] - reference[name]).max() / (scale if scale > 1e-12 else largest)
        for name, scale in scales.items()
    )
