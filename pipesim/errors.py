"""The exceptions that stand for bad input: the command line prints them and exits with 2."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Self


class InputError(ValueError):
    """Something the user gave is wrong. `problem` states the cause and the fix."""

    def __init__(
        self,
        problem: str,
        *,
        key: str | None = None,
        file: str | PathLike[str] | None = None,
        line: int | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.key = key
        self.file = file
        self.line = line

    def __str__(self) -> str:
        line = self.line and f"line {self.line}"
        place = ", ".join(str(part) for part in (self.file, line) if part)
        return ": ".join(part for part in (place, self.key, self.problem) if part)

    @classmethod
    def of(cls, error: InputError, *, file: str | PathLike[str] | None = None) -> Self:
        """The same error as this class, placed in `file` unless it names a file already."""
        return cls(error.problem, key=error.key, file=error.file or file, line=error.line)


class ScenarioError(InputError):
    """A scenario, or a file that it names, cannot be run."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The fix for an unknown name: the nearest known one, if any is near, and the full list."""
    known = list(choices)
    nearest = " or ".join(_nearest(word.lower(), known))
    listing = f"choose from {', '.join(known)}"
    return f"did you mean {nearest}? Or {listing}" if nearest else listing


def _nearest(word: str, known: list[str]) -> list[str]:
    """A shared beginning beats a loose likeness: a100 is nearer to a100-80g than to h100."""
    completions = [name for name in known if name.startswith(word)]
    beginnings = sorted((name for name in known if word.startswith(name)), key=len)
    return (
        (completions if len(word) > 2 and len(completions) <= 3 else [])
        or difflib.get_close_matches(word, known, n=1, cutoff=0.85)
        or beginnings[-1:]
        or difflib.get_close_matches(word, known, n=1)
    )


def shown(value: object, limit: int = 60) -> str:
    """A user's value, short enough to quote in a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


@contextmanager
def placed_in(file: Path) -> Iterator[None]:
    """Make an error name the file, unless it names another."""
    try:
        yield
    except InputError as error:
        error.file = error.file or file
        raise


def reason_of(error: Exception) -> str:
    """The system's words for a failure, such as `permission denied`."""
    return (getattr(error, "strerror", None) or str(error)).lower()
