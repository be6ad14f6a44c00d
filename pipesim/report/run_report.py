"""The files of a run's report folder."""

from __future__ import annotations

from pipesim.report.csv_text import csv_text
from pipesim.report.findings import Findings
from pipesim.report.folder import Files, json_text


def run_files(findings: Findings) -> Files:
    return {
        "results.csv": csv_text(findings.to_rows()),
        "results.json": json_text(findings.to_dict()),
    }
