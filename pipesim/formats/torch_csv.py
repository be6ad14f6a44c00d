"""A result's schedule as the CSV that PyTorch's pipelining runtime loads (`compute_only`).

torch stores losses in the order of the last stage's forwards and fetches them by micro-batch
number. If the two differ it crashes, or trains on wrong gradients without a word. So the export
renumbers the micro-batches on every rank until they agree, which leaves the order the same.
"""

from __future__ import annotations

import numpy as np

from pipesim.errors import shown
from pipesim.formats.exported import Exported
from pipesim.schedule.actions import KIND, MICROBATCH, STAGE, Ints, Pass, Schedule
from pipesim.schedule.torch_csv import format_schedule
from pipesim.sim.durations import hidden_seconds
from pipesim.sim.result import Result


def export_schedule(result: Result) -> Exported:
    return Exported(export_torch_csv(result), torch_csv_warnings(result))


def export_torch_csv(result: Result) -> str:
    new_number = np.argsort(_loss_order(result.schedule))
    rows = [row.copy() for row in result.schedule.rows]
    for row in rows:
        row[:, MICROBATCH] = new_number[row[:, MICROBATCH]]
    return format_schedule(Schedule.of(rows))


def torch_csv_warnings(result: Result) -> list[str]:
    """Where torch, given the export, does not do what was simulated."""
    warnings = []
    order = _loss_order(result.schedule).tolist()
    if order != sorted(order):
        warnings.append(
            f"micro-batches {shown(order)} are renumbered 0, 1, ...: torch gives wrong gradients "
            "unless the last stage runs its forwards in ascending order"
        )
    if result.job.blocking:
        warnings.append(
            "torch runs a CSV with asynchronous transfers, but these block; "
            "set transfers: async to predict its step time"
        )
    if hidden_seconds(result.timeline.graph, result.costs).any():
        warnings.append(
            "torch runs the two passes of an OVERLAP_F_B cell in turn; the predicted step time "
            "needs a function given to register_custom_function that overlaps them"
        )
    return warnings


def _loss_order(schedule: Schedule) -> Ints:
    row = schedule.rows[schedule.placement[-1]]
    is_loss = (row[:, KIND] == Pass.FORWARD) & (row[:, STAGE] == schedule.stages - 1)
    order: Ints = row[is_loss, MICROBATCH]
    return order
