"""What a scenario says about a key that the planner searches: nothing, candidates or a bound."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pipesim.errors import ScenarioError, suggest
from pipesim.spec import values
from pipesim.spec.document import Parallel, Training
from pipesim.spec.settings import Settings, value_at

MAX_CANDIDATES = 64


@dataclass(frozen=True)
class Axis:
    """A whole-number key. One value is a list of one candidate."""

    listed: tuple[int, ...] | None
    low: int
    high: int

    @classmethod
    def read(cls, given: object, key: str, low: int = 1, high: int = values.MAX_COUNT) -> Axis:
        def whole(value: object, key: str) -> int:
            try:
                return values.whole(value, low, high)
            except ValueError as error:
                forms = "to search, list candidates or give a bound such as {max: 8}"
                raise ScenarioError(f"{error}; {forms}", key=key) from None

        if given is None:
            return cls(None, low, high)
        if not isinstance(given, Mapping):
            return cls(
                tuple(sorted({whole(value, key) for value in listed(given, key)})), low, high
            )
        for name in sorted(given.keys() - {"min", "max"}):
            raise ScenarioError(
                f"unknown key; {suggest(name, ('min', 'max'))}", key=f"{key}.{name}"
            )
        least = whole(given.get("min", low), f"{key}.min")
        most = whole(given.get("max", high), f"{key}.max")
        if least > most:
            raise ScenarioError(f"min {least} is above max {most}; swap them", key=key)
        return cls(None, least, most)

    def among(self, usual: Iterable[int]) -> list[int]:
        """The listed candidates, or else those of the usual ones that are within the bound."""
        if self.listed:
            return list(self.listed)
        return [value for value in usual if self.low <= value <= self.high]


def listed(given: object, key: str) -> list[Any]:
    candidates = given if isinstance(given, list) else [given]
    if not 1 <= len(candidates) <= MAX_CANDIDATES:
        problem = f"list from 1 to {MAX_CANDIDATES} candidates, or remove the key to search it"
        raise ScenarioError(problem, key=key)
    return candidates


def per_stage_candidates(given: object, key: str) -> list[Any]:
    """A value may itself be a list: `[4, 4]` is one candidate, `[even, [4, 4]]` two."""
    is_counts = isinstance(given, list) and all(map(_is_number, given))
    return [given] if is_counts and given else listed(given, key)


def candidates(
    settings: Settings, key: str, read: Callable[[object, str], list[Any]] = listed
) -> list[Any]:
    """The checked values that the scenario lists for a key; none if it leaves the key out."""
    if (given := value_at(settings, key)) is None:
        return []
    section, name = key.split(".")
    kind, rest = (Parallel, {"pp": 1}) if section == "parallel" else (Training, {})
    return [getattr(kind.parse(rest | {name: value}, section), name) for value in read(given, key)]


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return not isinstance(value, bool)
