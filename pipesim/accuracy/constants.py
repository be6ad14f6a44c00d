"""The constants that a fit may move, and jobs with other values for them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeVar

from pipesim.spec.job import Job, Workload
from pipesim.spec.profiles import KERNELS, Accelerator, Framework, Profile
from pipesim.spec.section import preset, preset_names

P = TypeVar("P", bound=Profile)
SPREAD_OF_RANGE = 0.25  # a stated range spans four standard deviations
MEMORY_CONSTANTS = frozenset(
    ("context_gib", "communicator_gib", "extra_saved_bytes", "workspace_gib", "fragmentation")
)


class Constant(NamedTuple):
    """A fit works on its logarithm, around `centre` with standard deviation `spread`."""

    folder: str  # accelerators, frameworks or kernels
    profile: str
    name: str
    centre: float
    spread: float
    low: float
    high: float

    def is_of(self, profile: Profile) -> bool:
        """Those of kernels are held by frameworks."""
        return (self.folder == Accelerator.preset_folder) == isinstance(profile, Accelerator)


Values = Mapping[Constant, float]


def stated_constants() -> Iterator[Constant]:
    """Those of the shipped profiles, at their priors. A profile's heirs share them."""
    folders = Accelerator.preset_folder, Framework.preset_folder, KERNELS[0]
    for folder, profile in [(each, name) for each in folders for name in preset_names(each)]:
        for name, entry in preset(folder, profile).items():
            if isinstance(entry, dict):
                spread = SPREAD_OF_RANGE * math.log(entry["high"] / entry["low"])
                limits = entry["low"], entry["high"]
                yield Constant(folder, profile, name, entry["prior"], spread, *limits)


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def applies(constant: Constant, profile: Profile, inherited: bool) -> bool:
    if not constant.is_of(profile):
        return False
    own = profile.preset_folder, profile.name.lower()
    return constant[:2] == (_owner(*own, constant.name) if inherited else own)


@cache
def _owner(folder: str, profile: str, name: str) -> tuple[str, str]:
    """The folder and the preset whose file states the constant."""
    own = preset(folder, profile) if profile in preset_names(folder) else {}
    if name in own:
        return folder, profile
    return _owner(folder, own["based_on"], name) if "based_on" in own else KERNELS


def with_values(job: Job, values: Values) -> Job:
    """`values` must be of constants that apply to the job."""
    assert isinstance(job.work, Workload)

    def changed(profile: P) -> P:
        own = {c.name: value for c, value in values.items() if c.is_of(profile)}
        return profile.model_copy(update=own) if own else profile

    work = replace(job.work, accelerator=changed(job.work.accelerator))
    return replace(job, work=work, framework=changed(job.framework))
