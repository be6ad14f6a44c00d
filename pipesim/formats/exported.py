"""What every writer of launch settings returns, and the checks that they share."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from pipesim.errors import InputError
from pipesim.frameworks import FRAMEWORKS, obstacles
from pipesim.frameworks.framework import BATCHING
from pipesim.schedule.shape import FrameworkFamily
from pipesim.sim.result import Result
from pipesim.spec.job import Workload

EXPORT_VERSION = 1
_LAUNCHERS = {"megatron": "Megatron", "mindspore": "MindFormers", "torch": "torchtitan"}


@dataclass(frozen=True)
class Exported:
    text: str
    warnings: list[str] = field(default_factory=list)
    schedule_csv: str | None = None  # a second file, which `text` names
    label: str = ""  # of the schedule

    def to_dict(self) -> dict[str, Any]:
        return {"version": EXPORT_VERSION, **asdict(self)}


def launchable(result: Result, family: FrameworkFamily) -> Workload:
    """Raises InputError unless the framework, and the job's own version of it, would launch it."""
    job, target = result.job, FRAMEWORKS[family]
    if result.workload is None:
        problem = f"{_LAUNCHERS[family]}'s settings need a model and a cluster"
        raise InputError(f"{problem}; give those in place of costs", key="costs")
    for obstacle in target.obstacles(job) + obstacles(job) * (job.framework.family == family):
        if not (target.loads_schedules and obstacle.involves == BATCHING):  # a file has any size
            raise obstacle.error(job)
    return result.workload


def common_warnings(
    result: Result, family: FrameworkFamily, unsaid: dict[str, object]
) -> list[str]:
    """`unsaid` has the keys for which the framework has no setting, and whether each is in use."""
    title, warnings = _LAUNCHERS[family], []
    if result.job.framework.family != family:
        warnings.append(
            f"the scenario is simulated for {result.job.framework.name}; to predict this launch, "
            f"add --set training.framework={family}"
        )
    if keys := [key for key, value in unsaid.items() if value]:
        warnings.append(f"{title} has no setting for {', '.join(keys)}, so its step will differ")
    if result.fits is False:
        warnings.append(f"this layout is predicted not to fit on rank {result.fullest_rank}")
    return warnings
