"""`pipesim run`: simulate, verify, compare and report."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from pipesim.api import load, simulate
from pipesim.cli.console import (
    CHECK_FAILED,
    JsonOption,
    ScenarioArgument,
    SetOption,
    console,
    print_json,
    warn,
)
from pipesim.cli.tables import print_heading, print_item, print_table
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.report import words
from pipesim.report.findings import Findings
from pipesim.report.folder import claim_report, default_folder, write_folder
from pipesim.report.heading import run_heading
from pipesim.report.run.table import run_table

OutOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="The report's folder; by default reports/NAME."),
]
NoVerifyOption = Annotated[bool, typer.Option("--no-verify", help="Do not check the gradients.")]
NoReportOption = Annotated[
    bool, typer.Option("--no-report", help="Write no files, and skip the advice.")
]
ExplainOption = Annotated[
    bool, typer.Option("--explain", help="Give the advice with --no-report or --json.")
]


def command(
    scenario: ScenarioArgument,
    out: OutOption = None,
    no_verify: NoVerifyOption = False,
    no_report: NoReportOption = False,
    changes: SetOption = None,
    as_json: JsonOption = False,
    explain: ExplainOption = False,
) -> None:
    """Simulate, verify and compare schedules, and write the report."""
    loaded = load(scenario, parse_changes(changes or []))
    folder = None if no_report else out or default_folder(loaded.name)
    claim_report(folder, "run", (job.label for job in loaded.jobs))
    results = simulate(loaded).results
    for warning in words.warnings(results):
        warn(warning)
    findings = Findings(loaded, results)
    if folder:
        from pipesim.report.run.files import run_files, run_pictures
        from pipesim.search.workers import meanwhile

        with meanwhile(run_pictures, findings) as draw:
            findings = findings if no_verify else findings.verified()
            write_folder(folder, run_files(findings, draw))
    elif not no_verify:
        findings = findings.verified()
    if as_json:
        explanation = {"explanation": findings.explanation()} if explain else {}
        print_json(findings.to_dict() | explanation)
    else:
        _print_findings(findings, folder)
        has_crashed = bool(loaded.measured and loaded.measured.out_of_memory)
        _print_advice(findings, wanted=explain or has_crashed or not no_report)
    if findings.wrong:
        raise typer.Exit(CHECK_FAILED)


def _print_findings(findings: Findings, folder: Path | None) -> None:
    screen, job = console(), findings.best.job
    print_heading(screen, findings.scenario.name, run_heading(job))
    screen.print()
    print_table(screen, run_table(findings))
    screen.print()
    print_item(screen, words.verdict(findings), style="bold")
    for sentence in words.not_modelled(findings.scenario.not_modelled):
        print_item(screen, sentence, style="yellow")
    for sentence in words.observations(findings) + words.caveats(findings.results):
        print_item(screen, sentence, marker="- ")
    if folder:
        screen.print(f"\nReport: {folder / 'report.html'}", soft_wrap=True)


def _print_advice(findings: Findings, wanted: bool) -> None:
    """Advice takes some twenty more simulations, which a quick look should not wait for."""
    screen = console()
    if not wanted:
        screen.print("\nAdd --explain for the changes that would help most, each with its --set.")
        return
    screen.print("\nWhat would help", style="bold")
    for sentence, options in words.suggestions(findings):
        print_item(screen, sentence, marker="- ")
        if options:
            screen.print(f"    {options}", style="cyan", soft_wrap=True)  # in one piece, to paste
