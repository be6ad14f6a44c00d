"""CSV in which users' text stays text when a spreadsheet opens it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_text(rows: Iterable[Mapping[str, Any]]) -> str:
    """One line a row, with a column for each key. None is an empty cell."""
    import pandas as pd

    cells = [{_inert(key): _inert(value) for key, value in row.items()} for row in rows]
    # As objects, so that a column of integers with a gap in it does not turn into floats.
    return str(pd.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\n"))


def _inert(value: Any) -> Any:
    """A spreadsheet shows what follows an apostrophe, and does not run it."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
