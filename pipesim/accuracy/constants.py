"""The constants that a fit may move, and jobs with other values for them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeVar

from pipesim.spec.job import Job, Workload
from pipesim.spec.profiles import Accelerator, Framework, Profile
from pipesim.spec.section import preset, preset_names

P = TypeVar("P", bound=Profile)
SPREAD_OF_RANGE = 0.25  # a stated range spans four standard deviations
MEMORY_CONSTANTS = frozenset(
    ("context_gib", "communicator_gib", "extra_saved_bytes", "workspace_gib", "fragmentation")
)


class Constant(NamedTuple):
    """A fit works on its logarithm, around `centre` with standard deviation `spread`."""

    folder: str  # accelerators or frameworks
    profile: str
    name: str
    centre: float
    spread: float
    low: float
    high: float


Values = Mapping[Constant, float]


def stated_constants() -> Iterator[Constant]:
    """Those of the shipped profiles, at their priors. A profile's heirs share them."""
    for kind in (Accelerator, Framework):
        for profile in preset_names(kind.preset_folder):
            for name, entry in preset(kind.preset_folder, profile).items():
                if isinstance(entry, dict):
                    spread = SPREAD_OF_RANGE * math.log(entry["high"] / entry["low"])
                    limits = entry["low"], entry["high"]
                    yield Constant(
                        kind.preset_folder, profile, name, entry["prior"], spread, *limits
                    )


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def applies(constant: Constant, profile: Profile, inherited: bool) -> bool:
    if constant.folder != profile.preset_folder:
        return False
    name = profile.name.lower()
    return constant.profile == (_owner(constant.folder, name, constant.name) if inherited else name)


@cache
def _owner(folder: str, profile: str, name: str) -> str:
    """The preset whose file states the constant."""
    own = preset(folder, profile) if profile in preset_names(folder) else {}
    return (
        _owner(folder, own["based_on"], name) if name not in own and "based_on" in own else profile
    )


def with_values(job: Job, values: Values) -> Job:
    """`values` must be of constants that apply to the job."""
    assert isinstance(job.work, Workload)

    def changed(profile: P) -> P:
        own = {c.name: value for c, value in values.items() if c.folder == profile.preset_folder}
        return profile.model_copy(update=own) if own else profile

    work = replace(job.work, accelerator=changed(job.work.accelerator))
    return replace(job, work=work, framework=changed(job.framework))
