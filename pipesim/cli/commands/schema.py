from __future__ import annotations

from pipesim.cli.console import OutputOption, deliver


def command(output: OutputOption = None) -> None:
    """Print the scenario's JSON Schema, for editors."""
    from pipesim.formats.schema import schema_text

    deliver(schema_text(), output)
