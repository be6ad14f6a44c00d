"""The dense MLP."""

from __future__ import annotations

import math

from pipesim.cost.operators import INPUT, Tally
from pipesim.model.parts import MlpSpec


def add_mlp(tally: Tally, part: MlpSpec, saves_input: bool = True) -> None:
    width = math.ceil(part.width / tally.setup.work.tp)
    parts, bias, redone = [width] * (1 + part.gated), part.bias, part.gated / 2
    tally.linear(part.hidden, parts, "columns", bias=bias, saves_input=saves_input, redone=redone)
    activate(tally, tally.setup.tokens, width, part.gated)
    tally.linear(width, [part.hidden], "rows", bias=bias)


def activate(tally: Tally, tokens: float, width: int, gated: bool) -> None:
    output = tokens * width * tally.setup.value_bytes
    inputs = (1 + gated) * output
    # Unfused, a gate also keeps its activated half.
    gate = output * (gated and not tally.setup.framework.fused_gate)
    tally.elementwise(inputs + output, 2 * inputs + output, saved=inputs + gate)
    tally.need_scratch(INPUT, inputs)
