"""A scenario as plain nested mappings, and changes to it by dotted key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipesim.errors import InputError, ScenarioError, shown
from pipesim.spec.values import is_list

Settings = dict[str, Any]
MAX_VALUES = 100_000
MAX_DEPTH = 20
# What a bare name stands for once a key is set inside it, as in `model.layers=4`.
_SHORT_FORMS = {"model": "preset", "accelerator": "preset", "framework": "preset"}


def tidy_settings(settings: object) -> Settings:
    """A deep copy of plain lists and dicts, with keys in lower case and empty keys left out."""
    if not isinstance(settings, Mapping):
        problem = f"expected keys and values such as `model: llama3-8b`, not {shown(settings)}"
        raise ScenarioError(problem)
    remaining = MAX_VALUES

    def copy(value: Any, path: tuple[str, ...]) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0 or len(path) > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values and {MAX_DEPTH} levels"
            raise ScenarioError(f"is past the limit of {limits}; write it out plainly", key=path[0])
        if isinstance(value, Mapping):
            tidy: Settings = {}
            for written, item in value.items():
                if (key := str(written).strip().lower()) in tidy:
                    raise ScenarioError("appears twice; keep one", key=".".join((*path, key)))
                tidy[key] = copy(item, (*path, key))
            return {key: item for key, item in tidy.items() if item is not None}
        value = value.tolist() if hasattr(value, "tolist") else value  # numpy's numbers and arrays
        if isinstance(value, list | tuple):
            return [copy(item, (*path, str(number))) for number, item in enumerate(value)]
        return value

    tidy: Settings = copy(settings, ())
    return tidy


def with_changes(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    """A copy with each dotted key set. A number indexes a list, and None removes the key."""
    changed = tidy_settings(settings)
    for key, value in changes.items():
        path = [part.strip().lower() for part in key.split(".")]
        if not all(path) or len(path) > MAX_DEPTH:
            raise ScenarioError(f"{shown(key)} is not a key such as parallel.pp")
        try:
            changed = _replaced(changed, path, value, parent="")
        except InputError as error:
            raise ScenarioError(error.problem, key=key) from None
    return tidy_settings(changed)


def _replaced(node: Any, path: list[str], value: Any, parent: str) -> Any:
    if not path:
        return value
    step, rest = path[0], path[1:]
    if isinstance(node, list) or parent == "schedules":
        items = schedule_entries(node) if parent == "schedules" else list(node)
        if not step.isdecimal() or int(step) >= len(items):
            fix = f"use a position below {len(items)}" if items else "set the whole list first"
            raise InputError(f"{parent} is a list of {len(items)} entries; {fix}")
        items[int(step)] = _replaced(items[int(step)], rest, value, parent="entry")
        return items
    if isinstance(node, str) and (short := (_SHORT_FORMS | {"entry": "name"}).get(parent)):
        node = {short: node}
    if node is not None and not isinstance(node, Mapping):
        raise InputError(f"{parent} is {shown(node)} and has no keys; set {parent} itself")
    mapping = dict(node or {})
    return mapping | {step: _replaced(mapping.get(step), rest, value, parent=step)}


def schedule_entries(schedules: Any) -> list[Any]:
    """A list from one entry, from several, or from `a,b` as people type it after --set."""
    if isinstance(schedules, str):
        return [name.strip() for name in schedules.split(",")]
    if is_list(schedules):
        return list(schedules)
    return [] if schedules is None else [schedules]


def value_at(settings: Any, key: str) -> Any:
    """What a dotted key holds, or None."""
    for step in key.split("."):
        if isinstance(settings, list):
            settings = {str(number): item for number, item in enumerate(settings)}
        settings = settings.get(step) if isinstance(settings, Mapping) else None
    return settings
