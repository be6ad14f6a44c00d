import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from pipesim.formats.examples import example_files
from pipesim.formats.schema import schema_text
from pipesim.formats.yaml_text import parse_yaml, read_yaml

PUBLISHED = Path(__file__).parents[2] / "docs" / "scenario.schema.json"


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json.loads(schema_text()))


def test_the_published_schema_is_current():
    fix = "run: pipesim schema -o docs/scenario.schema.json"
    assert json.loads(PUBLISHED.read_text(encoding="utf-8")) == json.loads(schema_text()), fix


@pytest.mark.parametrize("name", example_files())
def test_each_example_is_valid(validator, name):
    validator.validate(read_yaml(example_files()[name]).value)


@pytest.mark.parametrize(
    "text",
    [
        "model: ./config.json",
        "model: {preset: llama3-8b, layers: 4}",
        "cluster: {accelerator: {preset: h100, memory_gib: 40}, devices: 8}",
        "parallel: {pp: [2, 4], tp: {max: 8}, layers_per_stage: [even, [3, 1]]}",
        "schedules: 1f1b",
        "schedules: [gpipe, {csv: order.csv}, {name: interleaved, chunks: [2, 4]}]",
        "what_if: {ranks: {rank: 1, speed: 0.5}}",
        "calibration: mine.yaml",
    ],
)
def test_short_forms_are_valid(validator, text):
    validator.validate(parse_yaml(text).value)


@pytest.mark.parametrize(
    "text",
    [
        "modle: llama3-8b",
        "model: {layers: 4}",
        "cluster: {accelerator: h1000, devices: 8}",
        "parallel: {pp: 0}",
        "training: {dtype: int8}",
        "schedules: [zigzag]",
    ],
)
def test_mistakes_are_invalid(validator, text):
    assert not validator.is_valid(parse_yaml(text).value)
