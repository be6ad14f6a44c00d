"""The results of one scenario, side by side."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pipesim.errors import suggest
from pipesim.report import words
from pipesim.report.findings import Findings
from pipesim.report.run_table import run_table
from pipesim.report.table import as_text
from pipesim.sim.result import Result
from pipesim.spec.scenario import Scenario

if TYPE_CHECKING:
    import pandas as pd


class Comparison:
    """What `simulate` returns: a result for each schedule, in the scenario's order."""

    def __init__(self, scenario: Scenario, results: tuple[Result, ...]) -> None:
        self.scenario = scenario
        self.results = results
        self._findings = Findings(scenario, results)

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __contains__(self, label: object) -> bool:
        return any(label in (result.label, result) for result in self.results)

    def __getitem__(self, label: str | int) -> Result:
        """The result with this label, or at this position."""
        if not isinstance(label, str):
            return self.results[label]
        by_label = {result.label: result for result in self.results}
        if label not in by_label:
            raise KeyError(f"no schedule is labelled {label}; {suggest(label, by_label)}")
        return by_label[label]

    @property
    def best(self) -> Result | None:
        """The fastest schedule that fits, or None if none does."""
        return None if self._findings.best.fits is False else self._findings.best

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `pipesim run --no-verify --no-report`."""
        return self._findings.to_dict()

    def to_frame(self) -> pd.DataFrame:
        """One row a schedule, with the columns of `results.csv`."""
        import pandas as pd

        return pd.DataFrame(self._findings.to_rows())

    def __repr__(self) -> str:
        return f"{as_text(run_table(self._findings))}\n{words.verdict(self._findings)}"
