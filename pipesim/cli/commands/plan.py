from __future__ import annotations

import atexit
import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from pipesim.cli.console import (
    CHECK_FAILED,
    JsonOption,
    NoReportOption,
    ScenarioArgument,
    SetOption,
    console,
    print_json,
    warn,
)
from pipesim.cli.progress import progress
from pipesim.cli.tables import print_heading, print_item, print_table
from pipesim.files import claim, write_text
from pipesim.formats.scenario_yaml import dump_scenario, parse_changes
from pipesim.measured import read_believing
from pipesim.report import words
from pipesim.report.folder import claim_report, default_folder, write_folder
from pipesim.report.heading import plan_heading

if TYPE_CHECKING:
    from pipesim.search.plans import Plans

OBJECTS_BETWEEN_SCANS = 200_000

TopOption = Annotated[int, typer.Option(metavar="N", help="How many plans to list.")]
TokensOption = Annotated[
    str, typer.Option(metavar="COUNT", help="The budget for days and GPU-hours: 15T or 15e12.")
]
AnyFrameworkOption = Annotated[
    bool, typer.Option("--any-framework", help="Also offer what the framework cannot launch.")
]
FillMemoryOption = Annotated[
    bool, typer.Option("--fill-memory", help="Leave no room for the prediction's error.")
]
MinimizeOption = Annotated[
    str, typer.Option(metavar="time|cost", help="Cost needs cluster.price_per_hour.")
]
DeadlineOption = Annotated[
    float | None, typer.Option(metavar="D", help="List only plans that end within these days.")
]
OutputOption = Annotated[
    Path | None,
    typer.Option("-o", "--output", metavar="FILE", help="Write the best plan's scenario here."),
]
OutOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="The report's folder; default reports/NAME-plan."),
]


def command(
    scenario: ScenarioArgument,
    top: TopOption = 5,
    tokens: TokensOption = "1T",
    any_framework: AnyFrameworkOption = False,
    fill_memory: FillMemoryOption = False,
    minimize: MinimizeOption = "time",
    deadline_days: DeadlineOption = None,
    output: OutputOption = None,
    out: OutOption = None,
    no_report: NoReportOption = False,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search for the fastest layout that fits.

    Whatever the scenario leaves out is searched: sizes, schedule, split and recomputation.
    Lists of accelerators and device counts are searched too.
    """
    from pipesim.report.plan.words import verdict
    from pipesim.search.planner import plan
    from pipesim.search.sweep import name_of

    # A search keeps millions of objects. Scanning them often, and at exit, takes a sixth of it.
    gc.set_threshold(OBJECTS_BETWEEN_SCANS)
    atexit.register(gc.freeze)
    fixed, budget = parse_changes(changes or []), cast(float, tokens)  # `plan` reads such text
    draft, folder = read_believing(scenario, fixed), None
    if not no_report and (out or not as_json):  # scripts that want figures do not wait for plots
        folder = out or default_folder(f"{name_of(draft)}-plan")
    claim(output)
    claim_report(folder, "plan")
    with progress("Planning", "searches", at_once=False) as show:
        plans = plan(
            draft,
            top=top,
            tokens=budget,
            any_framework=any_framework,
            fill_memory=fill_memory,
            minimize=minimize,
            deadline_days=deadline_days,
            progress=show,
        )
    for warning in words.warnings([each.result for each in plans.plans]):
        warn(warning)
    written = []
    if output and plans.plans:
        write_text(output, dump_scenario(plans[0].scenario))
        written.append(f"Best plan: {output}")
    if folder:
        from pipesim.report.plan.files import plan_files

        write_folder(folder, plan_files(plans))
        written.append(f"Report: {folder / 'report.html'}")
    if as_json:
        print_json(plans.to_dict())
        if not plans.plans:
            warn(verdict(plans))
    else:
        _print_plans(plans, written)
    if not plans.plans:
        raise typer.Exit(CHECK_FAILED)


def _print_plans(plans: Plans, written: list[str]) -> None:
    from pipesim.report.plan.table import plan_table, shared_choices
    from pipesim.report.plan.words import observations, verdict

    screen, shown = console(), plans.shown
    print_heading(screen, plans.name, plan_heading(shown[0].result.job))
    screen.print()
    best = "cheapest" if plans.goal.minimize == "cost" else "fastest"
    sections = [("The closest miss" if plans.closest else f"The {best} plans", shown)]
    if plans.clusters:
        sections.append(("The best on each cluster", plans.clusters))
    elif len(plans.frontier) > 1:
        sections.append(("Time against memory", plans.frontier))
    for title, listed in sections:
        print_item(screen, title, style="bold")
        print_table(screen, plan_table(plans, listed))
        for sentence in shared_choices(listed):
            print_item(screen, sentence)
        screen.print()
    print_item(screen, verdict(plans), style="bold")
    for sentence in words.not_modelled(plans.not_modelled):
        print_item(screen, sentence, style="yellow")
    for sentence in observations(plans) + words.caveats([each.result for each in shown]):
        print_item(screen, sentence, marker="- ")
    if written:
        screen.print("\n" + "\n".join(written), soft_wrap=True)
