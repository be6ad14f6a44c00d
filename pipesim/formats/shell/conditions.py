"""The truth of `[ ... ]` and `[[ ... ]]`, which may be unknown.

The words are grouped here and not by the parser, whose tree gives `-a` the wrong precedence.
"""

from __future__ import annotations

import fnmatch
import operator
import re
from collections.abc import Callable, Sequence

from pipesim.formats.shell import unknown

Truth = bool | str  # a string is the unknown value that stands in the way

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS = {"=", "==", "!=", "=~", "<", ">", *_NUMERIC}


def negated(truth: Truth) -> Truth:
    return truth if isinstance(truth, str) else not truth


def any_of(truths: Sequence[Truth]) -> Truth:
    doubts = [truth for truth in truths if isinstance(truth, str)]
    return True in truths or (unknown.derived(*doubts) if doubts else False)


def matches(text: str, pattern: str) -> Truth:
    if pattern == "*":
        return True
    if not unknown.is_known(text + pattern) or len(pattern) > 200:
        return unknown.derived(text, pattern)
    return fnmatch.fnmatchcase(text, pattern)


class Condition:
    """`is_empty` decides what an unset variable counts as; `globs` is true within `[[ ]]`."""

    def __init__(self, words: Sequence[str], is_empty: Callable[[str], Truth], globs: bool) -> None:
        self._words = list(words)[::-1]
        self._is_empty = is_empty
        self._globs = globs

    def truth(self) -> Truth:
        try:
            truth = self._any() if self._words else False
        except IndexError:
            return unknown.derived()
        return unknown.derived(*self._words) if self._words else truth

    def _take(self, *signs: str) -> bool:
        if found := bool(self._words) and self._words[-1] in signs:
            self._words.pop()
        return found

    def _any(self) -> Truth:
        truths = [self._all()]
        while self._take("-o", "||"):
            truths.append(self._all())
        return any_of(truths)

    def _all(self) -> Truth:
        failures = [negated(self._single())]
        while self._take("-a", "&&"):
            failures.append(negated(self._single()))
        return negated(any_of(failures))

    def _single(self) -> Truth:
        if len(self._words) > 2 and self._words[-2] in _COMPARISONS:
            return self._compare(self._words.pop(), self._words.pop(), self._words.pop())
        if self._take("!"):
            return negated(self._single())
        if self._take("("):
            truth = self._any()
            return truth if self._take(")") else unknown.derived()
        word = self._words.pop()
        if not re.fullmatch(r"-[a-zA-Z]", word):
            return negated(self._is_empty(word))
        operand = self._words.pop()
        if word in ("-z", "-n"):
            return self._is_empty(operand) if word == "-z" else negated(self._is_empty(operand))
        return unknown.output_of("test")  # a question about the files of another machine

    def _compare(self, left: str, sign: str, right: str) -> Truth:
        if sign in ("=", "==", "!="):
            equal: Truth
            if "" in (left, right):
                equal = self._is_empty(left + right)
            elif self._globs or not unknown.is_known(left + right):
                equal = matches(left, right)
            else:
                equal = left == right
            return negated(equal) if sign == "!=" else equal
        if sign in _NUMERIC and all(re.fullmatch(r"\s*-?\d{1,18}\s*", n) for n in (left, right)):
            return bool(_NUMERIC[sign](int(left), int(right)))
        if sign == "=~" and unknown.is_known(left) and re.fullmatch(r"[\w-]+", right):
            return right in left
        return unknown.derived(left, right)
