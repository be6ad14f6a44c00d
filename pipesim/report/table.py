"""A table of text, which the terminal, the page and a notebook each lay out in their own way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

GAP = 2
T = TypeVar("T")
Tone = Literal["plain", "best", "good", "warn", "bad"]


class Cell(NamedTuple):
    text: str
    tone: Tone = "plain"


class Column(NamedTuple):
    """Where room is short, the columns with the highest `spare` go first; those with 0 stay."""

    title: str
    cells: list[Cell]
    numeric: bool = True
    spare: int = 0


Table = list[Column]


def column(
    title: str,
    values: Sequence[T | None],
    show: Callable[[T], str | Cell],
    *,
    numeric: bool = True,
    spare: int = 0,
) -> Table:
    """A table of this one column, to add to others; empty if no value is known."""
    if all(value is None for value in values):
        return []
    shown = ("" if value is None else show(value) for value in values)
    return [Column(title, [Cell(c) if isinstance(c, str) else c for c in shown], numeric, spare)]


def narrowed(table: Table, width: int, length: Callable[[str], int] = len) -> Table:
    """Without as many spare columns as it takes to come within `width` characters."""

    def room(column: Column) -> int:
        return max(map(length, [column.title, *(cell.text for cell in column.cells)])) + GAP

    columns = list(table)
    while sum(map(room, columns)) - GAP > width and any(column.spare for column in columns):
        columns.remove(max(columns, key=lambda column: column.spare))
    return columns


def as_text(table: Table) -> str:
    """The whole table in aligned columns, however wide."""
    columns = []
    for title, cells, numeric, _ in table:
        texts = [title, *(cell.text for cell in cells)]
        width = max(map(len, texts))
        columns.append([text.rjust(width) if numeric else text.ljust(width) for text in texts])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
