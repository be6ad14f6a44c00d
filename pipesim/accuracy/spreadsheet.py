"""CSV as a spreadsheet saves it: any delimiter, title rows, decimal commas, grouped digits."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pipesim.errors import InputError, placed_in, shown
from pipesim.files import read_text

MAX_TABLE_BYTES = 4 * 2**20
MAX_ROWS = 5000
MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_END = "\0end"  # a last line, which only a quote that is still open takes into a cell
_UNNAMED = "#"
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt|mean|average|avg|合计|总计)\W*")
_SUMMARY = re.compile(
    r"(?i)(.*total|sum|mean|average|avg|median|min|max|std|count|overall|all)(?![a-z])"
)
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


class Sheet(NamedTuple):
    rows: list[Row]
    units: Row | None  # a row under the header that gives them
    skipped: list[int]  # the lines of totals, and of rows that are commented out


def read_sheet(path: Path, marker: str, is_text: Callable[[str], bool]) -> Sheet:
    """The header is the first line with a column that starts with `marker`.

    Numbers come back with a decimal point, except in the columns that `is_text` names.
    """
    with placed_in(path):
        lines = read_text(path, MAX_TABLE_BYTES).split("\n")
        start, delimiter = _find_header(lines, marker)
        sheet = _sorted_out(list(_split(lines, start, delimiter)), is_text)
        numbers = [(r, name) for r in sheet.rows for name in r.cells if not is_text(name)]
        for row, name in numbers:
            row.cells[name] = _bare(row.cells[name], name)
        mark = _decimal_mark((row.cells[name] for row, name in numbers), delimiter)
        for row, name in numbers:
            row.cells[name] = _with_point(row.cells[name], mark, name, row.line)
    return sheet


def _bare(cell: str, column: str) -> str:
    """In plain digits, and without the unit in which its column's name ends."""
    plain, unit = unicodedata.normalize("NFKC", cell), re.escape(column.rpartition("_")[2])
    number = re.fullmatch(rf"(?i)([\d.,]+) ?(?:{unit})?", plain)
    return number[1] if number else cell


def _sorted_out(rows: list[Row], is_text: Callable[[str], bool]) -> Sheet:
    units = None
    if rows and not any(re.search(r"(?<![\w/])\d(?!/)", cell) for cell in rows[0].cells.values()):
        units, rows = (rows[0], rows[1:]) if rows[1:] else (None, rows)
    fullest = max((len(row.cells) for row in rows), default=0)
    sheet = Sheet([], units, [])
    for row in rows:
        name, first = next(iter(row.cells.items()))
        is_number = is_text(name) and re.match(r"#(?:\S|\s*\d)", first)  # as in the id #1
        labels = list(row.cells.values())[:2]
        is_short = len(row.cells) < fullest
        if len(row.cells) == 1 < fullest - 1 and re.search(r"^#|\w:? \w", first):
            continue  # a title between rows, or a footnote
        if (
            (first.startswith("#") and not is_number)
            or any(map(_TOTAL.fullmatch, labels))
            or (is_short and any(map(_SUMMARY.match, labels)))
        ):
            sheet.skipped.append(row.line)
        else:
            sheet.rows.append(row)
    return sheet


def _find_header(lines: list[str], marker: str) -> tuple[int, str]:
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        delimiter = max(_DELIMITERS, key=line.count)
        if any(_name(cell).startswith(marker) for cell in line.split(delimiter)):
            return number, delimiter
    raise InputError(f"no header with a column such as {marker}step_time_s; add one")


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())


def _split(lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    text = io.StringIO("\n".join([*lines[start:], _END]))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    names: list[str] = []
    line, count = start + 1, 0
    try:
        for written in reader:
            cells = [cell.strip() for cell in written]
            _refuse_open_quote(written, delimiter, len(names), line)
            if not names:
                names = _column_names(cells, line)
            elif any(cells[len(names) :]) and not cells[0].startswith("# "):
                problem = f"has {len(cells)} cells under {len(names)} columns"
                raise InputError(
                    f"{problem}; put quotes around cells with {delimiter!r}", line=line
                )
            elif cells != [_END] and list(map(_name, cells)) != names:
                pairs = zip(names, cells, strict=False)
                if filled := {n or _UNNAMED: c for n, c in pairs if c.lower() not in _EMPTY}:
                    if (count := count + 1) > MAX_ROWS:
                        problem = f"is past the limit of {MAX_ROWS:,} rows; split it"
                        raise InputError(problem, line=line)
                    yield Row(line, filled)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"not valid CSV ({error}); check the quotes", line=line) from None


def _column_names(cells: list[str], line: int) -> list[str]:
    names = list(map(_name, cells))
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError("is a column twice; keep one", key=name, line=line)
    return names


def _refuse_open_quote(cells: list[str], delimiter: str, columns: int, line: int) -> None:
    """A note may run over several lines, but not into the next row or to the end of the file."""
    for _, *later in (cell.split("\n") for cell in cells):
        for parts in (text.split(delimiter) for text in later):
            is_row = 2 * len(parts) > columns and any(map(_readings, map(str.strip, parts[1:])))
            if is_row or parts == [_END]:
                raise InputError("has a quote that is not closed; close or remove it", line=line)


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
