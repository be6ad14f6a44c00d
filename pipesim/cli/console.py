"""What every command shares: its common options, its two output streams and its exit codes."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from pipesim.files import write_text
from pipesim.report.folder import json_text

CHECK_FAILED = 1
BAD_INPUT = 2

ScenarioArgument = Annotated[
    Path,
    typer.Argument(metavar="SCENARIO", readable=False, help="A YAML file, or an example's name."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override or supply a key: parallel.pp=4."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
NoReportOption = Annotated[bool, typer.Option("--no-report", help="Write no report folder.")]
OutputOption = Annotated[
    Path | None,
    typer.Option(
        "-o", "--output", metavar="FILE", readable=False, help="Default: standard output."
    ),
]


def console(stderr: bool = False) -> Console:
    """Markup is off, so that users' text stays text. Piped output is not wrapped at 80."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else 160
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_json(document: Any) -> None:
    sys.stdout.write(json_text(document))


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def deliver(text: str, output: Path | None, document: Any = None) -> None:
    """Write `text` to `output`, or else print it. A JSON `document` is printed in its place."""
    if output:
        write_text(output, text)
    if document is not None:
        print_json(document)
    elif not output:
        sys.stdout.write(text)
