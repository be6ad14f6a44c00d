"""The operators of each part of a layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pipesim.cost.operators import Tally
from pipesim.cost.parts import attention, mixers, mlp, moe
from pipesim.cost.setup import Setup
from pipesim.model import parts
from pipesim.model.layers import LayerSpec
from pipesim.model.mixers import CompressedAttentionSpec, DeltaNetSpec, MambaSpec, ShortConvSpec

COSTS: dict[type[parts.Part], Callable[[Tally, Any], None]] = {
    parts.AttentionSpec: attention.add_attention,
    parts.LatentAttentionSpec: attention.add_latent_attention,
    CompressedAttentionSpec: attention.add_compressed_attention,
    MambaSpec: mixers.add_mamba,
    DeltaNetSpec: mixers.add_delta_net,
    ShortConvSpec: mixers.add_short_conv,
    parts.ProjectionsSpec: mlp.add_projections,
    parts.MlpSpec: mlp.add_mlp,
    parts.MoeSpec: moe.add_moe,
}
# As cuda_graphs and recompute_modules call them; any other is attn. Experts name their own.
MODULES: dict[type[parts.Part], str] = {parts.MlpSpec: "mlp", parts.MoeSpec: "", MambaSpec: "mamba"}


def tally_layer(setup: Setup, layer: LayerSpec) -> Tally:
    tally = Tally(setup, trains=not (layer.frozen or setup.work.lora), adapts=not layer.frozen)
    normed_bytes = setup.own_hidden_bytes / (1 + setup.fp8)
    for number, part in enumerate(layer.parts, 1):
        name = MODULES.get(type(part), "attn")
        is_last = number == len(layer.parts)  # it takes the norms that are left
        for _ in range(layer.norms - number + 1 if is_last else number <= layer.norms):
            with tally.module("layernorm", frees=normed_bytes):
                tally.norm(layer.norm)
        if number <= layer.norms:
            norm = "mlp_norm" if name in ("mlp", "") else "attn_norm"
            tally.offloadable(norm, setup.own_hidden_bytes)
        with tally.module(name, keeps=normed_bytes):
            COSTS[type(part)](tally, part)
        tally.residual()
    copies = setup.framework.extra_saved_bytes * min(1, len(layer.parts) / 2)
    tally.saved_bytes += copies * setup.own_tokens * layer.norm.hidden
    return tally
