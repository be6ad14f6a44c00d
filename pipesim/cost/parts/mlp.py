"""The dense MLP, and small projections beside the main path."""

from __future__ import annotations

import math

from pipesim.cost.operators import INPUT, Tally, Tensor
from pipesim.cost.parts.adapters import project
from pipesim.model.parts import MlpSpec, ProjectionsSpec


def add_mlp(tally: Tally, part: MlpSpec, saves_input: bool = True) -> None:
    width = math.ceil(part.width / tally.setup.work.tp)
    how = {"bias": part.bias, "saves_input": saves_input, "redone": part.gated / 2}
    project(tally, "fc1", part.hidden, [width] * (1 + part.gated), "columns", **how)
    activate(tally, tally.setup.tokens, width, part.gated)
    project(tally, "fc2", width, [part.hidden], "rows", bias=part.bias)
    tally.tensors += [Tensor(1, partial=True)] * part.activation_parameters


def activate(tally: Tally, tokens: float, width: int, gated: bool) -> None:
    output = tokens * width * tally.setup.value_bytes
    inputs = (1 + gated) * output
    # Unfused, a gate also keeps its activated half.
    gate = output * (gated and not tally.setup.framework.fused_gate)
    tally.elementwise(inputs + output, 2 * inputs + output, saved=inputs + gate)
    tally.need_scratch(INPUT, inputs)


def add_projections(tally: Tally, part: ProjectionsSpec) -> None:
    """Products of one width read the same input, which is saved once."""
    setup, read = tally.setup, set[int]()
    for inputs, outputs in part.matrices:
        tally.linear(inputs, [outputs], "none", saves_input=inputs not in read, quantised=False)
        read.add(inputs)
    if size := setup.own_tokens * part.streamed * setup.value_bytes:
        tally.elementwise(4 * size, 8 * size, saved=size)
    tally.tensors += [Tensor(part.vectors, partial=True)] * bool(part.vectors)
    if part.table:
        tally.tensors.append(Tensor(part.table / setup.work.tp))
    if part.table and tally.trains:
        tally.accumulate(part.table / setup.work.tp)
