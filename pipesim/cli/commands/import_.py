from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from pipesim.cli.console import JsonOption, OutputOption, SetOption, deliver, warn
from pipesim.errors import InputError, placed_in, shown
from pipesim.files import claim
from pipesim.formats.scenario_yaml import parse_changes


def command(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE",
            readable=False,
            help="A Hugging Face config; the script, YAML or log of Megatron, ms-swift, slime, "
            "verl, NeMo, Megatron-Bridge, nanotron or GPT-NeoX; a MindFormers or torchtitan "
            "config; or the PyTorch profiler traces of one run.",
        ),
    ],
    changes: SetOption = None,
    variables: Annotated[
        list[str] | None,
        typer.Option(
            "--var", metavar="NAME=VALUE", help="Fix a script's variable, or its argument: 2=70B."
        ),
    ] = None,
    partial: Annotated[
        bool,
        typer.Option("--partial", help="Write what the file decides, even if keys are missing."),
    ] = False,
    output: OutputOption = None,
    as_json: JsonOption = False,
) -> None:
    """Turn a framework's config, script or log into a scenario.

    No script is executed.
    """
    from pipesim.formats.imports import import_files

    claim(output)
    imported = import_files(files, parse_changes(changes or []), _parse_variables(variables or []))
    if not imported.missing or not (partial or imported.is_model_only):
        imported.scenario()
    with placed_in(imported.file):
        text, document = imported.to_yaml(), imported.to_dict()
    for note in (*imported.notes(), *(f"missing: {line}" for line in imported.missing_lines())):
        warn(note)
    deliver(text, output, document if as_json else None)


def _parse_variables(assignments: list[str]) -> dict[str, str]:
    variables = {}
    for assignment in assignments:
        match = re.fullmatch(r"\$?([A-Za-z_]\w*|[1-9][0-9]?)=(.*)", assignment, re.DOTALL)
        if not match:
            raise InputError(f"--var {shown(assignment)} is not NAME=VALUE, such as TP=4 or 1=70B")
        variables[match[1]] = match[2]
    return variables
