"""A mapping of known keys, validated into a frozen object or into one clear error."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from pipesim.errors import InputError, ScenarioError, shown, suggest
from pipesim.spec.values import choice


class Section(BaseModel):
    """With `preset_folder`, a preset's name stands for its mapping.

    `{preset: name, key: value}` then changes some of its keys.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    preset_folder: ClassVar[str | None] = None
    hints: ClassVar[Mapping[str, str]] = {}  # the fix for a key that people expect, or leave out

    @classmethod
    def parse(cls, settings: object, key: str = "") -> Self:
        """Raises ScenarioError with the dotted path of the first wrong key, starting at `key`."""
        try:
            return cls.model_validate(settings)
        except ValidationError as failure:
            first = failure.errors(include_url=False, include_input=False)[0]
        cause = first.get("ctx", {}).get("error", first["msg"])
        inner, problem = (
            (cause.key, cause.problem) if isinstance(cause, InputError) else (None, str(cause))
        )
        path = ".".join(str(part) for part in (key, *first["loc"], inner) if part not in ("", None))
        raise ScenarioError(problem, key=path or None)

    @classmethod
    def expand(cls, settings: object) -> object:
        """The mapping that a short form stands for."""
        return {"preset": settings} if cls.preset_folder and isinstance(settings, str) else settings

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, settings: object) -> object:
        if isinstance(settings, cls):
            return settings
        settings = cls.expand(settings)
        if not isinstance(settings, Mapping):
            keys = ", ".join(cls.model_fields)
            raise ValueError(f"expected a mapping with keys from {keys}, not {shown(settings)}")
        tidy = dict(settings)
        if cls.preset_folder and "preset" in tidy:
            try:
                name = choice(tidy.pop("preset"), preset_names(cls.preset_folder))
            except ValueError as error:
                raise ValueError(f"{error}, or describe your own as a mapping") from None
            tidy = {"name": name} | preset(cls.preset_folder, name) | tidy
        for key in sorted(tidy.keys() - cls.model_fields.keys()):
            fix = cls.hints.get(key) or suggest(key, cls.model_fields)
            raise InputError(f"unknown key; {fix}", key=key)
        for key, field in cls.model_fields.items():
            if field.is_required() and key not in tidy:
                example = f", for example {field.examples[0]}" if field.examples else ""
                raise InputError(f"missing; {cls.hints.get(key, f'add it{example}')}", key=key)
        return tidy


@cache
def preset_names(folder: str) -> tuple[str, ...]:
    files = resources.files("pipesim").joinpath("data", folder).iterdir()
    return tuple(sorted(f.name.removesuffix(".toml") for f in files if f.name.endswith(".toml")))


@cache
def preset(folder: str, name: str) -> dict[str, Any]:
    file = resources.files("pipesim").joinpath("data", folder, f"{name}.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))
