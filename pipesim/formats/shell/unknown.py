"""Text that a script does not decide, carried as marks inside ordinary strings.

A mark names its cause, and survives concatenation, splitting into words and being parsed again by
`eval`. So a flag built from `$2` still says so when it reaches the command line.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from itertools import pairwise

Value = str | tuple[str, ...]  # a variable or an array

_MARK = re.compile("\ue000([^\ue000\ue001]*)\ue001")
_DERIVED = "\ue002"  # tells a value computed from an unset variable from that variable itself
_RESERVED = re.compile("[\ue000-\ue002]")
_MAX_CAUSES = 4
ARGUMENTS = "@"
SEVERAL_LAUNCHES = "which.launch"


def without_reserved(text: str) -> str:
    return _RESERVED.sub("", text)


def unset(name: str) -> str:
    """The value of a variable or a numbered argument that nothing has set."""
    return f"\ue000{name}\ue001"


def output_of(program: str) -> str:
    name = re.sub(r"[^\w.-]", "", os.path.basename(plain(program)))[:40]
    return derived(unset(f"run.{name}"))


def derived(*texts: str) -> str:
    """An unknown value, for the same reasons as these."""
    return _DERIVED + "".join(map(unset, causes(*texts)[:_MAX_CAUSES]))


def causes(*texts: str) -> list[str]:
    return list(dict.fromkeys(cause for text in texts for cause in _MARK.findall(text)))


def is_known(text: str) -> bool:
    return not _RESERVED.search(text)


def plain(text: str) -> str:
    """The part of the text that is known."""
    return _RESERVED.sub("", _MARK.sub("", text))


def after_last(text: str) -> str:
    """The known end of the text."""
    return _RESERVED.split(text)[-1]


def filled(text: str, stand_in: str) -> str:
    """The text with `stand_in` for each run of unknown parts."""
    return re.sub(f"(?:{_MARK.pattern}|{_DERIVED})+", stand_in, text)


def if_unset_is_empty(text: str) -> str:
    return text if _DERIVED in text else _MARK.sub("", text)


def either(first: Value, second: Value, doubt: str) -> Value:
    """What two branches agree on, around the words of both, which `doubt` marks."""
    if first == second:
        return first
    one, other = (tuple(v.split()) if isinstance(v, str) else v for v in (first, second))
    start = _shared(one, other)
    end = _shared(one[start:][::-1], other[start:][::-1])
    ours, theirs = (_options(side[start : len(side) - end]) for side in (one, other))
    common = {option for option in set(ours) & set(theirs) if option[0].startswith("--")}
    middle = [
        word if option in common else plain(word) + derived(doubt, word)
        for option in ours + [option for option in theirs if option not in common]
        for word in option
    ]
    words = (*one[:start], *middle, *one[len(one) - end :])
    if isinstance(first, str) and isinstance(second, str):
        return f" {' '.join(words)} " if len(one) > 1 or len(other) > 1 else " ".join(words)
    return words


def _options(words: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The words in runs, each from a flag up to the next."""
    starts = [n for n, word in enumerate(words) if n == 0 or word.startswith("--")]
    return [words[start:end] for start, end in pairwise([*starts, len(words)])]


def _shared(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    unequal = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unequal, min(len(one), len(other)))


def describe(names: Iterable[str]) -> str:
    def one(name: str) -> str:
        if name.startswith("run."):
            return f"the result of `{name.removeprefix('run.')}`"
        if name == SEVERAL_LAUNCHES:
            return "which of the script's launches is meant"
        if name == ARGUMENTS:
            return "the script's arguments"
        return f"argument ${name}" if name.isdecimal() else f"${name}"

    *others, last = [*map(one, names)] or ["a part of the script that pipesim cannot follow"]
    return f"{', '.join(others)} and {last}" if others else last
