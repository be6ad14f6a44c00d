"""Runs each schedule on its twin, and says what that showed and what it could not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pipesim.errors import suggest
from pipesim.sim.result import Result
from pipesim.verification import checks
from pipesim.verification.checks import Check, finite_or_none
from pipesim.verification.coverage import executed
from pipesim.verification.references import References
from pipesim.verification.twin import Twin, quick_twin

FORMAT_VERSION = 1
TWIN = "a scaled-down twin, not the real model"


@dataclass(frozen=True, repr=False)
class ScheduleVerification:
    label: str
    twin: str
    max_relative_error: float
    checks: tuple[Check, ...]
    executed: tuple[str, ...]
    not_executed: tuple[str, ...]
    cut: str | None  # what was run of a schedule too large to run whole
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        figures = f"passed={self.passed}, max_relative_error={self.max_relative_error:.1e}"
        return f"ScheduleVerification({self.label!r}, {figures}, twin={self.twin!r})"

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "max_relative_error": finite_or_none(self.max_relative_error),
            "twin": self.twin,
            "cut": self.cut,
            "checks": [asdict(check) for check in self.checks],
            "executed": list(self.executed),
            "not_executed": list(self.not_executed),
            "notes": list(self.notes),
        }


@dataclass(frozen=True, repr=False)
class Verification:
    """One entry per schedule, found by its label or its position."""

    schedules: tuple[ScheduleVerification, ...]
    subject: str

    def __repr__(self) -> str:
        return f"Verification({self.description})"

    def __bool__(self) -> bool:
        return self.passed

    def __iter__(self) -> Iterator[ScheduleVerification]:
        return iter(self.schedules)

    def __len__(self) -> int:
        return len(self.schedules)

    def __getitem__(self, label: str | int) -> ScheduleVerification:
        if isinstance(label, int):
            return self.schedules[label]
        by_label = {schedule.label: schedule for schedule in self}
        if label not in by_label:
            raise KeyError(f"no schedule {label!r}; {suggest(label, by_label)}")
        return by_label[label]

    @property
    def passed(self) -> bool:
        return all(schedule.passed for schedule in self)

    @property
    def max_relative_error(self) -> float:
        return max(schedule.max_relative_error for schedule in self)

    @property
    def not_executed(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for schedule in self for name in schedule.not_executed))

    @property
    def description(self) -> str:
        failed = ", ".join(schedule.label for schedule in self if not schedule.passed)
        whose = f"all {len(self)} schedules give" if len(self) > 1 else f"{self[0].label} gives"
        verdict = f"{failed} FAILED" if failed else f"{whose} the full-batch gradients"
        cut = ", ".join(schedule.label for schedule in self if schedule.cut)
        error = f"largest relative error {self.max_relative_error:.1e}"
        limits = f"; {cut} ran only in part" * bool(cut)
        limits += f"; not executed: {', '.join(self.not_executed)}" * bool(self.not_executed)
        return f"{verdict} on {self.subject}: {error}{limits}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "passed": self.passed,
            "max_relative_error": finite_or_none(self.max_relative_error),
            "description": self.description,
            "results": [{"label": s.label, "verification": s.to_dict()} for s in self],
        }


def verify_results(
    results: Sequence[Result], make_twin: Callable[[Result], Twin] = quick_twin, subject: str = TWIN
) -> Verification:
    """Twins of the same model must have the same weights, since they share their references."""
    references = References()
    schedules = (verify_twin(result.label, make_twin(result), references) for result in results)
    return Verification(tuple(schedules), subject)


def verify_twin(
    label: str, twin: Twin, references: References, **step_options: Any
) -> ScheduleVerification:
    run = checks.execute(twin, **step_options)
    unsplit = references.unsplit(twin)
    errors = checks.relative_errors(run.gradients, unsplit.gradients)
    return ScheduleVerification(
        label,
        str(twin),
        max(errors.values()),
        checks=(
            checks.check_sequential(twin, run.gradients, references.sequential(twin)),
            checks.check_full_batch(errors, twin.tolerance),
            checks.check_memory(run.peak_bytes, references.peak_bytes(twin)),
            references.training(twin).differences,
            references.updates(twin)[0],
            checks.check_loss(run.loss, unsplit.loss, twin.tolerance),
        ),
        executed=executed(twin.work, twin.schedule, twin.options.get("dropout", 0)),
        not_executed=twin.not_executed,
        cut=twin.cut,
        notes=references.notes(twin),
    )
