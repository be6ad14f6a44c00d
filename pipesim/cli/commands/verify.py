from __future__ import annotations

from functools import partial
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

if TYPE_CHECKING:
    from pipesim.verification.verify import Verification

_OUTCOMES = {True: ("passed", "green"), False: ("FAILED", "bold red"), None: ("skipped", "yellow")}


def command(
    scenario: ScenarioArgument,
    full: Annotated[
        bool, typer.Option("--full", help="Run every micro-batch, however long that takes.")
    ] = False,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Execute each schedule on a scaled-down twin, and check its gradients and memory."""
    from pipesim.formats.scenario_yaml import load_scenario, parse_changes
    from pipesim.resolve import simulate_scenario
    from pipesim.verification.twin import twin_of
    from pipesim.verification.verify import verify_results

    loaded = load_scenario(scenario, parse_changes(changes or []))
    verification = verify_results(simulate_scenario(loaded), partial(twin_of, full=full))
    if as_json:
        print_json(verification.to_dict() | {"name": loaded.name})
    else:
        _show(verification)
    if not verification.passed:
        raise typer.Exit(CHECK_FAILED)


def _show(verification: Verification) -> None:
    from rich.text import Text

    out = console()
    for schedule in verification:
        lines: dict[str, tuple[str | tuple[str, str], ...]] = {"twin": (schedule.twin,)}
        lines |= {c.name: (_OUTCOMES[c.passed], f": {c.detail}") for c in schedule.checks}
        lines["executed"] = ("; ".join(schedule.executed),)
        if schedule.not_executed:
            lines["not executed"] = ("; ".join(schedule.not_executed),)
        if schedule.cut:
            lines["cut"] = (f"ran only {schedule.cut}; --full runs all",)
        out.print(schedule.label, style="bold")
        for name, parts in lines.items():
            out.print(Text.assemble(f"  {name:<14}", *parts), soft_wrap=True)
        out.print()
    out.print("Verified: " * verification.passed + verification.description, soft_wrap=True)
