"""The results of one scenario, side by side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pipesim.sim.result import Result
from pipesim.spec.scenario import Scenario

RESULTS_VERSION = 1


@dataclass(frozen=True, eq=False)
class Comparison:
    scenario: Scenario
    results: tuple[Result, ...]

    def to_dict(self) -> dict[str, Any]:
        model = self.scenario.model
        return {
            "version": RESULTS_VERSION,
            "name": self.scenario.name,
            "model": {"parameters": model.parameters if model else None},
            "results": [result.to_dict() for result in self.results],
        }
