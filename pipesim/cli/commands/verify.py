from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipesim.cli.console import (
    CHECK_FAILED,
    JsonOption,
    ScenarioArgument,
    SetOption,
    console,
    print_json,
)
from pipesim.errors import InputError
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.measured import load_believing

if TYPE_CHECKING:
    from pipesim.verification.verify import Verification

_OUTCOMES = {True: ("passed", "green"), False: ("FAILED", "bold red"), None: ("skipped", "yellow")}


def command(
    scenario: ScenarioArgument,
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER_OR_HUB_ID", help="Run a pretrained checkpoint in place of the twin."
        ),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="The text for --weights.")
    ] = None,
    precision: Annotated[
        bool, typer.Option("--precision", help="Also measure what rounding does to gradients.")
    ] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Run every micro-batch, however long that takes.")
    ] = False,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Execute each schedule on a scaled-down twin, and check its gradients and memory."""
    from pipesim.cli.precision_text import print_precision
    from pipesim.resolve import simulate_scenario
    from pipesim.verification.precision import precision_report
    from pipesim.verification.pretrained.twin import RealTwins
    from pipesim.verification.twin import quick_twin
    from pipesim.verification.verify import TWIN, verify_results

    if text and weights is None:
        raise InputError("is read only by a pretrained model; add --weights", key="--text")
    loaded = load_believing(scenario, parse_changes(changes or []))
    results = simulate_scenario(loaded)
    real = None if weights is None else RealTwins(weights, text, full=full)
    make_twin = real or partial(quick_twin, full=full)
    verification = verify_results(results, make_twin, real.subject if real else TWIN)
    rounding = precision_report(results[0], real, full=full) if precision else None
    if as_json:
        rest = {"name": loaded.name, "precision": rounding.to_dict() if rounding else None}
        print_json(verification.to_dict() | rest)
    else:
        _show(verification)
        if rounding:
            print()
            print_precision(console(), rounding)
    if not verification.passed:
        raise typer.Exit(CHECK_FAILED)


def _show(verification: Verification) -> None:
    from rich.text import Text

    out = console()
    for schedule in verification:
        lines: dict[str, tuple[str | tuple[str, str], ...]] = {"twin": (schedule.twin,)}
        lines |= {c.name: (_OUTCOMES[c.passed], f": {c.detail}") for c in schedule.checks}
        lines["executed"] = ("; ".join(schedule.executed),)
        remarks = {"not executed": schedule.not_executed, "note": schedule.notes}
        lines |= {name: ("; ".join(texts),) for name, texts in remarks.items() if texts}
        if schedule.cut:
            lines["cut"] = (f"ran only {schedule.cut}; --full runs all",)
        out.print(schedule.label, style="bold")
        for name, parts in lines.items():
            out.print(Text.assemble(f"  {name:<14}", *parts), soft_wrap=True)
        out.print()
    out.print("Verified: " * verification.passed + verification.description, soft_wrap=True)
