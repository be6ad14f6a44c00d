"""The files of a sweep's report folder."""

from __future__ import annotations

from pipesim.report.csv_text import csv_text
from pipesim.report.folder import Files, distinct_stems, json_text
from pipesim.report.page import render
from pipesim.report.sweep_plots import shown, sweep_pictures, throughput
from pipesim.report.sweep_table import reasons, sweep_table
from pipesim.search.sweep import Sweep
from pipesim.units import format_count, format_seconds

MOST_PAGE_ROWS = 1000


def sweep_files(sweep: Sweep) -> Files:
    pictures = list(sweep_pictures(sweep))
    stems = distinct_stems(picture.name for picture in pictures)
    fitting = [row for row in sweep.rows if not row["error"] and row["fits"] is not False]
    verdict = "Nothing in this grid fits."
    if best := max(fitting, key=throughput, default=None):
        point = ", ".join(f"{key} = {shown(best[key])}" for key in sweep.keys)
        time = format_seconds(best["step_time_s"])
        verdict = f"Throughput is highest for {best['label']} with {point}: {time} a step."
    page = render(
        "sweep.html",
        title=sweep.name,
        subtitles=[f"{format_count(len(sweep.rows), 'row')} over {', '.join(sweep.keys)}"],
        verdict=verdict,
        is_bad=best is None,
        warnings=[],
        pictures=pictures,
        rows=[
            column._replace(cells=column.cells[:MOST_PAGE_ROWS]) for column in sweep_table(sweep)
        ],
        left_out=max(0, len(sweep.rows) - MOST_PAGE_ROWS),
        reasons=reasons(sweep)[:MOST_PAGE_ROWS],
    )
    return {
        "report.html": page,
        "sweep.csv": csv_text(sweep.rows),
        "sweep.json": json_text(sweep.to_dict()),
        **{f"{stem}.png": picture.png for stem, picture in zip(stems, pictures, strict=True)},
    }
