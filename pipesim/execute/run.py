"""All that `pipesim execute` does, and its outcome."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.execute.gradients import ProcessCheck, check_processes, processes_of
from pipesim.execute.timing import Timing, choose_source, measure
from pipesim.resolve import simulate_scenario
from pipesim.spec.scenario import Scenario
from pipesim.verification.checks import finite_or_none
from pipesim.verification.twin import twin_of

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RealRun:
    name: str
    checks: tuple[ProcessCheck, ...]
    timing: Timing | None

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def processes(self) -> int:
        return processes_of(self.checks[0].twin)

    def to_dict(self) -> dict[str, Any]:
        timings = {one.label: one.to_dict() for one in self.timing.schedules} if self.timing else {}
        results = [
            {
                "label": check.label,
                "passed": check.passed,
                "twin": str(check.twin),
                "cut": check.twin.cut,
                "one_process_error": finite_or_none(check.one_process_error),
                "max_relative_error": finite_or_none(check.full_batch_error),
                "timing": timings.get(check.label),
            }
            for check in self.checks
        ]
        return {
            "version": FORMAT_VERSION,
            "name": self.name,
            "passed": self.passed,
            "failure": None,
            "processes": self.processes,
            "task_times_from": self.timing and self.timing.source,
            "core_share": self.timing and self.timing.core_share,
            "results": results,
        }


def failure_dict(name: str, failure: str) -> dict[str, Any]:
    """The keys of `RealRun.to_dict`, for a job in which a process died or hung."""
    known = {"version": FORMAT_VERSION, "name": name, "passed": False, "failure": failure}
    return known | dict.fromkeys(("processes", "task_times_from", "core_share")) | {"results": []}


def execute_scenario(
    scenario: Scenario, *, timed: bool, source: str | None, repeats: int, timeout_s: float
) -> RealRun:
    """Raises ProcessFailure if a process dies or hangs."""
    results = simulate_scenario(scenario, "fast")
    choose_source(results, source)  # a wrong label is refused before anything runs
    try:
        checks = check_processes([(r.label, twin_of(r)) for r in results], timeout_s)
    except ScenarioError as error:
        raise ScenarioError.of(error, file=scenario.file) from None
    timing = measure(results, source, repeats, timeout_s) if timed else None
    return RealRun(scenario.name, checks, timing)
