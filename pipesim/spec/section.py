"""A mapping of known keys, validated into a frozen object or into one clear error."""

from __future__ import annotations

import difflib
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
            name = choice(tidy.pop("preset"), preset_names(cls.preset_folder))
            tidy = {"name": name} | preset(cls.preset_folder, name) | tidy
        for key in sorted(tidy.keys() - cls.model_fields.keys()):
            raise InputError(f"unknown key; {cls._fix_for(key)}", key=key)
        for key, field in cls.model_fields.items():
            if field.is_required() and key not in tidy:
                example = f", for example {field.examples[0]}" if field.examples else ""
                raise InputError(f"missing; add it{example}", key=key)
        return tidy

    @classmethod
    def _fix_for(cls, key: str) -> str:
        if not difflib.get_close_matches(key, cls.model_fields, cutoff=0.85):
            for section, fields in _sections().items():
                if key in fields:
                    return f"it belongs under {section}, as {section}.{key}"
        return suggest(key, cls.model_fields)


def _sections() -> dict[str, Mapping[str, object]]:
    """The sections that users most often put a key of in the wrong place."""
    wanted = ("Cluster", "Parallel", "Training")
    return {
        s.__name__.lower(): s.model_fields for s in Section.__subclasses__() if s.__name__ in wanted
    }


@cache
def preset_names(folder: str) -> tuple[str, ...]:
    files = resources.files("pipesim").joinpath("data", folder).iterdir()
    return tuple(sorted(f.name.removesuffix(".toml") for f in files if f.name.endswith(".toml")))


@cache
def preset(folder: str, name: str) -> dict[str, Any]:
    file = resources.files("pipesim").joinpath("data", folder, f"{name}.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))
