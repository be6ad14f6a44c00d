"""Checks of arguments, with MindSpore's exception types: TypeError for a type, else ValueError."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from pipesim.errors import InputError, shown, suggest


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: expected True or False, not {shown(value)}")
    return value


def whole(value: object, name: str, low: int = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name}: expected an int such as {max(low, 1)}, not {shown(value)}")
    if not low <= int(value) <= high:
        allowed = f"at least {low}" if high == math.inf else f"{low} to {high}"
        raise InputError(f"{value} is out of range; use {allowed}", key=name)
    return int(value)


def number(value: object, name: str, *, positive: bool = False, below: float = math.inf) -> float:
    """A finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}: expected a number, not {shown(value)}")
    if not 0 <= float(value) < below or (positive and float(value) == 0):
        allowed = "above 0" if positive else "of at least 0"
        limit = "" if below == math.inf else f" and below {below:g}"
        raise InputError(f"{value} is out of range; use a number {allowed}{limit}", key=name)
    return float(value)


def choice(value: object, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name}: expected one of {', '.join(choices)}, not {shown(value)}")
    if value not in choices:
        raise InputError(f"{shown(value)} is unknown; {suggest(value, choices)}", key=name)
    return value


def only(default: object, **arguments: object) -> None:
    """For MindSpore's arguments of which pipesim supports only the default."""
    for name, value in arguments.items():
        if value != default:
            raise InputError(f"{shown(value)} is not supported; leave it at {default!r}", key=name)


def mapping(
    value: object, name: str, keys: Collection[str], unknown: type[Exception] = ValueError
) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name}: expected a dict with {', '.join(keys)}, not {shown(value)}")
    for key in value:
        if key not in keys:
            raise unknown(f"{name}: {shown(key)} is unknown; {suggest(str(key), keys)}")
    return value
