"""What pipesim predicts for a measured run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pipesim.accuracy.runs import Run, in_table
from pipesim.cost.table import ErrorBars
from pipesim.errors import InputError
from pipesim.resolve import simulate_job
from pipesim.sim.memory import RankMemory
from pipesim.sim.result import Result
from pipesim.spec.job import Job
from pipesim.units import GIB


@dataclass(frozen=True, eq=False)
class Prediction:
    run: Run
    step_time_s: float
    memory_gib: float  # on the counter that the run read
    fits: bool
    error_bars: ErrorBars | None = None

    @classmethod
    def of(cls, run: Run, result: Result) -> Prediction:
        memory_gib = counted_gib(run, result.memory)
        return cls(run, result.step_time_s, memory_gib, bool(result.fits), result.costs.error_bars)

    @property
    def time_error(self) -> float | None:
        measured = self.run.measured.step_time_s
        return measured and self.step_time_s / measured - 1

    @property
    def memory_error(self) -> float | None:
        measured = self.run.measured.peak_memory_gib
        return measured and self.memory_gib / measured - 1

    @property
    def verdict_is_right(self) -> bool:
        return self.fits != self.run.measured.out_of_memory

    def to_dict(self) -> dict[str, Any]:
        measured = self.run.measured
        return {
            "id": self.run.id,
            "source": self.run.source,
            "step_time_s": self.step_time_s,
            "measured_step_time_s": measured.step_time_s,
            "time_error": self.time_error,
            "memory_gib": self.memory_gib,
            "measured_memory_gib": measured.peak_memory_gib,
            "memory_kind": measured.memory_kind,
            "memory_error": self.memory_error,
            "fits": self.fits,
            "measured_out_of_memory": measured.out_of_memory,
        }


def counted_gib(run: Run, ranks: tuple[RankMemory, ...]) -> float:
    on_device = run.measured.memory_kind == "device"
    return max(rank.device_bytes if on_device else rank.peak_bytes for rank in ranks) / GIB


def simulate_run(run: Run, job: Job | None = None, quick: bool = False) -> Result:
    """As `pipesim run` would; or `quick`, without shared ports and with little search for auto."""
    try:
        if quick:
            return simulate_job(job or run.job, "fast", effort=0)
        return simulate_job(job or run.job)
    except InputError as error:
        raise in_table(error, run.file, run.line) from None


def predict(run: Run, job: Job | None = None, quick: bool = False) -> Prediction:
    return Prediction.of(run, simulate_run(run, job, quick))
