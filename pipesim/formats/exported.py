"""What every writer of launch settings returns, and the checks that they share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pipesim.cost.setup import Setup
from pipesim.errors import InputError
from pipesim.formats.imported import Imported
from pipesim.frameworks import FRAMEWORKS, obstacles
from pipesim.frameworks.framework import BATCHING
from pipesim.schedule.shape import FrameworkFamily
from pipesim.sim.result import Result
from pipesim.spec.document import Parallel, Training
from pipesim.spec.job import Job, Workload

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


def keys_of(job: Job) -> dict[str, Any]:
    """Every key that a launch decides, with its default filled in."""
    work = job.work
    assert isinstance(work, Workload)
    setup = Setup(work, job.framework, job.shape.ranks)
    keys = {f"model.{key}": value for key, value in work.model if key not in ("name", "source")}
    for name, section in (("parallel", Parallel), ("training", Training)):
        keys |= {f"{name}.{key}": getattr(work, key, None) for key in section.model_fields}
    return keys | {
        "parallel.pp": job.shape.ranks,
        "parallel.zero": work.zero if work.dp * work.cp > 1 else 0,
        "parallel.zero_group": (work.zero_group or work.dp * work.cp) if work.zero else None,
        "parallel.zero_threshold_kib": work.zero and work.zero_threshold_kib,
        "parallel.tp_overlap": work.tp_overlap and work.tp > 1,
        "parallel.transfers": "blocking" if job.blocking and job.shape.ranks > 1 else "async",
        "training.global_batch": work.micro_batch * work.dp * job.shape.microbatches,
        "training.gradient_dtype": f"{8 * setup.gradient_bytes}-bit",
        "training.reduce_dtype": f"{8 * setup.reduce_bytes}-bit",
        "training.recompute": work.recompute == "selective" or work.recomputed_counts,
        "training.fused_loss": setup.fused_loss,
        "training.dropout": setup.dropout,
        "training.sync_optimizer": job.sync_optimizer,
    }


def differences(
    result: Result, family: FrameworkFamily, read: Callable[[Imported], object], **given: Any
) -> list[str]:
    """Warnings of how the launch differs. `read` imports the export, so no key is lost unnamed."""
    job, work, warnings = result.job, result.workload, []
    assert work
    devices = job.shape.ranks * work.rank_devices
    cluster = {"cluster.accelerator": work.accelerator, "cluster.devices": devices}
    read(imported := Imported(Path("the export"), "", cluster | given))
    meant, launched = keys_of(job), keys_of(imported.scenario().jobs[0])
    if job.framework.family != family:
        warnings.append(
            f"the scenario is simulated for {job.framework.name}; to predict this launch, "
            f"add --set training.framework={family}"
        )
    if lost := [f"{key}: {meant[key]}" for key in meant if meant[key] != launched[key]]:
        title = _LAUNCHERS[family]
        warnings.append(f"{title} has no setting for {', '.join(lost)}, so its step will differ")
    if result.fits is False:
        warnings.append(f"this layout is predicted not to fit on rank {result.fullest_rank}")
    return warnings
