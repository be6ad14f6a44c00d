"""CSV as a spreadsheet saves it: any delimiter, title rows, decimal commas, grouped digits."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from pipesim.errors import InputError, shown
from pipesim.files import read_text

MAX_TABLE_BYTES = 4 * 2**20
MAX_ROWS = 5000
MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_EMPTY = {"", "-", "–", "—", "n/a", "na", "#n/a", "nan", "null"}
_SPACES = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")  # noqa: RUF001
_NUMBER = {  # by decimal mark
    mark: re.compile(
        rf"[+-]?([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?", re.I
    )
    for mark, other in (".,", ",.")
}


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by column name in lower case, without the empty ones


def read_rows(path: Path, marker: str, is_text: Callable[[str], bool]) -> list[Row]:
    """The header is the first line with a column that starts with `marker`.

    Numbers come back with a decimal point, except in the columns that `is_text` names.
    """
    try:
        lines = read_text(path, MAX_TABLE_BYTES).split("\n")
        start, delimiter = _find_header(lines, marker)
        rows = _split(lines, start, delimiter)
        numbers = [(r, name) for r in rows for name in r.cells if not is_text(name)]
        mark = _decimal_mark((row.cells[name] for row, name in numbers), delimiter)
        for row, name in numbers:
            row.cells[name] = _with_point(row.cells[name], mark, name, row.line)
    except InputError as error:
        raise InputError.of(error, file=path) from None
    return rows


def _find_header(lines: list[str], marker: str) -> tuple[int, str]:
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        delimiter = max(_DELIMITERS, key=line.count)
        if any(_name(cell).startswith(marker) for cell in line.split(delimiter)):
            return number, delimiter
    raise InputError(f"no header with a column such as {marker}step_time_s; add one")


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())


def _split(lines: list[str], start: int, delimiter: str) -> list[Row]:
    text = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=False)
    rows: list[Row] = []
    try:
        names = [_name(cell) for cell in next(reader)]
        for name in names:
            if name and names.count(name) > 1:
                raise InputError("is a column twice; keep one", key=name, line=start + 1)
        while line := start + reader.line_num + 1:
            cells = [cell.strip() for cell in next(reader)]
            if not any(cells) or cells[0].startswith("#") or list(map(_name, cells)) == names:
                continue
            if any(cells[len(names) :]):
                problem = f"has {len(cells)} cells under {len(names)} columns"
                raise InputError(
                    f"{problem}; put quotes around cells with {delimiter!r}", line=line
                )
            if len(rows) == MAX_ROWS:
                raise InputError(f"is past the limit of {MAX_ROWS:,} rows; split it", line=line)
            filled = zip(names, cells, strict=False)
            rows.append(Row(line, {n: c for n, c in filled if n and c.lower() not in _EMPTY}))
    except StopIteration:
        pass
    except csv.Error as error:
        problem = f"not valid CSV ({error}); check the quotes"
        raise InputError(problem, line=start + reader.line_num) from None
    return rows


def _readings(cell: str) -> dict[str, str]:
    """The number that the cell is under each decimal mark that can read it."""
    packed = _SPACES.sub("", cell)
    return {
        mark: packed.replace(other, "").replace(mark, ".")
        for mark, other in (".,", ",.")
        if len(packed) < 40 and any(map(str.isdigit, packed)) and _NUMBER[mark].fullmatch(packed)
    }


def _decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark that the unmistakable numbers, such as 0,5, agree on."""
    marks = {mark for found in map(_readings, set(cells)) if len(found) == 1 for mark in found}
    if not marks and delimiter == ";":
        return ";"  # either mark is then taken as decimal: no digits are grouped
    return marks.pop() if len(marks) == 1 else None


def _with_point(cell: str, mark: str | None, key: str, line: int) -> str:
    readings = _readings(cell)
    if len(set(readings.values())) < 2:
        return next(iter(readings.values()), cell)
    if mark in readings:
        return readings[mark]
    if "," not in cell or mark == ";":
        return readings["," if "," in cell else "."]
    problem = f"{shown(cell)} may be {readings[',']} or {readings['.']}; write one of those"
    raise InputError(problem, key=key, line=line)
