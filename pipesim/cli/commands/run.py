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
from pipesim.cli.tables import print_item, print_table
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.report import words
from pipesim.report.findings import Findings
from pipesim.report.folder import default_folder, write_folder
from pipesim.report.run_table import run_table

OutOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="The report's folder; by default reports/NAME."),
]
NoVerifyOption = Annotated[bool, typer.Option("--no-verify", help="Do not check the gradients.")]
NoReportOption = Annotated[bool, typer.Option("--no-report", help="Write no files.")]
ExplainOption = Annotated[
    bool, typer.Option("--explain", help="Add the time breakdown and the advice to --json.")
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
    """Simulate each schedule, verify its gradients, compare them and write the report."""
    loaded = load(scenario, parse_changes(changes or []))
    results = simulate(loaded).results
    for warning in words.warnings(results):
        warn(warning)
    findings = Findings(loaded, results)
    if not no_verify:
        from pipesim.verification.verify import verify_results

        findings = Findings(loaded, results, verify_results(results).schedules)
    folder = None if no_report else out or default_folder(loaded.name)
    if folder:
        from pipesim.report.run_report import run_files

        write_folder(folder, run_files(findings))
    if as_json:
        print_json(
            findings.to_dict() | ({"explanation": findings.explanation()} if explain else {})
        )
    else:
        _print_findings(findings, folder)
    if findings.wrong:
        raise typer.Exit(CHECK_FAILED)


def _print_findings(findings: Findings, folder: Path | None) -> None:
    screen, job = console(), findings.best.job
    print_item(screen, f"{findings.scenario.name}: {words.setting(job)}", style="bold")
    print_item(screen, words.layout(job))
    screen.print()
    print_table(screen, run_table(findings))
    screen.print()
    print_item(screen, words.verdict(findings), style="bold")
    for sentence in words.observations(findings) + words.caveats(findings.results):
        print_item(screen, sentence, marker="- ")
    if folder:
        screen.print(f"\nReport: {folder / 'report.html'}", soft_wrap=True)
    screen.print("\nWhat would help", style="bold")
    for sentence, options in words.suggestions(findings):
        print_item(screen, sentence, marker="- ")
        if options:
            screen.print(f"    {options}", style="cyan", soft_wrap=True)  # in one piece, to paste
