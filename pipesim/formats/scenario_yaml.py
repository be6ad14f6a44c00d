"""Reads a scenario from a file or a mapping, along with the files that it names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipesim.errors import InputError, ScenarioError, shown
from pipesim.formats.examples import find_example
from pipesim.formats.yaml_text import YamlDocument, parse_yaml, read_yaml
from pipesim.spec.scenario import Scenario, build_scenario
from pipesim.spec.settings import Settings, tidy_settings, with_changes

Source = str | os.PathLike[str] | Mapping[str, Any] | Scenario
Changes = Mapping[str, Any]


@dataclass(frozen=True)
class Draft:
    """A scenario that is read but not yet checked, so it may leave keys open for a search."""

    settings: Settings
    file: Path | None = None
    text: YamlDocument = field(default_factory=YamlDocument)

    def changed(self, changes: Changes) -> Draft:
        """With dotted keys set, and with the files that it then names read in."""
        folder = self.file.parent if self.file else Path()
        lines = {
            key: line
            for key, line in self.text.lines.items()
            if not any(f"{key}.".startswith(f"{changed.lower()}.") for changed in changes)
        }
        with self.placing_errors():
            settings = _with_files(with_changes(self.settings, changes), folder)
        return Draft(settings, self.file, YamlDocument(lines=lines))

    def build(self) -> Scenario:
        with self.placing_errors():
            return build_scenario(self.settings, self.file)

    @contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Turn bad input into a ScenarioError that names this file and the key's line."""
        try:
            yield
        except InputError as cause:
            error = ScenarioError.of(cause, file=self.file)
            if error.file == self.file and error.line is None:
                error.line = self.text.line_of(error.key)
            raise error from None


def load_scenario(source: Source, changes: Changes | None = None) -> Scenario:
    if isinstance(source, Scenario) and not changes:
        return source
    return read_draft(source, changes).build()


def read_draft(source: Source, changes: Changes | None = None) -> Draft:
    if isinstance(source, Scenario):
        return Draft(source.settings, source.file).changed(changes or {})
    if not isinstance(source, str | os.PathLike):
        return Draft(tidy_settings(source)).changed(changes or {})
    file = Path(source)
    with Draft({}, file).placing_errors():
        file = find_example(file)
        text = read_yaml(file)
        if text.value is None:
            raise InputError("is empty; `pipesim init` writes one that starts `model: llama3-8b`")
    with Draft({}, file, text).placing_errors():
        settings = tidy_settings(text.value)
    return Draft(settings, file, text).changed(changes or {})


def parse_changes(assignments: Iterable[str]) -> dict[str, Any]:
    """The changes that `--set KEY=VALUE` options stand for. A value is read as YAML."""
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {shown(assignment)} is not KEY=VALUE, such as parallel.pp=4")
        try:
            changes[key.strip()] = parse_yaml(value).value
        except InputError as error:
            raise InputError(error.problem, key=f"--set {key}") from None
    return changes


def _with_files(settings: Settings, folder: Path) -> Settings:
    """Settings that mean the same in any folder."""
    settings = dict(settings)
    with _naming("model"):
        model = settings.get("model")
        model = {"preset": model} if isinstance(model, str) else model
        if isinstance(model, dict) and _names_a_config(model.get("preset"), folder):
            from pipesim.formats.hf import model_settings

            changed = {key: value for key, value in model.items() if key != "preset"}
            settings["model"] = model_settings(model["preset"], folder) | changed
    with _naming("calibration"):
        if isinstance(path := settings.get("calibration"), str | os.PathLike):
            settings["calibration"] = read_yaml(folder / Path(path).expanduser()).value or {}
    entries = settings.get("schedules")
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, dict) and isinstance(path := entry.get("csv"), str | os.PathLike):
            entry["csv"] = os.path.abspath(folder / os.path.expanduser(path))
    return settings


def _names_a_config(model: object, folder: Path) -> bool:
    """Whether it is a path or a hub id, as against the name of a preset."""
    if not isinstance(model, str):
        return False
    is_folder = os.path.exists(folder / model / "config.json")
    return is_folder or "/" in model or "\\" in model or model.lower().endswith(".json")


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ScenarioError(str(error), key=key) from None
