"""The files of a sweep's report folder."""

from __future__ import annotations

from pipesim.report.csv_text import csv_text
from pipesim.report.folder import Files, distinct_stems, json_text
from pipesim.report.page import render
from pipesim.report.sweep.plots import sweep_pictures
from pipesim.report.sweep.table import fastest_row, reasons, sweep_table, verdict
from pipesim.search.sweep import Sweep
from pipesim.units import format_count

MOST_PAGE_ROWS = 1000


def sweep_files(sweep: Sweep) -> Files:
    pictures = list(sweep_pictures(sweep))
    stems = distinct_stems(picture.name for picture in pictures)
    best = fastest_row(sweep)
    listed = [n for n, row in enumerate(sweep.rows) if n < MOST_PAGE_ROWS or row is best]
    page = render(
        "sweep.html",
        title=sweep.name,
        subtitles=[f"{format_count(len(sweep.rows), 'row')} over {', '.join(sweep.keys)}"],
        verdict=verdict(sweep),
        is_bad=best is None,
        warnings=[],
        pictures=pictures,
        rows=[
            column._replace(cells=[column.cells[n] for n in listed])
            for column in sweep_table(sweep)
        ],
        left_out=len(sweep.rows) - len(listed),
        reasons=reasons(sweep)[:MOST_PAGE_ROWS],
    )
    return {
        "report.html": page,
        "sweep.csv": csv_text(sweep.rows),
        "sweep.json": json_text(sweep.to_dict()),
        **{f"{stem}.png": picture.png for stem, picture in zip(stems, pictures, strict=True)},
    }
