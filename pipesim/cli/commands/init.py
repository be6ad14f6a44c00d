from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from pipesim.cli.console import SetOption
from pipesim.errors import InputError
from pipesim.files import write_text
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.formats.starter import starter_text


def command(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", readable=False, help="A new file, or - to print.")
    ] = Path("scenario.yaml"),
    changes: SetOption = None,
) -> None:
    """Write a short, commented scenario to start from."""
    text = starter_text(parse_changes(changes or []))
    if str(file) == "-":
        print(text, end="")
        return
    if os.path.lexists(file):
        raise InputError("exists already; name a new file, or delete this one first", file=file)
    write_text(file, text)
    print(f"Wrote {file}. Next: pipesim run {shlex.quote(str(file))}")
