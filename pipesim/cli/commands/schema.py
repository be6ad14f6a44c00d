from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from pipesim.files import write_text


def command(
    out: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Default: standard output."),
    ] = None,
) -> None:
    """Print the JSON Schema of a scenario, with which editors complete and check its keys."""
    from pipesim.formats.schema import schema_text

    if out:
        write_text(out, schema_text())
    else:
        sys.stdout.write(schema_text())
