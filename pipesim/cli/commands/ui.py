"""`pipesim ui`: serve the interactive page."""

from __future__ import annotations

import threading
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from pipesim.cli.console import SetOption
from pipesim.formats.scenario_yaml import parse_changes

StartArgument = Annotated[
    Path,
    typer.Argument(metavar="[SCENARIO]", readable=False, help="A YAML file, or an example's name."),
]
PortOption = Annotated[
    int,
    typer.Option(
        metavar="N", min=0, max=65535, help="Default: any that is free.", show_default=False
    ),
]
NoBrowserOption = Annotated[bool, typer.Option("--no-browser", help="Only print the address.")]


def command(
    scenario: StartArgument = Path("llama8"),
    port: PortOption = 0,
    no_browser: NoBrowserOption = False,
    changes: SetOption = None,
) -> None:
    """Change a setting and see the step, on a local page."""
    from pipesim.ui.server import LOOPBACK, listen
    from pipesim.ui.start import start_from

    server = listen(start_from(scenario, parse_changes(changes or [])), port)
    address = f"http://{LOOPBACK}:{server.port}/"
    print(f"pipesim is at {address} until Ctrl-C", flush=True)
    if not no_browser:  # a browser in the terminal would wait for the page
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
    server.serve_forever()
