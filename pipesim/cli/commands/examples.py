"""`pipesim examples`: list the scenarios that ship with pipesim, or copy them out."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Annotated

import typer

from pipesim.cli.console import warn
from pipesim.files import read_text, staged_folder
from pipesim.formats.examples import example_files, examples_folder


def command(
    copy_to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy them into this folder, to edit.")
    ] = None,
) -> None:
    """List the example scenarios, which run by name."""
    if copy_to is None:
        examples = example_files()
        width = max(map(len, examples))
        for name, file in examples.items():
            print(f"{name:<{width}}  {read_text(file).splitlines()[0].removeprefix('# ')}")
        return
    with staged_folder(copy_to) as draft:
        for file in sorted(filter(Path.is_file, examples_folder().iterdir())):
            if (copy_to / file.name).exists():
                warn(f"{copy_to / file.name} exists and was left as it is")
            else:
                shutil.copyfile(file, draft / file.name)
    print(f"The examples are in {copy_to}")
