"""What each framework can launch. `run` warns, `plan` drops and `export` refuses by these rules."""

from __future__ import annotations

from pipesim.frameworks.framework import Framework, Obstacle
from pipesim.frameworks.megatron import MEGATRONS
from pipesim.frameworks.mindspore import MindSpore
from pipesim.frameworks.torch import Torch
from pipesim.spec import profiles
from pipesim.spec.job import Job

FRAMEWORKS: dict[str, Framework] = {**MEGATRONS, "torch": Torch(), "mindspore": MindSpore()}


def framework_of(profile: profiles.Framework) -> Framework:
    named = FRAMEWORKS[profile.launch_rules or profile.family]
    return named if named.family == profile.family else FRAMEWORKS[profile.family]


def obstacles(job: Job) -> list[Obstacle]:
    """Why the job's own framework would not launch it."""
    return framework_of(job.framework).obstacles(job)
