"""All that is known about one run: the source of its table, its JSON, its CSV and its page."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipesim.sim.breakdown import time_parts
from pipesim.sim.result import Result
from pipesim.spec.scenario import Scenario

if TYPE_CHECKING:
    from pipesim.search.advice import Advice
    from pipesim.verification.verify import ScheduleVerification

RESULTS_VERSION = 1
SAME_TIME = 1e-9  # step times this close, relatively, differ by rounding alone


@dataclass(frozen=True, eq=False)
class Findings:
    """`verifications` has one entry a result. It is empty if verification was skipped."""

    scenario: Scenario
    results: tuple[Result, ...]
    verifications: tuple[ScheduleVerification, ...] = ()

    def verified(self) -> Findings:
        from pipesim.verification.verify import verify_results

        return replace(self, verifications=verify_results(self.results).schedules)

    @cached_property
    def advice(self) -> tuple[Advice, ...]:
        from pipesim.search.advice import advise

        return advise(self.scenario, self.results, self.winner)

    @cached_property
    def time_parts(self) -> list[dict[str, float]]:
        return [time_parts(result.timeline) for result in self.results]

    @cached_property
    def best(self) -> Result:
        """The fastest that fits, with ties going to less memory; or else the nearest to fitting."""
        candidates = [result for result in self.results if result.fits is not False]
        if candidates:
            fastest_s = min(result.step_time_s for result in candidates)
            candidates = [r for r in candidates if r.step_time_s <= fastest_s * (1 + SAME_TIME)]
        return min(candidates or self.results, key=lambda result: result.memory_use)

    @property
    def winner(self) -> Result | None:
        """`best`, unless nothing fits."""
        return None if self.best.fits is False else self.best

    @property
    def wrong(self) -> list[Result]:
        """The results whose verification failed."""
        pairs = zip(self.results, self.verifications, strict=False)
        return [result for result, verification in pairs if not verification.passed]

    def to_dict(self) -> dict[str, Any]:
        model = self.scenario.model
        entries = [result.to_dict() for result in self.results]
        for entry, verification in zip(entries, self.verifications, strict=False):
            entry["verification"] = verification.to_dict()
        return {
            "version": RESULTS_VERSION,
            "name": self.scenario.name,
            "model": {"parameters": model.parameters if model else None},
            "best": self.winner and self.winner.label,
            "not_modelled": list(self.scenario.not_modelled),
            "measured": self.scenario.measured and self.scenario.measured.model_dump(),
            "results": entries,
        }

    def explanation(self) -> dict[str, Any]:
        """What takes further simulations, and so is not in `to_dict`."""
        labels = (result.label for result in self.results)
        return {
            "version": RESULTS_VERSION,
            "time_parts_s": dict(zip(labels, self.time_parts, strict=True)),
            "advice": [advice.to_dict() for advice in self.advice],
        }

    def to_rows(self) -> list[dict[str, Any]]:
        """One flat row a schedule."""
        rows = map(_row, self.results, self.to_dict()["results"])
        return [
            row | {f"{part}_s": seconds for part, seconds in parts.items()}
            for row, parts in zip(rows, self.time_parts, strict=True)
        ]


def _row(result: Result, entry: dict[str, Any]) -> dict[str, Any]:
    fullest = entry["ranks"][result.fullest_rank]
    low_s, high_s = entry["step_time_range_s"] or (None, None)
    jitter, verification = entry["jitter"] or {}, entry["verification"] or {}
    copied = ("label", "step_time_s", "bubble_fraction", "tokens_per_s", "mfu", "fits", "marginal")
    return {key: entry[key] for key in copied} | {
        "fullest_rank": result.fullest_rank,
        "peak_memory_bytes": fullest["peak_memory_bytes"],
        "device_memory_bytes": fullest["device_memory_bytes"],
        "peak_in_flight": max(rank["peak_in_flight"] for rank in entry["ranks"]),
        "layers_per_stage": " ".join(map(str, entry["layers_per_stage"] or ())) or None,
        "verification_passed": verification.get("passed"),
        "max_relative_error": verification.get("max_relative_error"),
        "step_time_low_s": low_s,
        "step_time_high_s": high_s,
        "lower_bound_s": entry["lower_bound_s"],
        "jitter_median_s": jitter.get("median_s"),
        "jitter_p99_s": jitter.get("p99_s"),
    }
