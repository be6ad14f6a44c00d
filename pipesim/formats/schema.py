"""The scenario's JSON Schema, for editors: pydantic's, widened to the short forms."""

from __future__ import annotations

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from pipesim.spec.document import SEARCHED_SIZES, Document
from pipesim.spec.model import Model
from pipesim.spec.profiles import Accelerator, Framework
from pipesim.spec.section import preset_names

Schema = dict[str, Any]
_SEARCHED_SIZES = {
    **{section.title(): keys for section, keys in SEARCHED_SIZES.items()},
    "ScheduleEntry": ("chunks",),
}
_ONE_OR_MANY = {
    "Parallel": ("layers_per_stage",),
    "Training": ("recompute",),
}


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text() -> str:
    return json.dumps(_scenario_schema(), indent=2, ensure_ascii=False) + "\n"


def _scenario_schema() -> Schema:
    schema = Document.model_json_schema(schema_generator=_WithoutTitles)
    sections, top = schema["$defs"], schema["properties"]
    _allow_searches(sections)
    del schema["required"], sections["Parallel"]["required"]  # `plan` fills them in

    for kind in (Model, Accelerator, Framework):
        assert kind.preset_folder
        name: Schema = {"enum": list(preset_names(kind.preset_folder))}
        if kind is Model:
            config = {"type": "string", "description": "a config.json, its folder, or a hub id"}
            name = {"anyOf": [name, config]}
        sections[kind.__name__] = _with_preset(sections[kind.__name__], name)
    entry = sections["ScheduleEntry"]
    sections["ScheduleEntry"] = {"anyOf": [entry["properties"]["name"]["anyOf"][0], entry]}
    entry["properties"]["rows"]["anyOf"].append({"type": "string"})
    top["schedules"]["anyOf"].append({"$ref": "#/$defs/ScheduleEntry"})
    top["calibration"]["anyOf"].append({"type": "string"})
    what_ifs = sections["WhatIf"]["properties"]
    what_ifs |= {k: {"anyOf": [v, v["items"]]} for k, v in what_ifs.items() if "items" in v}
    return {"$schema": _WithoutTitles.schema_dialect} | schema | {"title": "pipesim scenario"}


def _allow_searches(sections: Schema) -> None:
    """For `plan`, a key may list its candidates, and a size may give bounds."""
    for section in _SEARCHED_SIZES:
        keys = sections[section]["properties"]
        for key in (*_SEARCHED_SIZES[section], *_ONE_OR_MANY.get(section, ())):
            one = keys[key]
            labels = {name: one.pop(name) for name in ("description", "default") if name in one}
            forms = [one, {"type": "array", "items": one}]
            if key in _SEARCHED_SIZES[section]:
                bounds = {"type": "object", "properties": {"min": one, "max": one}}
                forms.append(bounds | {"additionalProperties": False})
            keys[key] = labels | {"anyOf": forms}


def _with_preset(mapping: Schema, name: Schema) -> Schema:
    """A name stands for the mapping, and a mapping that names a preset needs no other key."""
    mapping["properties"]["preset"] = name
    if required := mapping.pop("required", None):
        bases = [key for key in ("preset", "based_on") if key in mapping["properties"]]
        mapping["anyOf"] = [{"required": keys} for keys in (required, *([base] for base in bases))]
    return {"anyOf": [name, mapping]}
