"""The operators of each part of a layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pipesim.cost.operators import Tally
from pipesim.cost.parts import attention, mlp, moe
from pipesim.cost.setup import Setup
from pipesim.model import parts
from pipesim.model.layers import LayerSpec

COSTS: dict[type[parts.Part], Callable[[Tally, Any], None]] = {
    parts.AttentionSpec: attention.add_attention,
    parts.LatentAttentionSpec: attention.add_latent_attention,
    parts.MlpSpec: mlp.add_mlp,
    parts.MoeSpec: moe.add_moe,
}
# As cuda_graphs and recompute_modules call them; any other is attn. Experts name their own.
MODULES: dict[type[parts.Part], str] = {parts.MlpSpec: "mlp", parts.MoeSpec: ""}


def tally_layer(setup: Setup, layer: LayerSpec) -> Tally:
    tally = Tally(setup)
    for number, part in enumerate(layer.parts, 1):
        is_last = number == len(layer.parts)  # it takes the norms that are left
        for _ in range(layer.norms - number + 1 if is_last else number <= layer.norms):
            with tally.module("layernorm", frees=setup.own_hidden_bytes / (1 + setup.fp8)):
                tally.norm(layer.norm)
        name = MODULES.get(type(part), "attn")
        tally.offloadable(
            "mlp_norm" if name in ("mlp", "") else "attn_norm", setup.own_hidden_bytes
        )
        with tally.module(name, keeps=setup.own_hidden_bytes / (1 + setup.fp8)):
            COSTS[type(part)](tally, part)
        tally.residual()
    tally.saved_bytes += setup.framework.extra_saved_bytes * setup.own_tokens * layer.norm.hidden
    return tally
