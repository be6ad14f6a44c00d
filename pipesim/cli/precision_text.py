"""The precision report of `verify`, for the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console

from pipesim.cli.tables import print_item, print_table
from pipesim.report.table import column
from pipesim.units import format_count

if TYPE_CHECKING:
    from pipesim.verification.precision import Errors, PrecisionReport


def print_precision(out: Console, report: PrecisionReport) -> None:
    count = format_count(report.microbatches, "micro-batch", "micro-batches")
    if report.microbatches < report.scenario_microbatches:
        count += f" of the scenario's {report.scenario_microbatches:,} (--full takes all)"
    print_item(out, f"Relative error from rounding at {count}: typical (largest)", style="bold")
    print_table(
        out,
        column("Format", list(report.accumulation), str, numeric=False)
        + column("Accumulating in it", list(report.accumulation.values()), _shown)
        + column("Computing in it", list(report.computation.values()), _shown),
    )
    lost = _shown(report.lost_microbatch)
    print_item(out, f"One lost micro-batch gives {lost}. Errors far above the table's are bugs.")


def _shown(errors: Errors) -> str:
    return f"{errors.typical:.1e} ({errors.largest:.1e})"
