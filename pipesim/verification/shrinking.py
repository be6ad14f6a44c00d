"""Fewer devices, fewer layers and a narrower model, of the same kinds as a job's own."""

from __future__ import annotations

from dataclasses import replace
from itertools import cycle, islice

from pipesim.model.parts import MlpSpec
from pipesim.runtime.devices import Mesh
from pipesim.spec.job import Workload
from pipesim.spec.model import Model
from pipesim.spec.model_keys import DeltaNet, LatentAttention, Mamba
from pipesim.verification.halves import shared_stages

VOCAB = 32
_NOT_COMPUTED = ("compressed_attention", "indexer", "residual_streams", "layer_embedding")


def fewer_devices(work: Workload) -> Workload:
    """Two of each, but four replicas where they shard in several groups."""
    is_grouped = work.zero and work.zero_group and 1 < work.zero_group < work.dp
    tp, cp, ep, slices = (min(n, 2) for n in (work.tp, work.cp, work.ep, work.interleave_num))
    etp = work.etp and min(work.etp, 2)
    expert_devices = ep * (etp or tp) * min(work.expert_replicas, 2)
    dp = max(4 if is_grouped else min(work.dp, 2), expert_devices // (tp * cp))
    return replace(
        work,
        dp=max(dp, Mesh(cp, ep=ep, etp=etp).least_replicas(tp) // cp),
        tp=tp,
        cp=cp,
        ep=ep,
        etp=etp,
        zero_group=work.zero_group and min(work.zero_group, work.dp, 2),
        zero_threshold_kib=min(work.zero_threshold_kib, 1),  # the norms then stay whole
        bucket_mib=work.bucket_mib and 2**-8,  # so that a layer fills several buckets
        interleave_num=slices,
        micro_batch=slices,
        lora=work.lora and work.lora.model_copy(update={"rank": 2}),
    )


def fewer_layers(work: Workload, stages: int, shares: bool) -> tuple[tuple[int, ...], ...]:
    """Per stage, one recomputed layer if it has any, and one stored layer if it has any.

    Also gives the recomputed ones, and the stages that share their layer with the next.
    """
    model = work.model
    counts = [(work.layers_per_stage[s], work.recomputed_layers(s)) for s in range(stages)]
    recomputed = [int(redone > 0) for _, redone in counts]
    layers = [(redone > 0) + (count > redone) for count, redone in counts]
    has_halves = model.norms_per_layer > 1 and not (model.layer_pattern or model.layer_blocks)
    shared = shared_stages(layers, recomputed) if shares and has_halves else ()
    for stage in shared:
        layers[stage + 1] = recomputed[stage + 1] = 0
    kinds = len(set(model.layer_pattern or "")) or min(len(model.spec.kinds), 2)
    least = kinds + bool(work.frozen_layers)
    layers[layers.index(max(layers))] += max(0, least - sum(layers))
    return tuple(layers), tuple(recomputed), shared


def smaller_model(model: Model, small: Workload, layers: int, hidden: int, ranks: int) -> Model:
    """For the devices of `small`. Parts that no cell computes are left out."""
    groups = max(2, small.tp * (1 if small.cp_kind == "ring" else small.cp))
    heads, width, latent = 2 * groups, hidden // 4, model.latent_attention
    symbols = model.layer_pattern or model.layer_blocks or ""
    pattern = islice(cycle(dict.fromkeys(model.layer_pattern or "")), layers)
    has_mlp = any(isinstance(part, MlpSpec) for part in model.spec.parts)
    is_limited = model.top_groups and model.top_groups < model.expert_groups
    mamba = {"heads": heads, "head_dim": width, "state": 2, "groups": groups}
    delta = {"key_heads": groups, "key_dim": 2, "value_heads": heads, "value_dim": width}
    sizes = dict.fromkeys(_NOT_COMPUTED) | {
        "name": "twin",
        "source": None,
        "layers": layers,
        "layer_pattern": "".join(pattern) or None,
        "layer_changes": (),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": heads if model.kv_heads == model.heads else groups,
        "head_dim": width,
        "value_dim": model.value_dim and width // 2,
        "qk_norm_across_heads": False,
        "activation_parameters": 0,
        "vocab": max(VOCAB, small.vocab_parallel * ranks * small.tp),
        "ffn_hidden": 2 * hidden,
        "expert_ffn_hidden": hidden,
        "shared_ffn_hidden": None,
        "expert_latent": model.expert_latent and hidden // 2,
        "experts": 4 * bool(model.experts),
        "expert_groups": 2 if is_limited else 1,
        "top_groups": 1,
        "zero_experts": min(model.zero_experts, 1),
        "top_k": min(model.top_k, 2),
        "shared_experts": min(model.shared_experts, 1),
        "dense_layers": int(bool(model.experts and has_mlp and not symbols)),
        "mtp_layers": min(model.mtp_layers, 2) * (not small.vocab_parallel),
        "latent_attention": latent
        and LatentAttention(
            query_rank=min(latent.query_rank, 8), kv_rank=8, rope_dim=2, value_dim=4
        ),
        "mamba": (model.mamba or Mamba.parse({})).model_copy(update=mamba),
        "delta_net": (model.delta_net or DeltaNet.parse({})).model_copy(update=delta),
        "sliding_window": model.sliding_window and max(2, small.seq_len // 2),
        "full_attention_every": model.full_attention_every and 2,
        "learned_positions": model.learned_positions and small.seq_len,
    }
    return model.model_copy(update=sizes)
