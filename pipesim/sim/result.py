"""The outcome of simulating one job."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipesim.cost.table import Costs
from pipesim.frameworks import obstacles
from pipesim.graph.tasks import Kind
from pipesim.schedule.actions import Schedule
from pipesim.sim.jitter import StepTimeSpread, jittered
from pipesim.sim.memory import RankMemory, rank_memories
from pipesim.sim.timeline import Timeline
from pipesim.spec.job import Job, Workload

_SPLIT_RECOMPUTE = (  # reported in pytorch/torchtitan, thread 773
    "a split backward with full recomputation has run many times slower in torch than this "
    "simulation, which recomputes once; measure it before you rely on it"
)


@dataclass(frozen=True, eq=False)
class Result:
    """`job` is as it ran: a balanced split and automatic recomputation are counts by now."""

    job: Job
    timeline: Timeline
    lower_bound_s: float | None = None  # of a synthesised schedule: none can be faster

    def __repr__(self) -> str:
        return f"Result({self.label!r}, step_time_s={self.step_time_s:.6g})"

    @property
    def label(self) -> str:
        return self.job.label

    @property
    def schedule(self) -> Schedule:
        return self.timeline.graph.schedule

    @property
    def costs(self) -> Costs:
        return self.timeline.costs

    @property
    def workload(self) -> Workload | None:
        return self.job.work if isinstance(self.job.work, Workload) else None

    @property
    def step_time_s(self) -> float:
        return self.timeline.step_time_s

    @property
    def bubble_fraction(self) -> float:
        return self.timeline.bubble_fraction

    @property
    def tokens_per_s(self) -> float | None:
        return self.costs.tokens and self.costs.tokens / self.step_time_s

    @property
    def mfu(self) -> float | None:
        return self.costs.ideal_s and self.costs.ideal_s / self.step_time_s

    @property
    def layers_per_stage(self) -> list[int] | None:
        work = self.job.work
        counts = work.layers_per_stage if isinstance(work, Workload) else work.layers
        return list(counts) if isinstance(counts, tuple) else None

    @cached_property
    def memory(self) -> tuple[RankMemory, ...]:
        return rank_memories(self.schedule, self.costs)

    @property
    def fullest_rank(self) -> int:
        """The rank with the least room left, or with the most activations if bytes are unknown."""
        used = [rank.device_bytes / (rank.cost.capacity_bytes or 1) for rank in self.memory]
        return used.index(max(used))

    @property
    def memory_use(self) -> float:
        """Of the fullest rank, in bytes or, with direct costs, in micro-batches. It breaks ties."""
        return self.memory[self.fullest_rank].device_bytes / self.memory_unit(self.fullest_rank)

    def memory_unit(self, rank: int) -> int:
        """Direct costs count what a pass holds as 1, and schedules differ in stages and pieces."""
        return 1 if self.workload else len(self.job.stages_of(rank)) * self.job.shape.splits

    @property
    def fits(self) -> bool | None:
        return self.memory[self.fullest_rank].fits

    @property
    def marginal(self) -> bool | None:
        """Whether the memory limit lies within the error bar of the fullest rank."""
        limit = self.memory[self.fullest_rank].cost.capacity_bytes or 0
        span = self.memory_range_bytes(self.fullest_rank)
        return span[0] <= limit <= span[1] if span else None

    def memory_range_bytes(self, rank: int) -> list[float] | None:
        memory, bars = self.memory[rank], self.costs.error_bars
        if bars is None or (limit := memory.cost.capacity_bytes) is None:
            return None
        return [max(0.0, memory.device_bytes + share * limit) for share in bars.memory]

    @property
    def step_time_range_s(self) -> list[float] | None:
        bars = self.costs.error_bars
        return [factor * self.step_time_s for factor in bars.time] if bars else None

    @cached_property
    def jitter(self) -> StepTimeSpread | None:
        if (jitter := self.job.what_if.jitter) is None:
            return None
        samples = jitter.samples_for(self.schedule.stages * self.schedule.microbatches)
        return jittered(self.timeline, jitter.spread, samples, jitter.seed)

    @property
    def warnings(self) -> tuple[str, ...]:
        work = self.workload
        recomputes = work and any(work.recomputed_counts)
        is_split = recomputes and (self.timeline.graph.kind == Kind.WEIGHT_GRAD).any()
        own = (*self.job.warnings, _SPLIT_RECOMPUTE) if is_split else self.job.warnings
        return (*map(str, obstacles(self.job)), *own)

    @property
    def notes(self) -> tuple[str, ...]:
        """What to know before trusting the figures."""
        return self.costs.notes

    def to_dict(self) -> dict[str, Any]:
        work = self.workload
        recompute = work and work.recompute
        return {
            "label": self.label,
            "step_time_s": self.step_time_s,
            "step_time_range_s": self.step_time_range_s,
            "lower_bound_s": self.lower_bound_s,
            "jitter": self.jitter._asdict() if self.jitter else None,
            "bubble_fraction": self.bubble_fraction,
            "tokens_per_s": self.tokens_per_s,
            "mfu": self.mfu,
            "fits": self.fits,
            "marginal": self.marginal,
            "layers_per_stage": self.layers_per_stage,
            "recompute": list(recompute) if isinstance(recompute, tuple) else recompute,
            "ranks": [self._rank_dict(rank) for rank in range(len(self.memory))],
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "verification": None,
        }

    def _rank_dict(self, rank: int) -> dict[str, Any]:
        memory = self.memory[rank]
        known = memory.cost.capacity_bytes is not None
        parts = {part: round(size) for part, size in memory.peak_parts.items()}
        span = self.memory_range_bytes(rank)
        return {
            "busy_s": float(self.timeline.busy_s[rank]),
            "peak_in_flight": memory.peak_in_flight,
            "peak_memory_bytes": sum(parts.values()) if known else None,
            "device_memory_bytes": round(memory.device_bytes) if known else None,
            "device_memory_range_bytes": span and list(map(round, span)),
            "memory_bytes": parts if known else None,
        }
