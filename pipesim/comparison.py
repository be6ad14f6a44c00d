"""The results of one scenario, side by side."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pipesim.errors import suggest
from pipesim.report import words
from pipesim.report.findings import Findings
from pipesim.report.run.table import run_table
from pipesim.report.table import as_text
from pipesim.sim.result import Result
from pipesim.spec.scenario import Scenario

if TYPE_CHECKING:
    import pandas as pd

PictureKind = Literal["timeline", "bubble", "memory", "time-memory"]


class Picture(bytes):
    """The bytes of a PNG file, which a notebook shows."""

    def _repr_png_(self) -> bytes:
        return bytes(self)

    def __repr__(self) -> str:
        return f"<PNG picture of {len(self):,} bytes>"

    __str__ = __repr__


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
        return self._findings.winner

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `pipesim run --json --no-verify`."""
        return self._findings.to_dict()

    def to_frame(self) -> pd.DataFrame:
        """One row a schedule, with the columns of `results.csv`."""
        import pandas as pd

        return pd.DataFrame(self._findings.to_rows())

    def picture(self, kind: PictureKind = "bubble", label: str | None = None) -> Picture:
        """A picture of the report. A timeline is that of `label`, by default the best schedule."""
        from pipesim.report.pictures import timeline, tradeoff
        from pipesim.report.run import plots

        findings = self._findings
        result = findings.best if label is None else self[label]
        painters = {
            "timeline": lambda: timeline.timeline_plot(result),
            "bubble": lambda: plots.bubble_plot(findings),
            "memory": lambda: plots.memory_plot(self.results),
            "time-memory": lambda: tradeoff.schedules_tradeoff(self.results),
        }
        if kind not in painters:
            raise ValueError(f"unknown picture {kind!r}; {suggest(str(kind), painters)}")
        if label is not None and kind != "timeline":
            raise ValueError(f"the {kind} picture shows all schedules; leave out the label")
        return Picture(painters[kind]())

    def _repr_html_(self) -> str:
        from pipesim.report.page import render

        findings = self._findings
        return render(
            "notebook.html",
            verdict=words.verdict(findings),
            rows=run_table(findings),
            sentences=[
                *words.not_modelled(self.scenario.not_modelled),
                *words.observations(findings),
                *words.warnings(self.results),
            ],
        )

    def __repr__(self) -> str:
        lines = [as_text(run_table(self._findings)), words.verdict(self._findings)]
        return "\n".join(lines + words.not_modelled(self.scenario.not_modelled))
