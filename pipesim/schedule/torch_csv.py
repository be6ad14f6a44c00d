"""PyTorch's schedule CSV: one row per rank, with cells such as 2F0.

Both of torch's formats are read. Sends and receives, which only `compute_comms` has, become the
order in which transfers block.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pipesim.errors import InputError, placed_in
from pipesim.files import read_text
from pipesim.schedule.actions import Action, Exchange, Message, Pass, Schedule
from pipesim.schedule.check import ActionError, index_actions
from pipesim.schedule.csv_cells import PASSES, TRANSFERS, Cell, Row, read_rows

MAX_CSV_BYTES = 8 * 2**20  # about a million cells


def read_schedule(path: Path) -> Schedule:
    with placed_in(path):
        return parse_schedule(read_text(path, MAX_CSV_BYTES))


def parse_schedule(text: str) -> Schedule:
    """A complete schedule, or an InputError with the row and column of the first fault."""
    rows = read_rows(text)
    kind_of = _dialect(rows)
    passes = [row._replace(cells=[c for c in row.cells if c.kind in PASSES]) for row in rows]
    schedule = Schedule.of(
        [Action(kind_of[cell.kind], cell.stage, cell.microbatch, cell.paired) for cell in row.cells]
        for row in passes
    )
    _check_numbers(schedule, passes)
    try:
        index_actions(schedule)
    except ActionError as error:
        raise _placed(error, passes[error.rank]) from None
    if not any(cell.kind in TRANSFERS for row in rows for cell in row.cells):
        return schedule
    exchanges = tuple(_exchanges(schedule, row, kind_of) for row in rows)
    return replace(schedule, exchanges=exchanges)


def format_schedule(schedule: Schedule) -> str:
    """The `compute_only` format, without the blank last line that torch cannot read."""
    lines, splits = [], schedule.splits
    for rank in range(schedule.ranks):
        actions = iter(schedule.actions(rank))
        cells = [
            f"({a.cell(splits)};{next(actions).cell(splits)})OVERLAP_F_B"
            if a.paired
            else a.cell(splits)
            for a in actions
        ]
        lines.append(",".join(cells) + "\n")
    return "".join(lines)


def _dialect(rows: list[Row]) -> dict[str, Pass]:
    """Older versions of torch wrote BW for a whole backward, and B for its input gradient."""
    uses = Counter(cell.kind for row in rows for cell in row.cells)
    is_old = not uses["I"] and (uses["BW"] > uses["B"] or 2 * uses["W"] > uses["B"])
    kind_of = {kind.letter: kind for kind in Pass} | {"BW": Pass.BACKWARD}
    return kind_of | {"B": Pass.INPUT_GRAD} if is_old else kind_of


def _check_numbers(schedule: Schedule, rows: list[Row]) -> None:
    """A mistyped number would otherwise be reported as all the actions that it leaves missing."""
    for field, noun, count in (
        ("stage", "stage", schedule.stages),
        ("microbatch", "micro-batch", schedule.microbatches),
    ):
        numbers = {getattr(cell, field) for row in rows for cell in row.cells}
        if len(numbers) < count:
            gap = next(number for number in range(count) if number not in numbers)
            row, cell = next((r, c) for r in rows for c in r.cells if getattr(c, field) > gap)
            problem = f"{cell} names {noun} {getattr(cell, field)}, but no action has {noun} {gap}"
            raise row.error(f"{problem}; number them from 0, without gaps", cell.column)
    passes = sum(len(row.cells) for row in rows)
    if schedule.stages * schedule.microbatches > max(passes, 10_000):
        raise InputError(
            f"names {schedule.stages} stages and {schedule.microbatches} micro-batches, but has "
            f"only {passes} passes; give every stage a forward and a backward of each micro-batch"
        )


def _placed(error: ActionError, row: Row) -> InputError:
    """A missing action has no cell, so it is placed at another of its stage and micro-batch."""
    if error.position is not None:
        return row.error(error.problem, row.cells[error.position].column)
    missing = re.match(r"(\d+)([FBIW])(\d+) is missing", error.problem)
    same = missing and (int(missing[1]), int(missing[3]))
    kin = [cell for cell in row.cells if (cell.stage, cell.microbatch) == same]
    if not missing or not kin:
        return row.error(error.problem)
    cell, side = kin[0 if missing[2] == "F" else -1], "before" if missing[2] in "FI" else "after"
    return row.error(f"{missing[0]}; add it somewhere {side} this {cell}", cell.column)


def _exchanges(schedule: Schedule, row: Row, kind_of: dict[str, Pass]) -> tuple[Exchange, ...]:
    """Each transfer cell blocks by itself, where it stands."""
    owner_of = _transfers_needed(schedule, row, kind_of)
    exchanges: list[Exchange] = []
    seen: set[str] = set()
    for place, cell in enumerate(row.cells):
        if cell.kind in PASSES:
            continue
        if (name := str(cell)) in seen or name not in owner_of:
            why = "is repeated" if name in seen else "moves nothing between this rank and another"
            raise row.error(f"{name} {why}; remove it", cell.column)
        seen.add(name)
        owner, message = owner_of[name]
        is_send = cell.kind.startswith("SEND")
        if is_send != (owner.column < cell.column):
            wrong, fix = ("before", "later") if is_send else ("after", "earlier")
            raise row.error(f"{name} comes {wrong} {owner}; move it {fix}", cell.column)
        sends, receives = ((message,), ()) if is_send else ((), (message,))
        exchanges.append(Exchange(place - len(exchanges), sends, receives))
    for name, (owner, _) in owner_of.items():
        if name not in seen:
            side = "after" if "SEND" in name else "before"
            problem = f"{name} is missing; add it {side} this {owner}, or list no transfers at all"
            raise row.error(problem, owner.column)
    return tuple(exchanges)


def _transfers_needed(
    schedule: Schedule, row: Row, kind_of: dict[str, Pass]
) -> dict[str, tuple[Cell, Message]]:
    """By the name of each transfer cell that the row needs: the pass it serves, and its message."""
    needed = {}
    for cell in row.cells:
        if cell.kind in TRANSFERS or kind_of[cell.kind] == Pass.WEIGHT_GRAD:
            continue
        direction, step = (Pass.FORWARD, 1) if cell.kind == "F" else (Pass.BACKWARD, -1)
        for call, sender in (("RECV", cell.stage - step), ("SEND", cell.stage)):
            for message in schedule.between_ranks(Message(direction, sender, cell.microbatch)):
                needed[f"{cell.stage}{call}_{direction.letter}{cell.microbatch}"] = cell, message
    return needed
