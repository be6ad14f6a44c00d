"""How far a prediction can be trusted."""

from __future__ import annotations

from pipesim.cost.setup import Setup
from pipesim.cost.table import ErrorBars


def error_bars(setup: Setup) -> ErrorBars:
    return ErrorBars(time=(0.9, 1.1), memory=(0.95, 1.08))


def notes(setup: Setup) -> tuple[str, ...]:
    return ("No measured run stands behind mixture of experts.",) * bool(setup.model.experts)
