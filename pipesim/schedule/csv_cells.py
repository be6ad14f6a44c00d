"""Cuts a schedule CSV into cells, however it was saved, and reads what each cell says."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from pipesim.errors import InputError, shown

PASSES = ("F", "B", "I", "W", "BW")
TRANSFERS = ("SEND_F", "SEND_B", "RECV_F", "RECV_B")
_STEP = re.compile(rf"([0-9]{{1,9}})({'|'.join(PASSES + TRANSFERS)})([0-9]{{1,9}})")
_IMPLIED = re.compile(r"[0-9]{1,9}(UNSHARD|RESHARD|REDUCE_GRAD)")  # pipesim places these itself
_PAIR = re.compile(r"\(([^()&]*)&([^()&]*)\)OVERLAP_F_B")
_PAIR_SEPARATOR = re.compile(r"(\([^();,]{0,40});(?=[^();,]{0,40}\))")
_RANK_LABEL = re.compile(r"(?:RANK ?)?([0-9]{1,9}):?")
_ACTION = re.compile(r"(?<![\w.-])[0-9]+(?:[FBIW]|BW|SEND_.|RECV_.)[0-9]+(?![\w-])")
_PROSE = re.compile(r"(?<!\w)(?!RANK\b)[^\W\d_]{2,}(?!\w)")
_DELIMITERS = ",;\t|"
_WORD = re.compile(rf"(?:\([^()]{{0,90}}\)|[^\s{_DELIMITERS}])+")  # a pair may hold spaces


class Cell(NamedTuple):
    """A pass or a transfer. `column` counts from 1, as a spreadsheet does."""

    column: int
    stage: int
    kind: str
    microbatch: int
    paired: bool = False

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


class Row(NamedTuple):
    line: int
    rank: int
    cells: list[Cell]

    def error(self, problem: str, column: int | None = None) -> InputError:
        place = f"row {self.line} (rank {self.rank})" + (f", column {column}" if column else "")
        return InputError(f"{place}: {problem}")


def read_rows(text: str) -> list[Row]:
    """Blank lines, comments and a heading above the first action belong to no rank."""
    rows: list[Row] = []
    for number, line in enumerate(text.split("\n"), start=1):
        is_heading = not rows and _is_heading(line.upper())
        content = line.strip(f"{_DELIMITERS}\"' \r\xa0")
        if content and not content.startswith("#") and not is_heading:
            row = Row(number, len(rows), [])
            row.cells.extend(_cells(row, line))
            rows.append(row)
    if not rows:
        raise InputError("holds no actions; write one row per rank, with cells such as 0F0,0B0")
    return rows


def _is_heading(line: str) -> bool:
    """Such as `1F1B schedule`, or `starts with 0F0`."""
    return len(_PROSE.findall(line)) >= len(_ACTION.findall(line))


def _cells(row: Row, line: str) -> Iterator[Cell]:
    for column, text in enumerate(_texts(row, line), start=1):
        word = text.strip().upper()
        if step := _STEP.fullmatch(word):
            yield Cell(column, int(step[1]), step[2], int(step[3]))
        elif pair := _PAIR.fullmatch(word.replace(" ", "")):
            yield from _pair(row, column, pair[1], pair[2])
        elif word and not _IMPLIED.fullmatch(word) and not _labels(row, column, word):
            raise row.error(
                f"{shown(text.strip().replace('&', ';'))} is not an action; write stage, pass "
                "(F, B, I or W) and micro-batch, such as 2F0",
                column,
            )


def _texts(row: Row, line: str) -> list[str]:
    line = _PAIR_SEPARATOR.sub(r"\1&", line)  # the semicolon may also be the file's delimiter
    line = line.rstrip(_DELIMITERS)  # a spreadsheet pads short rows, with its own delimiter
    delimiter = max(_DELIMITERS, key=line.count)
    try:
        first, *others = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        raise row.error("is not a line of a CSV file; write cells such as 0F0,0B0") from None
    # A row that was pasted into a spreadsheet, or written with spaces, is all in its first cell.
    return [first, *others] if any(others) else _WORD.findall(first)


def _labels(row: Row, column: int, word: str) -> bool:
    label = _RANK_LABEL.fullmatch(word)
    return column == 1 and label is not None and int(label[1]) == row.rank


def _pair(row: Row, column: int, *words: str) -> list[Cell]:
    steps = [step for word in words if (step := _STEP.fullmatch(word))]
    if sorted(step[2] for step in steps) not in (["B", "F"], ["BW", "F"], ["F", "I"]):
        problem = "a pair is one forward and one backward, such as (0F7;7B3)OVERLAP_F_B"
        raise row.error(problem, column)
    return [Cell(column, int(step[1]), step[2], int(step[3]), step is steps[0]) for step in steps]
