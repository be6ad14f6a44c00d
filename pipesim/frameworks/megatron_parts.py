"""The sizes at which Megatron can build and split each part of a layer."""

from __future__ import annotations

from collections.abc import Iterator

from pipesim.frameworks.framework import CP, EP, ETP, TP, Obstacle
from pipesim.model.mixers import DeltaNetSpec, MambaSpec, ShortConvSpec
from pipesim.model.parts import AttentionSpec, LatentAttentionSpec, MlpSpec, MoeSpec, Part
from pipesim.spec.job import Workload


def part_obstacles(work: Workload) -> Iterator[Obstacle]:
    model = work.model
    if model.attention_output_bias != model.mlp_bias or model.mlp_bias > model.qkv_bias:
        problem = "Megatron has biases everywhere, on queries, keys and values alone, or nowhere"
        yield Obstacle("model.mlp_bias", f"{problem}; give the three bias keys one value")
    if 0 < model.learned_positions < work.seq_len:
        problem = f"is more than the {model.learned_positions} positions that the model has learned"
        yield Obstacle("training.seq_len", f"{problem}; lower it")
    if model.indexer and work.cp > 1:
        yield Obstacle(CP, "Megatron's sparse attention gathers all keys on each device; use 1")
    if model.layer_pattern and work.tp_overlap and (model.mtp_layers or model.latent_attention):
        problem = "Megatron's hybrids lack it with prediction layers or latent attention"
        yield Obstacle("parallel.tp_overlap", f"{problem}; set it to false", (TP,))
    for part in model.spec.parts:
        for key, count, what, ways in _divisions(part, work):
            if count % ways:
                problem = f"Megatron cannot split {what} of {count} {ways} ways; use a divisor"
                yield Obstacle(key, problem, (TP,) * (key != TP))
        if isinstance(part, ShortConvSpec):
            yield Obstacle("model.layer_pattern", "Megatron has no short convolution")
        if isinstance(part, MoeSpec) and part.expert.bias and work.expert_tp > 1:
            yield Obstacle(ETP, "Megatron cannot split experts that have biases; use 1", (TP, EP))


def _divisions(part: Part, work: Workload) -> Iterator[tuple[str, int, str, int]]:
    """The key to change, a size, its name, and the number that must divide it."""
    tp, cp = work.tp, work.cp
    if isinstance(part, MlpSpec):
        yield TP, part.width, "an MLP's width", tp
    elif isinstance(part, MoeSpec):
        yield ETP, part.expert.width, "an expert's width", work.expert_tp
        yield TP, part.shared * part.shared_width, "the shared experts' width", tp
    elif isinstance(part, MambaSpec):
        yield TP, part.groups, "Mamba's group count", tp
        yield CP, part.heads, "Mamba's head count", tp * cp
        groups = max(1, part.groups // tp)  # which are repeated if the peers are more
        yield CP, max(groups, cp), "Mamba's groups or peers, a count", min(groups, cp)
    elif isinstance(part, DeltaNetSpec):
        yield CP, part.key_heads, "the delta net's key head count", tp * cp
    elif isinstance(part, AttentionSpec | LatentAttentionSpec) and work.cp_kind == "all_to_all":
        heads = part.kv_heads if isinstance(part, AttentionSpec) else part.heads
        yield CP, max(1, heads // tp), "a device's key-value head count", cp
