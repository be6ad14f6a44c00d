"""What the planner returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from pipesim.search.clusters import SECONDS_PER_HOUR, Terms
from pipesim.sim.result import Result
from pipesim.spec.scenario import build_scenario
from pipesim.spec.settings import Settings
from pipesim.units import format_bytes, format_count, format_seconds

if TYPE_CHECKING:
    import pandas as pd

PLANS_VERSION = 1
SECONDS_PER_DAY = 86400


class Goal(NamedTuple):
    tokens: float  # the budget that days and costs are for
    minimize: str = "time"  # or "cost"
    deadline_days: float | None = None

    def is_in_time(self, plan: Plan, speed_up: float = 1) -> bool:
        return plan.days(self.tokens) / speed_up <= (self.deadline_days or math.inf)

    def rank(self, plan: Plan, speed_up: float = 1) -> tuple[float, ...]:
        """Lower is better. What ends too late comes last, by its days."""
        days, is_late = plan.days(self.tokens), not self.is_in_time(plan, speed_up)
        cost = plan.cost(self.tokens) if self.minimize == "cost" and not is_late else None
        return is_late, (cost or days) / speed_up, plan.memory_bytes


@dataclass(frozen=True, eq=False)
class Plan:
    """`scenario` has no key left open, and simulating it gives `result`."""

    scenario: Settings
    result: Result
    terms: Terms = Terms()  # noqa: RUF009
    lower_bound_s: float | None = None  # of every plan on the same cluster

    def __repr__(self) -> str:
        figures = f"{format_seconds(self.result.step_time_s)}, {format_bytes(self.memory_bytes)}"
        return f"Plan({self.summary}: {figures})"

    @property
    def cluster(self) -> str:
        work = self.result.workload
        return f"{self.devices:,} × {work.accelerator.name}" if work else ""

    @property
    def choices(self) -> dict[str, Any]:
        work, job = self.result.workload, self.result.job
        schedule = {
            "schedule": job.schedule if isinstance(job.schedule, str) else job.label,
            "chunks": job.shape.chunks,
        }
        split = {"split": counts_text(self.result.layers_per_stage or ())}
        if not work:
            return {"pp": job.shape.ranks, **schedule, **split}
        recompute = " ".join(work.recompute_modules) or work.recompute
        if isinstance(work.recompute, tuple):
            recompute = format_count(sum(work.recompute), "layer")
        experts = {"etp": work.expert_tp, "dispatcher": work.dispatcher}
        extras = {
            "ep_overlap": work.ep_overlap,
            "vocab_parallel": work.vocab_parallel,
            f"{job.shape.splits} pieces": job.shape.splits > 1,
        }
        return {
            "pp": job.shape.ranks,
            **{key: getattr(work, key) for key in ("tp", "cp", "ep", "dp", "zero", "micro_batch")},
            **(experts if work.model.experts else {}),
            **schedule,
            "extras": ", ".join(name for name, is_on in extras.items() if is_on),
            "recompute": recompute,
            **split,
        }

    @property
    def summary(self) -> str:
        chosen = self.choices
        words = [f"pp {chosen['pp']}"]
        words += [
            f"{k} {chosen[k]}" for k in ("tp", "cp", "ep", "etp", "dp") if chosen.get(k, 1) > 1
        ]
        schedule = chosen["schedule"] + f" with {chosen['chunks']} chunks" * (chosen["chunks"] > 1)
        if not self.result.workload:
            return f"{words[0]}, {schedule}"
        words += [f"zero {chosen['zero']}", f"micro-batch {chosen['micro_batch']}", schedule]
        words += [chosen["ep"] > 1 and chosen["dispatcher"], chosen["extras"]]
        return ", ".join(filter(None, [*words, f"recompute {chosen['recompute']}"]))

    @property
    def memory_bytes(self) -> int:
        """Of the device with the least room left."""
        return round(self.result.memory[self.result.fullest_rank].device_bytes)

    @property
    def capacity_bytes(self) -> float:
        return self.result.memory[self.result.fullest_rank].cost.capacity_bytes or 0.0

    @property
    def devices(self) -> int:
        work = self.result.workload
        return self.result.job.shape.ranks * (work.rank_devices if work else 1)

    @property
    def checkpoint_every_s(self) -> float | None:
        failures = self.terms.failures
        return failures.best_work_s(self.result.step_time_s) if failures else None

    @property
    def goodput(self) -> float | None:
        """The share of the days that saves, restarts and lost work leave for training."""
        failures = self.terms.failures
        return failures.goodput(failures.best_work_s(self.result.step_time_s)) if failures else None

    def days(self, tokens: float) -> float:
        return tokens / (self.result.tokens_per_s or 1) / (self.goodput or 1) / SECONDS_PER_DAY

    def device_hours(self, tokens: float) -> float:
        return self.days(tokens) * self.devices * SECONDS_PER_DAY / SECONDS_PER_HOUR

    def cost(self, tokens: float) -> float | None:
        """In the currency of the user's prices."""
        return self.terms.price_per_hour and self.terms.price_per_hour * self.device_hours(tokens)


