"""What every writer of launch settings returns, and the checks that they share."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pipesim.errors import InputError
from pipesim.schedule import frameworks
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


def workload_of(result: Result, title: str) -> Workload:
    if result.workload is None:
        problem = f"{title}'s settings need a model and a cluster; give those in place of costs"
        raise InputError(problem, key="costs")
    return result.workload


def built_in_schedule(result: Result, family: FrameworkFamily) -> str:
    """The schedule's name, if the framework runs it at these sizes. Otherwise, an InputError."""
    job = result.job
    if not isinstance(job.schedule, str):
        problem = f"{_LAUNCHERS[family]} cannot load a schedule file; use --to torchtitan"
        raise InputError(problem, key=job.key)
    shape = replace(job.shape, framework=family)
    from_torch = family == "megatron" and job.shape.framework == "torch" and job.shape.torch_group
    if job.shape.chunks > 1 and (from_torch or shape.groups != job.shape.groups):
        shape = replace(shape, group=job.shape.groups[0])
    refusal = frameworks.unavailable(job.schedule, family) or frameworks.refusal(
        job.schedule, shape
    )
    if refusal:
        raise InputError(f"{refusal}; change it, or choose another with --schedule", key=job.key)
    return job.schedule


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
