"""Lets two stages of a twin share one layer, cut between its attention and its MLP.

Each stage still has weights and a residual block, and the twin runs in half the time.
"""

from __future__ import annotations

from collections.abc import Sequence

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
    for stage in stages:
        network.layers[work.layers_of(stage)[-1]].branches[-1].pipeline_stage = stage + 1
