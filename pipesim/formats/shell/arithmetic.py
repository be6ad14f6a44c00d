"""Bash's integer arithmetic, on text whose `$` expansions are already made."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from pipesim.formats.shell import unknown

_TOKEN = re.compile(r"\w+|\*\*|<<|>>|[<>=!]=|&&|\|\||\S")
_NAME = re.compile(r"[A-Za-z_]\w*")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:([-+*/%]?)=(?!=)(.*)|(\+\+|--)\s*)", re.DOTALL)
_LIMIT = 2**63
_MAX_LENGTH = 2000


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # towards zero, as in C


_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << min(b, 64), ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
    {"**": lambda a, b: int(a ** min(b, 64))},
)
_BINARY = {sign: (n, apply) for n, level in enumerate(_LEVELS) for sign, apply in level.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


def calculate(text: str, lookup: Callable[[str], str], assign: Callable[[str, str], None]) -> str:
    """The value as text, which is unknown if an operand is or if bash would fail."""
    if not (match := _ASSIGNMENT.fullmatch(text)):
        return _value(text, lookup)
    name, sign, rest, step = match.groups()
    before = lookup(name)
    if step or sign:
        rest = f"{name} {step[0]} 1" if step else f"{name} {sign} ({rest})"
    assign(name, after := _value(rest, lookup))
    return before if step else after


def _value(text: str, lookup: Callable[[str], str]) -> str:
    if not unknown.is_known(text) or len(text) > _MAX_LENGTH:
        return unknown.derived(text)
    tokens = [
        lookup(token).strip() if _NAME.fullmatch(token) else token
        for token in _TOKEN.findall(text.replace('"', ""))
    ][::-1]
    if not all(map(unknown.is_known, tokens)):
        return unknown.derived(*tokens[::-1])
    try:
        value = _conditional(tokens)
    except (ValueError, IndexError, ZeroDivisionError):
        return unknown.derived()
    return unknown.derived() if tokens else str(value)


def _conditional(tokens: list[str]) -> int:
    """`tokens` is reversed, so that the next one is popped from its end."""
    condition = _binary(tokens, 0)
    if tokens[-1:] != ["?"]:
        return condition
    tokens.pop()
    when_true = _conditional(tokens)
    _expect(tokens, ":")
    when_false = _conditional(tokens)
    return when_true if condition else when_false


def _binary(tokens: list[str], lowest: int) -> int:
    value = _operand(tokens)
    while tokens and tokens[-1] in _BINARY and _BINARY[tokens[-1]][0] >= lowest:
        level, apply = _BINARY[sign := tokens.pop()]
        value = int(apply(value, _binary(tokens, level + (sign != "**"))))
        if abs(value) >= _LIMIT:
            raise ValueError("past 64 bits")
    return value


def _operand(tokens: list[str]) -> int:
    token = tokens.pop()
    if token in _UNARY:
        return int(_UNARY[token](_operand(tokens)))
    if token == "(":
        value = _conditional(tokens)
        _expect(tokens, ")")
        return value
    if len(token) > 20:
        raise ValueError("past 64 bits")
    return int(token, 8) if re.fullmatch(r"0\d+", token) else int(token or "0", 0)


def _expect(tokens: list[str], token: str) -> None:
    if tokens.pop() != token:
        raise ValueError(f"expected {token}")
