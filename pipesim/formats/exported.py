"""What every writer of launch settings returns, and the checks that they share."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pipesim.cost.setup import Setup
from pipesim.errors import InputError
from pipesim.formats.imported import Imported
from pipesim.frameworks import FRAMEWORKS, obstacles
from pipesim.frameworks.effect import in_effect
from pipesim.frameworks.framework import BATCHING
from pipesim.model.layers import ModelSpec
from pipesim.schedule.shape import FrameworkFamily
from pipesim.sim.result import Result
from pipesim.spec.document import Parallel, Training
from pipesim.spec.job import Job, Workload
from pipesim.spec.section import Section

EXPORT_VERSION = 1
NO_SETTING = "has no setting for"
_LABELS = ("name", "source", "published_mtp_layers")
_LAUNCHERS = {"megatron": "Megatron", "mindspore": "MindFormers", "torch": "torchtitan"}


@dataclass(frozen=True)
class Exported:
    text: str
    warnings: list[str] = field(default_factory=list)
    schedule_csv: str | None = None  # a second file, which `text` names
    label: str = ""  # of the schedule
    environment: dict[str, str] = field(default_factory=dict)  # variables that the launch needs
    checked_against: str | None = None  # the framework and its version
    not_modelled: list[str] = field(default_factory=list)
    changes: dict[str, list[str]] | None = None  # to a user's script: add, change and remove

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
    return in_effect(result.workload)


def keys_of(job: Job) -> dict[str, Any]:
    """Every key that a launch decides, with its default filled in."""
    assert isinstance(job.work, Workload)
    work = in_effect(job.work)
    setup = Setup(work, job.framework, job.shape.ranks)
    keys = {f"model.{key}": value for key, value in work.model if key not in _LABELS}
    for name, section in (("parallel", Parallel), ("training", Training)):
        keys |= {f"{name}.{key}": getattr(work, key, None) for key in section.model_fields}
    return keys | {
        "parallel.pp": job.shape.ranks,
        "parallel.zero": work.zero if work.dp * work.cp > 1 else 0,
        "parallel.zero_group": (work.zero_group or work.dp * work.cp) if work.zero else None,
        "parallel.zero_threshold_kib": work.zero and work.zero_threshold_kib,
        "parallel.sequence_parallel": work.sequence_parallel and work.tp > 1,
        "parallel.transfers": "blocking" if job.blocking and job.shape.ranks > 1 else "async",
        "training.global_batch": work.micro_batch * work.dp * job.shape.microbatches,
        "training.gradient_dtype": f"{8 * setup.gradient_bytes}-bit",
        "training.reduce_dtype": f"{8 * setup.reduce_bytes}-bit",
        "training.master_dtype": f"{8 * setup.master_bytes}-bit" if setup.master_bytes else "none",
        "training.recompute": work.recompute == "selective" or work.recomputed_counts,
        "training.fused_loss": setup.fused_loss,
        "training.dropout": setup.dropout,
        "training.sync_optimizer": job.sync_optimizer,
        "weights stored in FP8": work.stores_fp8_weights(job.framework),
        "pieces": job.shape.splits > 1 and ("balanced" if job.balanced_pieces else "equal"),
    }


def finished(
    result: Result,
    family: FrameworkFamily,
    written: Exported,
    read: Callable[[Imported], object],
    advice: Sequence[str] = (),
) -> Exported:
    """With warnings of how the launch differs. `read` imports it, so no key is lost unnamed."""
    job, work, warnings = result.job, result.workload, list(written.warnings)
    assert work
    devices = job.shape.ranks * work.rank_devices
    given: dict[str, Any] = {"cluster.accelerator": work.accelerator, "cluster.devices": devices}
    if family == "torch":  # whose files only name the model and the schedule's rows
        given["model"] = work.model
        given |= {"schedules": [{"rows": written.schedule_csv}]} if written.schedule_csv else {}
    read(imported := Imported(Path("the export"), "", given))
    if job.framework.family != family:
        warnings.append(
            f"the scenario is simulated for {job.framework.name}; to predict this launch, "
            f"add --set training.framework={family}"
        )
    if lost := different_keys(job, imported.scenario().jobs[0]):
        title = _LAUNCHERS[family]
        warnings.append(f"{title} {NO_SETTING} {', '.join(lost)}, so its step will differ")
    if job.what_if.model_dump(exclude_defaults=True):
        warnings.append("what_if describes the cluster and the data, and is not written")
    if result.fits is False:
        warnings.append(f"this layout is predicted not to fit on rank {result.fullest_rank}")
    environment = FRAMEWORKS[family].environment(job, in_effect(work))
    return replace(written, warnings=[*warnings, *advice], environment=environment)


def different_keys(meant: Job, launched: Job) -> list[str]:
    """Each with the value that was meant. Different keys may give one model."""
    ours, theirs = keys_of(meant), keys_of(launched)
    is_same_model = _described(meant) == _described(launched)
    return [
        f"{key}: {_shown(value)}"
        for key, value in ours.items()
        if value != theirs[key] and not (is_same_model and key.startswith("model."))
    ]


def _described(job: Job) -> list[object]:
    assert isinstance(job.work, Workload)
    return [getattr(job.work.model.spec, one.name) for one in fields(ModelSpec)]


def _shown(value: Any) -> str:
    if isinstance(value, Section):
        return json.dumps(value.model_dump(exclude_defaults=True)).replace('"', "")
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, tuple) else str(value)
