"""Reads a scenario from a file or a mapping, along with the files that it names."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipesim.errors import InputError, ScenarioError, shown
from pipesim.files import exists, is_file, locate, note_input
from pipesim.formats.examples import find_example
from pipesim.formats.yaml_text import YamlDocument, dump_yaml, parse_yaml, read_yaml
from pipesim.spec.document import FORMAT_VERSION, NOT_A_SCENARIO, Document
from pipesim.spec.scenario import Scenario, build_scenario
from pipesim.spec.settings import Settings, tidy_settings, with_changes

Changes = Mapping[str, Any]
_IMPORTED_SUFFIXES = (".sh", ".slurm", ".sbatch", ".log", ".out", ".toml", ".csv")
_NOT_THE_JOB = ("name", "not_modelled", "calibration", "what_if", "cluster.price", "cluster.mtbf")
_MAY_BE_SUPPLIED = ("model", "cluster", "parallel.pp", "training.seq_len", "training.global_batch")


@dataclass(frozen=True)
class Draft:
    """A scenario that is read but not yet checked, so it may leave keys open for a search."""

    settings: Settings
    file: Path | None = None
    text: YamlDocument = field(default_factory=YamlDocument)
    changed_keys: tuple[str, ...] = ()

    def changed(self, changes: Changes) -> Draft:
        """With dotted keys set, and with the files that it then names read in."""
        keys = (*self.changed_keys, *(key.strip().lower() for key in changes))
        draft = replace(self, changed_keys=keys)
        with draft.placing_errors():
            settings = _with_files(with_changes(self.settings, changes), draft._folder_for)
        return replace(draft, settings=_with_departures(settings, self.settings, changes))

    def _is_changed(self, key: str | None) -> bool:
        return any(f"{key}.".startswith(f"{changed}.") for changed in self.changed_keys)

    def _folder_for(self, key: str, path: str | os.PathLike[str]) -> Path:
        """Paths are relative to the file, but one from --set also to where it is typed."""
        is_typed_here = self._is_changed(key) and exists(path)
        return self.file.parent if self.file and not is_typed_here else Path()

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
            if error.file == self.file and error.line is None and not self._is_changed(error.key):
                error.line = self.text.line_of(error.key)
            raise error from None


Source = str | os.PathLike[str] | Mapping[str, Any] | Scenario | Draft


def load_scenario(source: Source, changes: Changes | None = None) -> Scenario:
    if isinstance(source, Scenario) and not changes:
        return source
    return read_draft(source, changes).build()


def read_draft(source: Source, changes: Changes | None = None) -> Draft:
    if isinstance(source, Draft):
        return source.changed(changes or {})
    if isinstance(source, Scenario):
        return Draft(source.settings, source.file).changed(changes or {})
    if not isinstance(source, str | os.PathLike):
        return Draft(tidy_settings(source)).changed(changes or {})
    file = Path(source)
    with Draft({}, file).placing_errors():
        file = find_example(file)
        if file.suffix.lower() in _IMPORTED_SUFFIXES and is_file(file):
            raise InputError(NOT_A_SCENARIO)
        text = read_yaml(file)
        if text.value is None:
            raise InputError("is empty; `pipesim init` writes one that starts `model: llama3-8b`")
    with Draft({}, file, text).placing_errors():
        settings = tidy_settings(text.value)
    return Draft(settings, file, text).changed(changes or {})


def dump_scenario(settings: Settings) -> str:
    """The text of a scenario file: its version first, and its sections in their usual order."""
    ordered = {key: settings[key] for key in Document.model_fields if key in settings}
    return dump_yaml({"version": FORMAT_VERSION} | ordered | settings)


def parse_changes(assignments: Iterable[str]) -> dict[str, Any]:
    """The changes that `--set KEY=VALUE` options stand for. A value is read as YAML."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {shown(assignment)} is not KEY=VALUE, such as parallel.pp=4")
        changes.pop(key.strip(), None)  # so that they apply in the order typed
        try:
            changes[key.strip()] = parse_yaml(value, key.strip()).value
        except InputError as error:
            raise InputError(error.problem, key=f"--set {key}") from None
    return changes


def _with_files(settings: Settings, folder_for: Callable[[str, Any], Path]) -> Settings:
    """Settings that mean the same in any folder."""
    settings = dict(settings)
    model = settings.get("model")
    model = {"preset": model} if isinstance(model, str | os.PathLike) else model
    if isinstance(model, dict) and isinstance(model.get("preset"), str | os.PathLike):
        changed = dict(model)
        reference = os.fspath(changed.pop("preset"))
        folder = folder_for("model.preset", reference)
        if _names_a_config(reference, folder):
            from pipesim.formats.hf.config import model_settings

            with _naming("model"):
                stated, left_out = model_settings(reference, folder)
            settings["model"] = stated | changed
            settings = with_not_modelled(settings, left_out)
    if isinstance(path := settings.get("calibration"), str | os.PathLike):
        with _naming("calibration"):
            file = locate(path, folder_for("calibration", path))
            settings["calibration"] = read_yaml(file).value or {}
    entries = settings.get("schedules")
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries]):
        if isinstance(entry, dict) and isinstance(path := entry.get("csv"), str | os.PathLike):
            folder = folder_for(f"schedules.{number}.csv", path)
            with _naming(f"schedules.{number}.csv"):
                note_input(file := locate(path, folder))  # now, since a search reads it late
            entry["csv"] = os.path.abspath(file)
    return settings


def with_not_modelled(settings: Settings, sentences: Iterable[str]) -> Settings:
    known = settings.get("not_modelled", [])
    known = known if isinstance(known, list) else [known]
    listed = known + [sentence for sentence in dict.fromkeys(sentences) if sentence not in known]
    return settings | {"not_modelled": listed} if listed else settings


def _with_departures(settings: Settings, before: Settings, changes: Changes) -> Settings:
    """Record the changes that make this another job than the one that was measured."""
    keys = [key.strip().lower() for key in changes]
    measured = settings.get("measured")
    if not isinstance(measured, dict) or any(key.startswith("measured") for key in keys):
        return settings

    def departs(key: str) -> bool:
        old, new = _value_at(before, key), _value_at(settings, key)
        is_supplied = old is None and key.startswith(_MAY_BE_SUPPLIED)
        return old != new and not is_supplied and not key.startswith(_NOT_THE_JOB)

    if not (departures := list(filter(departs, keys))):
        return settings
    earlier = measured.get("changed_since", [])
    since = [*earlier, *departures] if isinstance(earlier, list) else earlier
    return settings | {"measured": measured | {"changed_since": since}}


def _value_at(node: Any, key: str) -> Any:
    """Of a key inside a preset or a list, that whole value."""
    for part in key.split("."):
        node = node.get(part) if isinstance(node, dict) else node
    return node


def _names_a_config(model: str, folder: Path) -> bool:
    """Whether it is a path or a hub id, as against the name of a preset."""
    is_folder = exists(folder / model / "config.json")
    return is_folder or "/" in model or "\\" in model or model.lower().endswith(".json")


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ScenarioError(str(error), key=key) from None
