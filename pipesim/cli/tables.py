"""Laying out tables and sentences for the width of the terminal."""

from __future__ import annotations

import textwrap

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from pipesim.report.table import Table, narrowed

STYLES = {"plain": "", "best": "bold", "good": "", "warn": "yellow", "bad": "bold red"}
_RULE_UNDER_HEAD = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")


def print_table(console: Console, table: Table) -> None:
    """Spare columns are left out, and then text is folded, so that no number is ever cut."""
    columns = narrowed(table, console.width, cell_len)
    grid = RichTable(box=_RULE_UNDER_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for column in columns:
        grid.add_column(
            Text(column.title),
            justify="right" if column.numeric else "left",
            no_wrap=column.numeric,
            overflow="fold",
        )
    for row in zip(*(column.cells for column in columns), strict=True):
        grid.add_row(*(Text(cell.text, STYLES[cell.tone]) for cell in row))
    console.print(grid)


def print_item(console: Console, text: str, marker: str = "", style: str = "") -> None:
    """A sentence, wrapped under its marker for a terminal and left as one line for a pipe."""
    lines = [marker + text]
    if console.is_terminal:
        indent = " " * len(marker)
        lines = textwrap.wrap(
            lines[0], console.width, subsequent_indent=indent, break_on_hyphens=False
        )
    console.print("\n".join(lines), style=style, soft_wrap=True)


def print_heading(console: Console, name: str, lines: list[str]) -> None:
    print_item(console, f"{name}: {lines[0]}", style="bold")
    for line in lines[1:]:
        print_item(console, line)
