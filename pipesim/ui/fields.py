"""The page's form, drawn from the scenario's schema, and what its fields show for a scenario."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel

from pipesim.formats.assignments import flow_yaml
from pipesim.formats.schema import Schema
from pipesim.spec.document import Document, ScheduleEntry
from pipesim.spec.scenario import Scenario
from pipesim.spec.section import Section, preset_names
from pipesim.spec.settings import Settings, value_at

FIRST = {  # the settings that matter most, with their titles; all others go by their keys
    "model": "Model",
    "cluster.accelerator": "Accelerator",
    "cluster.devices": "Devices",
    "parallel.pp": "Pipeline ranks, pp",
    "parallel.tp": "Tensor parallel, tp",
    "parallel.ep": "Expert parallel, ep",
    "training.seq_len": "Sequence length",
    "training.global_batch": "Global batch",
    "training.micro_batch": "Micro-batch",
    "training.recompute": "Recompute",
    "schedules": "Schedules",
}
_NOT_SETTINGS = ("version", "calibration")


@dataclass(frozen=True)
class Field:
    """Its control is a `select`, `checks` for a set of names, or `text`, read as by --set."""

    key: str
    control: str
    choices: tuple[str, ...] = ()
    description: str = ""
    is_count: bool = False

    @property
    def group(self) -> str:
        return self.key.rpartition(".")[0] or "scenario"

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]


@cache
def fields() -> tuple[Field, ...]:
    schema = Document.model_json_schema()
    names = schema["$defs"][ScheduleEntry.__name__]["properties"]["name"]["anyOf"][0]["enum"]
    return (*_walk(schema, "", schema["$defs"]), Field("schedules", "checks", tuple(names)))


def _walk(section: Schema, prefix: str, definitions: Schema) -> Iterator[Field]:
    presets = {kind.__name__: kind.preset_folder for kind in _descendants(Section)}
    for name, schema in section["properties"].items():
        key, description = prefix + name, schema.get("description", "")
        forms = [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]
        kind = forms[0].get("$ref", "").rpartition("/")[2]
        if key in _NOT_SETTINGS:
            continue
        if not kind:
            yield _field(key, forms, description)
            continue
        if folder := presets.get(kind):
            yield Field(key, "select", preset_names(folder), description)
        yield from _walk(definitions[kind], f"{key}.", definitions)


def _descendants(kind: type[Section]) -> list[type[Section]]:
    return [kind, *(each for child in kind.__subclasses__() for each in _descendants(child))]


def _field(key: str, forms: list[Schema], description: str) -> Field:
    first = forms[0]
    if first.get("type") == "boolean":
        named = (form["const"] for form in forms if "const" in form)
        return Field(key, "select", ("true", "false", *named), description)
    if names := first.get("items", {}).get("enum"):
        return Field(key, "checks", tuple(names), description)
    is_closed = "enum" in first and (len(forms) == 1 or key in FIRST)
    control = "select" if is_closed else "text"
    return Field(
        key, control, tuple(first.get("enum", ())), description, first.get("type") == "integer"
    )


def written(settings: Settings) -> dict[str, str]:
    """The text of each field that the scenario sets."""
    texts = {}
    for field in fields():
        value = value_at(settings, field.key)
        if field.control == "select" and isinstance(value, Mapping):
            value = value.get("preset")
        if value is not None:
            texts[field.key] = flow_yaml(value)
    return texts


def entries(settings: Settings, scenario: Scenario | None) -> dict[str, list[tuple[str, str]]]:
    """For each set of checks: the name and the text of every entry of its list."""
    lists = {}
    for field in (field for field in fields() if field.control == "checks"):
        value = value_at(settings, field.key)
        if value is None and field.key == "schedules" and scenario:
            value = default_schedules(scenario)
        listed = value.replace(",", " ").split() if isinstance(value, str) else value or []
        lists[field.key] = [
            (str(item.get("name") if isinstance(item, Mapping) else item).lower(), flow_yaml(item))
            for item in (listed if isinstance(listed, list) else [listed])
        ]
    return lists


def default_schedules(scenario: Scenario) -> list[Any]:
    """Those that a scenario gets if it names none, written out."""
    return [
        {"name": job.schedule, "chunks": job.shape.chunks} if job.shape.chunks > 1 else job.schedule
        for job in scenario.jobs
    ]


def defaults(scenario: Scenario) -> dict[str, str]:
    """What applies where a field is left empty."""
    document, work = Document.parse(scenario.settings), scenario.jobs[0].work
    texts = {}
    for field in fields():
        value: Any = document
        for name in field.key.split("."):
            value = getattr(value, name, None)
        if value is None and field.group in ("cluster", "parallel", "training"):
            value = getattr(work, field.name, None)
        if isinstance(value, BaseModel):
            value = getattr(value, "name", None) or "custom"
        if isinstance(value, str | int | float):
            texts[field.key] = f"{value:g}" if isinstance(value, float) else flow_yaml(value)
    return texts
