"""What the planner returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.spec.settings import Settings
from pipesim.units import format_bytes, format_seconds

if TYPE_CHECKING:
    import pandas as pd

PLANS_VERSION = 1
SECONDS_PER_HOUR, SECONDS_PER_DAY = 3600, 86400


@dataclass(frozen=True, eq=False)
class Plan:
    """`scenario` has no key left open, and simulating it gives `result`."""

    scenario: Settings
    result: Result

    def __repr__(self) -> str:
        figures = f"{format_seconds(self.result.step_time_s)}, {format_bytes(self.memory_bytes)}"
        return f"Plan({self.summary}: {figures})"

    @property
    def _work(self) -> Workload:
        assert self.result.workload
        return self.result.workload

    @property
    def choices(self) -> dict[str, Any]:
        work, job = self._work, self.result.job
        return {
            "pp": job.shape.ranks,
            **{key: getattr(work, key) for key in ("tp", "cp", "ep", "dp", "zero", "micro_batch")},
            "schedule": job.schedule if isinstance(job.schedule, str) else job.label,
            "chunks": job.shape.chunks,
            "recompute": (
                f"{sum(work.recompute)} layer{'s' * (sum(work.recompute) != 1)}"
                if isinstance(work.recompute, tuple)
                else work.recompute
            ),
            "split": counts_text(work.layers_per_stage),
        }

    @property
    def summary(self) -> str:
        chosen = self.choices
        sizes = [f"{key} {chosen[key]}" for key in ("tp", "cp", "ep", "dp") if chosen[key] > 1]
        schedule = chosen["schedule"] + f" with {chosen['chunks']} chunks" * (chosen["chunks"] > 1)
        rest = [f"zero {chosen['zero']}", f"micro-batch {chosen['micro_batch']}", schedule]
        return ", ".join([f"pp {chosen['pp']}", *sizes, *rest, f"recompute {chosen['recompute']}"])

    @property
    def memory_bytes(self) -> int:
        """Of the device with the least room left."""
        return round(self.result.memory[self.result.fullest_rank].device_bytes)

    @property
    def capacity_bytes(self) -> float:
        return self.result.memory[self.result.fullest_rank].cost.capacity_bytes or 0.0

    @property
    def devices(self) -> int:
        return self.result.job.shape.ranks * self._work.rank_devices

    def days(self, tokens: float) -> float:
        return tokens / (self.result.tokens_per_s or 1) / SECONDS_PER_DAY

    def device_hours(self, tokens: float) -> float:
        return self.days(tokens) * self.devices * SECONDS_PER_DAY / SECONDS_PER_HOUR


@dataclass(frozen=True, eq=False)
class Plans:
    """The fastest ways to run a scenario. A sequence of `Plan`, empty if nothing fits."""

    name: str
    plans: tuple[Plan, ...]
    frontier: tuple[Plan, ...]  # fastest first, each in less memory than the one before
    considered: int  # points of the space, not counting splits
    simulated: int
    exact: bool  # whether `plans` are proven to be the fastest of the space
    tokens: float  # the budget that days and device-hours are for
    closest: Plan | None = None  # if nothing fits
    smallest_devices: int | None = None  # on which something would

    def __len__(self) -> int:
        return len(self.plans)

    def __getitem__(self, place: int) -> Plan:
        return self.plans[place]

    def __repr__(self) -> str:
        lines = [f"{place}. {plan!r}" for place, plan in enumerate(self.plans, 1)]
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        from html import escape

        table = self.to_frame().to_html(float_format="{:,.3f}".format) if self.plans else ""
        return f"<p>{escape(self._title())}</p>{table}"

    def _title(self) -> str:
        if self.plans:
            return f"{self.name}: the fastest {len(self.plans)} of {self.considered:,} candidates"
        devices = f"; {self.smallest_devices:,} devices would do" if self.smallest_devices else ""
        return f"{self.name}: nothing fits{devices}. The closest is {self.closest!r}"

    def rows(self, plans: Sequence[Plan] | None = None) -> list[dict[str, Any]]:
        return [
            plan.choices
            | {
                "step_time_s": plan.result.step_time_s,
                "tokens_per_s": plan.result.tokens_per_s,
                "mfu": plan.result.mfu,
                "bubble_fraction": plan.result.bubble_fraction,
                "device_memory_bytes": plan.memory_bytes,
                **self._budget(plan),
            }
            for plan in (self.plans if plans is None else plans)
        ]

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.rows(), index=pd.RangeIndex(1, len(self.plans) + 1, name="plan"))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": PLANS_VERSION,
            "name": self.name,
            "considered": self.considered,
            "simulated": self.simulated,
            "exact": self.exact,
            "tokens": self.tokens,
            "plans": list(map(self._plan_dict, self.plans)),
            "frontier": list(map(self._plan_dict, self.frontier)),
            "closest": self.closest and self._plan_dict(self.closest),
            "smallest_devices": self.smallest_devices,
        }

    def _plan_dict(self, plan: Plan) -> dict[str, Any]:
        return {"scenario": plan.scenario, "result": plan.result.to_dict(), **self._budget(plan)}

    def _budget(self, plan: Plan) -> dict[str, float]:
        return {"days": plan.days(self.tokens), "device_hours": plan.device_hours(self.tokens)}


def counts_text(counts: Sequence[int]) -> str:
    """Such as `3 2×38 1`: a run of equal counts is written once."""
    runs = [(count, len(list(run))) for count, run in groupby(counts)]
    return " ".join(
        f"{n}×{times}" if times > 2 else " ".join([str(n)] * times) for n, times in runs
    )
