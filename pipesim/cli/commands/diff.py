from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipesim.cli.console import CHECK_FAILED, JsonOption, SetOption, console, print_json
from pipesim.errors import InputError
from pipesim.formats.scenario_yaml import load_scenario, parse_changes
from pipesim.report.words import sentence
from pipesim.spec.values import choice

if TYPE_CHECKING:
    from pipesim.diff.findings import Diagnosis

_DUMP = "a .safetensors or .npz file, or a folder of them."
_MOST_FINDINGS = 20


def command(
    reference: Annotated[Path, typer.Argument(readable=False, help=f"The trusted dump: {_DUMP}")],
    candidate: Annotated[Path, typer.Argument(readable=False, help=f"The one in doubt: {_DUMP}")],
    scenario: Annotated[
        Path | None, typer.Option(readable=False, help="The candidate's run, to name causes by.")
    ] = None,
    changes: SetOption = None,
    dtype: Annotated[
        str | None, typer.Option(help="What the runs computed in; by default the scenario's.")
    ] = None,
    microbatches: Annotated[
        Path | None,
        typer.Option(readable=False, help="A folder with a dump of each micro-batch on its own."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two gradient dumps and name the likely cause of a difference."""
    from pipesim.diff.diagnose import diagnose

    if changes and not scenario:
        raise InputError("changes a scenario; give --scenario too", key="--set")
    loaded = load_scenario(scenario, parse_changes(changes or [])) if scenario else None
    diagnosis = diagnose(reference, candidate, loaded, dtype and _precision(dtype), microbatches)
    if as_json:
        print_json(diagnosis.to_dict())
    else:
        _print(diagnosis)
    if not diagnosis.equal:
        raise typer.Exit(CHECK_FAILED)


def _precision(dtype: str) -> str:
    from pipesim.diff.tolerance import PRECISIONS, SCENARIO_DTYPES

    try:
        return choice(dtype, tuple(PRECISIONS), SCENARIO_DTYPES | {"fp64": "float64"})
    except ValueError as error:
        raise InputError(str(error), key="--dtype") from None


def _print(diagnosis: Diagnosis) -> None:
    from pipesim.diff.pairing import listed

    out = console()
    out.print(sentence(diagnosis.summary), style="green" if diagnosis.equal else "red")
    for finding in diagnosis.findings[:_MOST_FINDINGS]:
        out.print(f"\n{sentence(finding.cause)}", style="bold")
        if finding.ratio is not None:
            out.print(f"  ratio       {finding.ratio:.5g}")
        if stages := diagnosis.stages_of(finding):
            out.print(f"  stages      {listed(map(str, stages), most=16)}")
        names = (name if name.isprintable() else ascii(name) for name in finding.parameters)
        out.print(f"  parameters  {listed(names)}")
    if (rest := len(diagnosis.findings) - _MOST_FINDINGS) > 0:
        out.print(f"\n--json lists {rest:,} more.")
    if not diagnosis.equal and any(ratios := diagnosis.stage_ratios or ()):
        shown = ("none" if ratio is None else f"{ratio:.4g}" for ratio in ratios)
        out.print(f"\nCandidate / reference by stage: {', '.join(shown)}")
