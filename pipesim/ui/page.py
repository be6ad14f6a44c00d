"""Rendering the page's own templates, which include the report's."""

from __future__ import annotations

from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader

from pipesim.report.page import environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    loaders = [PackageLoader("pipesim.ui"), PackageLoader("pipesim.report")]
    return environment().overlay(loader=ChoiceLoader(loaders))
