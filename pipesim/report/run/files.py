"""The files of a run's report folder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pipesim.report import words
from pipesim.report.assumptions import schedule_assumptions, settings
from pipesim.report.bars import memory_bars, time_bar
from pipesim.report.csv_text import csv_text
from pipesim.report.explorer import exploration
from pipesim.report.findings import Findings
from pipesim.report.folder import Files, distinct_stems, json_text
from pipesim.report.heading import run_heading
from pipesim.report.page import render
from pipesim.report.run.table import run_table


def run_pictures(findings: Findings) -> dict[str, bytes]:
    """They need neither verification nor advice, so another process can draw them meanwhile."""
    from pipesim.report.pictures.timeline import timeline_plot
    from pipesim.report.pictures.tradeoff import schedules_tradeoff
    from pipesim.report.run.plots import bubble_plot, memory_plot

    results = findings.results
    span_s = max(float(result.timeline.end.max()) for result in results)
    stems = distinct_stems(result.label for result in results)
    return {
        "bubble.png": bubble_plot(findings),
        "memory.png": memory_plot(results),
        "time-memory.png": schedules_tradeoff(results),
        **{
            f"timeline-{stem}.png": timeline_plot(result, span_s)
            for stem, result in zip(stems, results, strict=True)
        },
    }


def run_files(findings: Findings, draw: Callable[[], dict[str, bytes]]) -> Files:
    """`draw` waits for pictures that are under way already."""
    figures = {
        "results.csv": csv_text(findings.to_rows()),
        "results.json": json_text(findings.to_dict()),
        "explanation.json": json_text(findings.explanation()),
    }
    pictures = draw()
    return {"report.html": run_page(findings, pictures["time-memory.png"]), **figures, **pictures}


def run_page(findings: Findings, tradeoff: bytes) -> str:
    return render(
        "run.html",
        **page_values(findings),
        title=findings.scenario.name,
        suggestions=words.suggestions(findings),
        peak_bars=[
            memory_bars(result)[result.fullest_rank]._replace(
                label=f"{result.label}, rank {result.fullest_rank}"
            )
            for result in findings.results
        ],
        has_bytes=findings.best.workload is not None,
        tradeoff=tradeoff,
        verifications=findings.verifications,
    )


def page_values(findings: Findings) -> dict[str, Any]:
    """What the sections need that the interactive page shows too."""
    results, best = findings.results, findings.best
    labels = [result.label for result in results]
    return {
        "subtitles": run_heading(best.job),
        "verdict": words.verdict(findings),
        "is_bad": bool(findings.wrong) or not findings.winner,
        "not_modelled": findings.scenario.not_modelled,
        "observations": words.observations(findings),
        "warnings": words.warnings(results),
        "comparison": run_table(findings),
        "time_bars": list(map(time_bar, labels, results, findings.time_parts)),
        "explorations": list(map(exploration, labels, results)),
        "chosen": results.index(best),
        "settings": settings(best.job),
        "schedule_assumptions": schedule_assumptions(labels, results),
        "caveats": words.caveats(results),
    }
