"""Which rows of the global batch go where. Every cut is into equal, contiguous blocks of axis 0."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipesim.runtime.plan import Plan
from pipesim.runtime.precision import Array


def check_batch(inputs: Sequence[Array], plan: Plan) -> None:
    if inputs[0].size == 0:
        raise ValueError(f"input 0 of shape {inputs[0].shape} is empty; pass at least one row")
    cuts = {"replicas": plan.grid.dp, "micro-batches": plan.microbatches, "slices": plan.slices}
    blocks = plan.grid.dp * plan.microbatches * plan.slices
    for position, array in enumerate(inputs if blocks > 1 else ()):
        rows = len(array) if array.ndim else 0
        if rows % blocks or not rows:
            rule = " × ".join(f"{count} {what}" for what, count in cuts.items() if count > 1)
            raise ValueError(
                f"input {position} has {rows} rows, which cannot be cut into {rule}; "
                f"pass a multiple of {blocks}"
            )


def rows_of(array: Array, plan: Plan, replica: int, microbatch: int | None = None) -> Array:
    """One micro-batch of a replica, or all of them."""
    counts = (plan.grid.dp, plan.microbatches)
    if counts == (1, 1):
        return array
    if plan.full_batch:
        own = array.reshape(*counts[::-1], -1, *array.shape[1:])[:, replica]
    else:
        own = array.reshape(*counts, -1, *array.shape[1:])[replica]
    rows: Array = own.reshape(-1, *array.shape[1:]) if microbatch is None else own[microbatch]
    return rows


def row_numbers(array: Array, plan: Plan, replica: int) -> Array:
    """Those of a replica, by micro-batch and slice."""
    numbers = np.arange(len(array) if array.ndim else 1)
    return rows_of(numbers, plan, replica).reshape(plan.microbatches, plan.slices, -1)
