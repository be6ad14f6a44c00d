"""Rendering a template. Everything that goes into one is escaped, unless it is marked as HTML."""

from __future__ import annotations

import base64
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipesim.report import bars, palette
from pipesim.report.table import narrowed
from pipesim.units import format_bytes, format_seconds


def render(template: str, **values: Any) -> str:
    return environment().get_template(template).render(values)


@cache
def environment() -> Environment:
    templates = Environment(
        loader=PackageLoader("pipesim.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals |= {"palette": palette, "far_past_limit": bars.FAR_PAST_LIMIT}
    templates.filters |= {
        "seconds": format_seconds,
        "bytes": format_bytes,
        "themed": lambda colour: f"var(--for-{colour[1:]},{colour})",
        "narrowed": lambda table, width: narrowed(table, width, lambda text: min(len(text), 16)),
        "legend": bars.legend,
        "png_url": lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}",
    }
    return templates
