"""Lets two stages of a twin share one layer, cut between its attention and its MLP.

Each stage still has weights and a residual block, and the twin runs in half the time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pipesim import nn
from pipesim.spec.job import Workload


def shared_stages(layers: Sequence[int], recomputed: Sequence[int]) -> tuple[int, ...]:
    """The first of each pair of neighbours that both have one layer and recompute alike."""
    firsts: list[int] = []
    for stage in range(len(layers) - 1):
        is_alike = layers[stage] == layers[stage + 1] == 1
        if is_alike and recomputed[stage] == recomputed[stage + 1] and firsts[-1:] != [stage - 1]:
            firsts.append(stage)
    return tuple(firsts)


def move_mlps_on(network: nn.Transformer, work: Workload, stages: Sequence[int]) -> None:
    """Put the MLP of each such stage's last layer on the next stage."""
    names = {parameter: parameter.name for parameter in network.get_parameters()}
    cut = {work.layers_of(stage)[-1]: stage for stage in stages}
    cells: list[nn.Cell] = []
    for number, layer in enumerate(network.layers):
        cells += _halves(layer, cut[number]) if number in cut else [layer]
    network.layers = nn.SequentialCell(cells)
    for parameter, name in names.items():  # containers rename what they are given
        parameter.name = name


def _halves(layer: Any, stage: int) -> list[nn.Cell]:
    attention = (layer.attention_norm, layer.attention, layer.attention_output_norm)
    mlp = (layer.mlp_norm, layer.mlp, layer.mlp_output_norm)
    halves: list[nn.Cell] = []
    for offset, cells in enumerate((attention, mlp)):
        halves.append(nn.Residual([cell for cell in cells if cell is not None]))
        halves[-1].recompute(layer.recomputed).pipeline_stage = stage + offset
    return halves
