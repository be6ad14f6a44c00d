"""LoRA: two thin products beside a frozen matrix, which memory and launches limit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pipesim.cost.operators import FORWARD, INPUT, Exchange, Split, Tally, Tensor
from pipesim.spec.techniques import LoraTarget


def project(
    tally: Tally,
    target: LoraTarget,
    inputs: float,
    parts: Sequence[float],
    split: Split,
    **how: Any,
) -> None:
    """`Tally.linear`, with an adapter if the job has one on `target`."""
    tally.linear(inputs, parts, split, **how)
    setup = tally.setup
    tokens = setup.own_tokens if split == "none" else setup.tokens
    add_adapter(tally, target, (tokens, inputs, parts), split)


def add_adapter(
    tally: Tally,
    target: LoraTarget,
    sizes: tuple[float, float, Sequence[float]],
    split: Split,
    routed: bool = False,
) -> None:
    """`sizes` are one device's tokens, inputs and outputs. Both factors are split over its peers.

    Megatron gives a fused matrix one adapter; Hugging Face's models have one for each part.
    """
    setup, lora = tally.setup, tally.setup.work.lora
    if not (lora and tally.adapts and target in lora.targets):
        return
    (tokens, inputs, parts), size = sizes, setup.value_bytes
    peers = 1 if split == "none" else setup.work.expert_tp if routed else setup.work.tp
    input_peers, output_peers = (peers, 1) if split == "columns" else (1, peers)
    thin = tokens * lora.rank * size
    read = tokens * inputs * size
    # A flash kernel has kept its output already.
    saved = 0 if target == "proj" and tally.core_s and setup.work.flash_attention else read
    tally.kept_bytes += read
    tally.trains = True
    for outputs in parts if setup.framework.family == "torch" else [sum(parts)]:
        for shape in ((inputs, lora.rank), (lora.rank, outputs)):
            tally.products(tokens, *shape, fp8=False)
        written = tokens * outputs * size
        # Its result is added to the matrix's, and so is its gradient of the input.
        tally.elementwise(3 * written, 3 * read, saved + thin)
        tally.kept_bytes += written + 2 * thin
        saved = 0
        for width in (inputs / input_peers, outputs / output_peers):
            tally.tuned.append(Tensor(lora.rank * width, routed, partial=split == "none"))
        for phase in (FORWARD, INPUT) if peers > 1 else ():
            group = setup.network.group(peers, 1)
            tally.exchanges.append(Exchange("tensor", phase, "all_reduce", thin, group))
    tally.trains = False
