"""CSV in which users' text stays text when a spreadsheet opens it."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_text(rows: Iterable[Mapping[str, Any]]) -> str:
    """One line a row, with a column for each key. None is an empty cell."""
    listed = list(rows)
    keys = list(dict.fromkeys(key for row in listed for key in row))
    file = io.StringIO()
    lines: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in listed)]
    csv.writer(file, lineterminator="\n").writerows(map(_inert, line) for line in lines)
    return file.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet shows what follows an apostrophe, and does not run it."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
