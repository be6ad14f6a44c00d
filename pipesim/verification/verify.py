"""Runs each schedule on its twin, and says what that showed and what it could not."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pipesim.errors import suggest
from pipesim.sim.result import Result
from pipesim.verification import checks
from pipesim.verification.checks import Check, Gradients
from pipesim.verification.coverage import executed
from pipesim.verification.twin import Twin, twin_of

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

    def __repr__(self) -> str:
        figures = f"passed={self.passed}, max_relative_error={self.max_relative_error:.1e}"
        return f"ScheduleVerification({self.label!r}, {figures}, twin={self.twin!r})"

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "max_relative_error": _finite(self.max_relative_error),
            "twin": self.twin,
            "cut": self.cut,
            "checks": [asdict(check) for check in self.checks],
            "executed": list(self.executed),
            "not_executed": list(self.not_executed),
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
    def description(self) -> str:
        failed = ", ".join(schedule.label for schedule in self if not schedule.passed)
        whose = f"all {len(self)} schedules give" if len(self) > 1 else f"{self[0].label} gives"
        verdict = f"{failed} FAILED" if failed else f"{whose} the full-batch gradients"
        cut = ", ".join(schedule.label for schedule in self if schedule.cut)
        error = f"largest relative error {self.max_relative_error:.1e}"
        return f"{verdict} on {self.subject}: {error}" + f"; {cut} ran only in part" * bool(cut)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "passed": self.passed,
            "max_relative_error": _finite(self.max_relative_error),
            "description": self.description,
            "results": [{"label": s.label, "verification": s.to_dict()} for s in self],
        }


def verify_results(
    results: Sequence[Result], make_twin: Callable[[Result], Twin] = twin_of, subject: str = TWIN
) -> Verification:
    references: dict[Hashable, Gradients] = {}
    twins = ((result.label, make_twin(result)) for result in results)
    return Verification(
        tuple(verify_twin(label, twin, references) for label, twin in twins), subject
    )


def verify_twin(
    label: str, twin: Twin, references: dict[Hashable, Gradients], **step_options: Any
) -> ScheduleVerification:
    """Twins with the same weights can share `references`, which take half of the time."""
    run = checks.execute(twin, **step_options)
    same_run = (checks.sequential(twin, ()).work, twin.tokens.tobytes(), twin.labels.tobytes())
    if same_run not in references:
        references[same_run] = checks.unsplit_gradients(twin)
    errors = checks.relative_errors(run.gradients, references[same_run])

    order, *other_orders = set(checks.accumulation_orders(twin.schedule))
    if other_orders:
        exact = Check("sequential", None, "the stages add their micro-batches in different orders")
    else:
        if (same_run, order) not in references:
            references[same_run, order] = checks.execute(checks.sequential(twin, order)).gradients
        exact = checks.check_sequential(run.gradients, references[same_run, order], _exempt(twin))

    peaks = checks.simulated_peaks(twin.schedule, checks.execute(checks.isolated(twin)))
    return ScheduleVerification(
        label,
        str(twin),
        max(errors.values()),
        checks=(
            exact,
            checks.check_full_batch(errors, twin.tolerance),
            checks.check_memory(list(run.peak_bytes), peaks),
        ),
        executed=executed(twin.work, twin.schedule),
        not_executed=twin.not_executed,
        cut=twin.cut,
    )


def _exempt(twin: Twin) -> set[str]:
    """A pipeline sums a tied weight over its replicas first, and only then over its two uses."""
    is_regrouped = twin.work.model.tied_embeddings and twin.work.dp > 1
    return {"embedding.weight"} if is_regrouped else set()


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
