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


def tally_layer(setup: Setup, layer: LayerSpec) -> Tally:
    tally = Tally(setup)
    for number, part in enumerate(layer.parts, 1):
        is_last = number == len(layer.parts)  # it takes the norms that are left
        for _ in range(layer.norms - number + 1 if is_last else number <= layer.norms):
            tally.norm(layer.norm)
        COSTS[type(part)](tally, part)
        tally.residual()
    tally.saved_bytes += setup.framework.extra_saved_bytes * setup.own_tokens * layer.norm.hidden
    return tally
