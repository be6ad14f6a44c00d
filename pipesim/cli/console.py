"""What every command shares: its common options, its two output streams and its exit codes."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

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


def console(stderr: bool = False) -> Console:
    """Markup is off, so that users' text stays text. Piped output is not wrapped at 80."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else 160
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