@dataclass(frozen=True, eq=False)
class Plans:
    """The best ways to run a scenario. A sequence of `Plan`, empty if none fits or ends in time."""

    name: str
    plans: tuple[Plan, ...]
    frontier: tuple[Plan, ...]  # fastest first, each in less memory than the one before
    considered: int  # points of the space, not counting splits
    simulated: int
    exact: bool  # whether `plans` are proven to be the fastest of the space
    goal: Goal
    closest: Plan | None = None  # if there is no plan
    smallest_devices: int | None = None  # on which something would fit
    lower_bound_s: float | None = None  # no step of the space is shorter
    fuller: Plan | None = None  # faster than the first, by using the room that it leaves
    clusters: tuple[Plan, ...] = ()  # the best on each, if there were several
    too_small: tuple[str, ...] = ()  # those of them on which none was found

    @property
    def tokens(self) -> float:
        return self.goal.tokens

    @property
    def shown(self) -> tuple[Plan, ...]:
        return (self.closest,) if self.closest else self.plans

    @property
    def not_modelled(self) -> tuple[str, ...]:
        return build_scenario(self.shown[0].scenario).not_modelled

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
            return f"{self.name}: the best {len(self.plans)} of {self.considered:,} candidates"
        if self.closest and self.closest.result.fits:
            return f"{self.name}: nothing ends in time. The fastest is {self.closest!r}"
        devices = f"; {self.smallest_devices:,} devices would do" if self.smallest_devices else ""
        return f"{self.name}: nothing fits{devices}. The closest is {self.closest!r}"

    def rows(self, plans: Sequence[Plan] | None = None) -> list[dict[str, Any]]:
        return [
            ({"cluster": plan.cluster} if self.clusters else {})
            | plan.choices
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
            "lower_bound_s": self.lower_bound_s,
            **self.goal._asdict(),
            "not_modelled": list(self.not_modelled),
            "plans": list(map(self._plan_dict, self.plans)),
            "frontier": list(map(self._plan_dict, self.frontier)),
            "clusters": list(map(self._plan_dict, self.clusters)),
            "fuller": self.fuller and self._plan_dict(self.fuller),
            "closest": self.closest and self._plan_dict(self.closest),
            "smallest_devices": self.smallest_devices,
        }

    def _plan_dict(self, plan: Plan) -> dict[str, Any]:
        own = {"scenario": plan.scenario, "result": plan.result.to_dict()}
        return own | self._budget(plan) | {"lower_bound_s": plan.lower_bound_s}

    def _budget(self, plan: Plan) -> dict[str, float | None]:
        return {
            "days": plan.result.tokens_per_s and plan.days(self.tokens),
            "device_hours": plan.result.tokens_per_s and plan.device_hours(self.tokens),
            "cost": plan.cost(self.tokens),
            "goodput": plan.goodput,
            "checkpoint_every_s": plan.checkpoint_every_s,
        }


def counts_text(counts: Sequence[int]) -> str:
    """Such as `3 2×38 1`: a run of equal counts is written once."""
    runs = [(count, len(list(run))) for count, run in groupby(counts)]
    return " ".join(
        f"{n}×{times}" if times > 2 else " ".join([str(n)] * times) for n, times in runs
    )
