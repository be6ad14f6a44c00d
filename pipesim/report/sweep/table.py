"""The rows of a sweep as a table, and the best of them in a sentence."""

from __future__ import annotations

import json
from typing import Any

from pipesim.report.run.table import fit_cell
from pipesim.report.table import Cell, Table, column
from pipesim.search.journal import Row
from pipesim.search.sweep import Sweep
from pipesim.units import format_aligned_seconds, format_bytes, format_seconds


def sweep_table(sweep: Sweep) -> Table:
    """Warnings and errors are numbers in the last columns, for which `reasons` has the texts."""

    def values(field: str) -> list[Any]:
        return [row[field] for row in sweep.rows]

    short = [key.rpartition(".")[2] for key in sweep.keys]
    table: Table = []
    for key, title in zip(sweep.keys, short, strict=True):
        is_clear = short.count(title) == 1 and not title.isdecimal()
        is_numeric = all(isinstance(value, int | float) for value in values(key))
        texts = list(map(shown, values(key)))
        table += column(title if is_clear else key, texts, str, numeric=is_numeric)
    best = fastest_row(sweep)
    marks = [Cell("best", "best") if row is best else Cell("") for row in sweep.rows]
    judged = [None if row["fits"] is None else row for row in sweep.rows]
    number_of = {reason: number for number, reason in enumerate(reasons(sweep), 1)}

    def numbered(reason: str) -> Cell:
        return Cell(f"({number_of[reason]})", "warn")

    return (
        column("", marks, lambda cell: cell, numeric=False) * bool(best)
        + table
        + column("Schedule", values("label"), str, numeric=False)
        + column("Step", values("step_time_s"), format_aligned_seconds)
        + column("Median", values("jitter_median_s"), format_aligned_seconds)
        + column("99th pct", values("jitter_p99_s"), format_aligned_seconds)
        + column("Bubble", values("bubble_fraction"), "{:.1%}".format, spare=int(any(judged)))
        + column("Tokens/s", values("tokens_per_s"), "{:,.0f}".format)
        + column("MFU", values("mfu"), "{:.1%}".format, spare=2)
        + column("Memory", values("device_memory_bytes"), format_bytes)
        + column("Fits", judged, lambda row: fit_cell(row["fits"], row["marginal"]))
        + column("Warning", values("warning"), numbered)
        + column("Invalid", values("error"), numbered)
    )


def reasons(sweep: Sweep) -> list[str]:
    return list(dict.fromkeys(filter(None, (row["error"] or row["warning"] for row in sweep.rows))))


def fastest_row(sweep: Sweep) -> Row | None:
    fitting = [row for row in sweep.rows if not row["error"] and row["fits"] is not False]
    return max(fitting, key=lambda row: (throughput(row), not row["marginal"]), default=None)


def verdict(sweep: Sweep) -> str:
    if (best := fastest_row(sweep)) is None:
        is_invalid = all(row["error"] for row in sweep.rows)
        return f"Nothing in this grid {'can run' if is_invalid else 'fits'}."
    title = "The highest throughput" + " that fits" * bool(best["fits"])
    sentence = f"{title} is {_named(sweep, best)} a step."
    if not best["marginal"]:
        return sentence
    roomy = [row for row in sweep.rows if row["fits"] and not row["marginal"]]
    if safest := max(roomy, key=throughput, default=None):
        return f"{sentence} It fits barely; with room to spare it is {_named(sweep, safest)}."
    return f"{sentence} It fits barely, and no point has room to spare."


def _named(sweep: Sweep, row: Row) -> str:
    point = ", ".join(f"{key} = {shown(row[key])}" for key in sweep.keys)
    return f"that of {row['label']} with {point}: {format_seconds(row['step_time_s'])}"


def throughput(row: Row) -> float:
    """Comparable between points whose batches differ."""
    return float(row["tokens_per_s"] or row["microbatches"] / row["step_time_s"])


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
