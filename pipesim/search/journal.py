"""A sweep's finished points, one line each, so that an interrupted sweep can resume."""

from __future__ import annotations

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from pipesim.errors import InputError, reason_of

JOURNAL_VERSION = 1
Row = dict[str, Any]


class Journal:
    """Points are found by what they simulate, so a changed scenario never gets stale rows."""

    def __init__(self, file: Path | None, fields: tuple[str, ...]) -> None:
        self._file, self._fields = file, fields
        self._ends_in_newline = True
        self.rows: dict[str, list[Row]] = {}
        if file and file.exists():
            self._read(file)

    def _read(self, file: Path) -> None:
        try:
            data = file.read_bytes()
        except OSError as error:
            raise _unusable(file, error) from None
        self._ends_in_newline = data.endswith(b"\n") or not data
        for number, line in enumerate(data.splitlines(), 1):
            try:
                entry = json.loads(line)
                is_newer = entry["version"] > JOURNAL_VERSION
                if not is_newer:
                    rows = [{name: row[name] for name in self._fields} for row in entry["rows"]]
                    self.rows[entry["point"]] = rows
            except (ValueError, LookupError, TypeError, RecursionError):
                continue  # cut short by the interruption: the point is simulated again
            if is_newer:
                problem = "was written by a newer pipesim; upgrade, or choose another --out"
                raise InputError(problem, file=file, line=number)

    def add(self, point: str, rows: list[Row]) -> None:
        self.rows[point] = rows
        if not self._file:
            return
        line = json.dumps({"version": JOURNAL_VERSION, "point": point, "rows": rows})
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as file:
                file.write(f"{line}\n" if self._ends_in_newline else f"\n{line}\n")
        except OSError as error:
            raise _unusable(self._file, error) from None
        self._ends_in_newline = True


def fingerprint(*parts: object) -> str:
    text = json.dumps([_code_digest(), *parts], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def _code_digest() -> str:
    """Of pipesim's code and data, which can change between two runs without a new version."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for file in sorted([*package.rglob("*.py"), *package.rglob("*.toml")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _unusable(file: Path, error: OSError) -> InputError:
    problem = f"cannot hold the sweep's rows ({reason_of(error)}); choose another --out"
    return InputError(problem, file=file)
