"""A format is a table from scenario keys to a framework's settings, read in both directions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

from pipesim.formats.imported import Imported
from pipesim.spec import values


class Source(Protocol):
    def read(self, name: str, convert: Callable[[Any], Any], default: Any, /) -> Any: ...


class Row(NamedTuple):
    key: str
    name: str  # of `a|b`, both are read and the first is written
    default: Any = None  # the framework's; None leaves the key out
    convert: Callable[[Any], Any] = values.whole
    needs: str = ""  # the key without which this one means nothing

    def read(self, source: Source) -> Any:
        return source.read(self.name, self.convert, self.default)


def switch(key: str, name: str, default: bool | None = False, needs: str = "") -> Row:
    return Row(key, name, default, values.flag, needs)


def read_rows(imported: Imported, source: Source, rows: Iterable[Row]) -> None:
    def read(row: Row) -> Any:
        value = row.read(source) if not row.needs or imported.value(row.needs) else None
        return value if row.default is not None else value or None

    for row in rows:
        imported.decide(row.key, partial(read, row), switch=row.convert is values.flag)


def written(rows: Iterable[Row], keys: Mapping[str, Any]) -> dict[str, Any]:
    """The framework's settings for the given values of the scenario's keys."""
    needed = (row for row in rows if not row.needs or keys[row.needs])
    return {row.name.partition("|")[0]: keys[row.key] for row in needed}
