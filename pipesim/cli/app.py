"""The `pipesim` command."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from pipesim.cli.commands import (
    calibrate,
    diff,
    examples,
    execute,
    export,
    import_,
    init,
    plan,
    run,
    schedules,
    schema,
    sweep,
    ui,
    validate,
    verify,
)
from pipesim.cli.console import BAD_INPUT
from pipesim.cli.streams import checked_streams
from pipesim.errors import InputError
from pipesim.files import guarding_inputs

COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.command,
    "ui": ui.command,
    "verify": verify.command,
    "plan": plan.command,
    "sweep": sweep.command,
    "schedules": schedules.command,
    "import": import_.command,
    "export": export.command,
    "validate": validate.command,
    "calibrate": calibrate.command,
    "diff": diff.command,
    "execute": execute.command,
    "examples": examples.command,
    "init": init.command,
    "schema": schema.command,
}


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        epilog="Start with: pipesim run llama8",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for name, command in COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]  # typer would cut it short
        app.command(name, short_help=summary)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pipesim {version('pipesim')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Simulate, verify and plan pipeline-parallel training."""


def main(arguments: Sequence[str] | None = None) -> None:
    with checked_streams(), guarding_inputs():
        try:
            build_app()(arguments, prog_name="pipesim")
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(BAD_INPUT)
