"""The comparison of a run's schedules, one row each."""

from __future__ import annotations

from collections.abc import Sequence

from pipesim.report.findings import Findings
from pipesim.report.table import Cell, Table, column
from pipesim.sim.result import Result
from pipesim.units import format_aligned_seconds, format_bytes


def run_table(findings: Findings) -> Table:
    results, best = findings.results, findings.winner
    labels = [Cell(result.label, "best" if result is best else "plain") for result in results]
    passed = [verification.passed for verification in findings.verifications]
    return (
        column("Schedule", labels, lambda cell: cell, numeric=False)
        + result_columns(results)
        + column("Gradients", passed, _gradients, spare=int(all(passed)))
    )


def result_columns(results: Sequence[Result]) -> Table:
    """The figures by which schedules, plans and the points of a sweep are all compared."""
    jitters = [result.jitter for result in results]
    return (
        column("Step", [result.step_time_s for result in results], format_aligned_seconds)
        + column("Median", jitters, lambda jitter: format_aligned_seconds(jitter.median_s))
        + column("99th pct", jitters, lambda jitter: format_aligned_seconds(jitter.p99_s))
        + column("Bubble", [result.bubble_fraction for result in results], "{:.1%}".format)
        + column("Tokens/s", [result.tokens_per_s for result in results], "{:,.0f}".format, spare=3)
        + column("MFU", [result.mfu for result in results], "{:.1%}".format, spare=2)
        + _memory_columns(results)
    )


def _memory_columns(results: Sequence[Result]) -> Table:
    ranks = column("Rank", [result.fullest_rank for result in results], str, spare=1)
    if all(result.workload for result in results):
        memory = column("Memory", [r.memory_use for r in results], format_bytes)
        return memory + ranks + column("Fits", results, lambda r: fit_cell(r.fits, r.marginal))
    return column("Micro-batches held", [r.memory_use for r in results], "{:.4g}".format) + ranks


def fit_cell(fits: bool | None, marginal: bool | None) -> Cell:
    if marginal:
        return Cell("barely", "warn") if fits else Cell("not quite", "bad")
    return Cell("yes", "good") if fits else Cell("no", "bad")


def _gradients(passed: bool) -> Cell:
    return Cell("right", "good") if passed else Cell("WRONG", "bad")
