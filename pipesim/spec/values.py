"""Values as people write them: "4096", 64.0, `H100`, `yes`. Each reader's error gives the fix."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

from pydantic import PlainValidator, WithJsonSchema

from pipesim.errors import shown, suggest

T = TypeVar("T")
MAX_COUNT = 10**9
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WITH_UNIT = re.compile(r"\s*(\d{1,15}(?:\.\d{1,15})?) ?([a-zµ%/]{0,8})\s*")
_NOT_IN_A_LINE = re.compile(
    r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_SCALES = {"k": 1024, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "%": 0.01}


def number(value: object, low: float = 0, high: float = 1e15, *, above_low: bool = False) -> float:
    parsed = _as_float(value)
    if parsed is None or not low <= parsed <= high or (above_low and parsed == low):
        rule = f"above {low:g}" if above_low else f"of at least {low:g}"
        rule += f" and at most {high:g}" if high < 1e15 or (parsed or 0) > high else ""
        example = min(max(low + above_low, min(abs(parsed or _meant(value)), high)), high)
        raise ValueError(f"expected a number {rule}, such as {example:g}, not {shown(value)}")
    return parsed


def whole(value: object, low: int = 1, high: int = MAX_COUNT) -> int:
    parsed = _as_float(value)
    if parsed is None or not parsed.is_integer() or not low <= parsed <= high:
        example = min(max(low, round(parsed or _meant(value))), high)
        rule = f"from {low} to {high:,}"
        raise ValueError(f"expected a whole number {rule}, such as {example}, not {shown(value)}")
    return int(parsed)


def _as_float(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        parsed = float(value)
    except (ValueError, OverflowError):
        return None
    return parsed if math.isfinite(parsed) else None


def _meant(value: object) -> float:
    """A guess at text such as `8,192`, `8k` or `10 ms`, to suggest but never to use."""
    written = value.lower() if isinstance(value, str) else ""
    match = _WITH_UNIT.fullmatch(re.sub(r",(?=\d{3}\b)", "", written).replace(",", "."))
    return float(match[1]) * _SCALES.get(match[2], 1) if match else 1


def flag(value: object) -> bool:
    word = {"1": "true", "0": "false"}.get(text := str(value).strip().lower(), text)
    if word not in _FLAGS:
        raise ValueError(f"expected true or false, not {shown(value)}")
    return _FLAGS[word]


def text(value: object) -> str:
    if not isinstance(value, str | numbers.Real) or not str(value).strip():
        raise ValueError(f"expected a name such as my-run, not {shown(value)}")
    if len(str(value)) > 200 or not is_one_line(str(value)):
        raise ValueError(f"{shown(value)} is not one line of at most 200 characters; shorten it")
    return str(value).strip()


def is_one_line(words: str) -> bool:
    """Any space or joiner may be in it, but nothing that steers a terminal or reorders text."""
    return not _NOT_IN_A_LINE.search(words)


def choice(value: object, names: Iterable[str], aliases: dict[str, str] | None = None) -> str:
    """The name that `value` spells, in any letter case and with or without its hyphens."""
    word = re.sub(r"[\s_\u2010-\u2015]", "-", str(value).strip().lower())
    word = (aliases or {}).get(word, word)
    known = {name.replace("-", ""): name for name in names}
    if (name := known.get(word.replace("-", ""))) is None:
        raise ValueError(f"unknown name {shown(value)}; {suggest(word, known.values())}")
    return name


def each(values: Iterable[object], read: Callable[[object], T]) -> tuple[T, ...]:
    items = []
    for position, value in enumerate(values):
        try:
            items.append(read(value))
        except ValueError as error:
            raise ValueError(f"entry {position}: {error}") from None
    return tuple(items)


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1


def one_of(*names: str, aliases: dict[str, str] | None = None) -> PlainValidator:
    return PlainValidator(
        lambda value: choice(value, names, aliases),
        json_schema_input_type=Annotated[Any, WithJsonSchema({"enum": list(names)})],
    )


def whole_between(low: int, high: int) -> PlainValidator:
    schema = WithJsonSchema({"type": "integer", "minimum": low, "maximum": high})
    return PlainValidator(
        lambda value: whole(value, low, high), json_schema_input_type=Annotated[Any, schema]
    )


def number_between(low: float, high: float, *, above_low: bool = False) -> PlainValidator:
    bounds = {"exclusiveMinimum" if above_low else "minimum": low, "maximum": high}
    return PlainValidator(
        lambda value: number(value, low, high, above_low=above_low),
        json_schema_input_type=Annotated[Any, WithJsonSchema({"type": "number", **bounds})],
    )


Count = Annotated[int, whole_between(1, MAX_COUNT)]
CountOrZero = Annotated[int, whole_between(0, MAX_COUNT)]
Positive = Annotated[float, number_between(0, 1e15, above_low=True)]
NonNegative = Annotated[float, number_between(0, 1e15)]
Share = Annotated[float, number_between(0, 1)]
Flag = Annotated[bool, PlainValidator(flag, json_schema_input_type=bool)]
Text = Annotated[str, PlainValidator(text, json_schema_input_type=str)]
