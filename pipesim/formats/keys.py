"""Reads values out of another tool's nested settings, with errors that name its keys."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pipesim.errors import InputError, shown
from pipesim.spec import values

T = TypeVar("T")
D = TypeVar("D")
ABSENT: Any = object()


class Keys:
    """Keys are dotted paths, in any letter case. `a|b` is the first of two spellings present."""

    def __init__(self, settings: object, prefix: str = "") -> None:
        if not isinstance(settings, Mapping):
            problem = f"expected keys and values, not {shown(settings)}"
            raise InputError(problem, key=prefix.rstrip(".") or None)
        self._prefix = prefix
        self.entries: dict[str, Any] = {}
        for written, value in settings.items():
            key = str(written).strip().lower()
            if self.entries.setdefault(key, value) is not value and self.entries[key] != value:
                raise InputError("appears twice; keep one", key=prefix + key)

    def __contains__(self, key: str) -> bool:
        return self.find(key)[1] is not ABSENT

    def find(self, key: str) -> tuple[str, Any]:
        """The full name of the spelling that is present, and its value or ABSENT."""
        for spelling in key.split("|"):
            head, _, rest = spelling.partition(".")
            name, value = self._prefix + head, self.entries.get(head, ABSENT)
            if rest:
                name, value = self.section(head).find(rest)
            if value is not ABSENT:
                return name, None if value == "None" else value  # as YAML written by hand has it
        return self._prefix + key.partition("|")[0], ABSENT

    def section(self, key: str) -> Keys:
        name, value = self.find(key)
        return Keys({} if value is ABSENT or value is None else value, f"{name}.")

    def read(self, key: str, convert: Callable[[Any], T], default: D) -> T | D:
        name, value = self.find(key)
        if value is ABSENT or value is None:
            return default
        try:
            return convert(value)
        except ValueError as error:
            raise InputError(str(error), key=name) from None

    def get(self, key: str, default: Any = None) -> Any:
        return self.read(key, lambda value: value, default)

    def whole(self, key: str, default: int, low: int = 1, high: int = values.MAX_COUNT) -> int:
        return self.read(key, lambda value: values.whole(value, low, high), default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.read(key, values.flag, default)

    def word(self, key: str, default: str = "") -> str:
        return self.read(key, lambda value: str(value).strip().lower(), default)

    def refuse_misspelt(self, *known: str) -> None:
        """Unknown keys are the other tool's, but one typo would leave a default in force."""
        for key in sorted(self.entries.keys() - set(known)):
            for meant in difflib.get_close_matches(key[:100], known, n=1, cutoff=0.92):
                if meant not in self.entries:
                    raise self.error(key, f"unknown key; did you mean {meant}?")

    def error(self, key: str, problem: str) -> InputError:
        return InputError(problem, key=self.find(key)[0])
