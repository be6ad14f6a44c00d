"""Profiles moved toward a user's own runs, and left alone where those runs say nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.accuracy.constants import SPREAD_OF_RANGE, Constant, rounded
from pipesim.accuracy.fit import Belief, measurements_of, settle
from pipesim.accuracy.prediction import Prediction, predict, simulate_run
from pipesim.accuracy.runs import Run
from pipesim.accuracy.stand_in import StandIn
from pipesim.errors import InputError
from pipesim.spec.profiles import CALIBRATION_VERSION, Profile

MAX_RUNS = 200
SPEED_SPREAD = 0.1  # between clusters of one device; about that between the published sources
SPEED_RANGE = (0.1, 1.5)
RANGE_WIDENING = 2  # a real cluster may be further from the usual than a shipped profile may
NOISE = 0.015  # of runs that are all off by one factor
SCATTER_SHARE = 0.85  # of the standard error of their factors, which adds to the noise
RUNS_PER_SOURCE = 10
SMALLEST_CHANGE = 0.002
ROUNDS = 3


@dataclass(frozen=True)
class Calibrated:
    changes: dict[Constant, float]  # the constant's `centre` is what it was
    before: list[Prediction]
    after: list[Prediction]

    def settings(self) -> dict[str, Any]:
        """What the file holds. Profiles that did not change are named too, as those it is for."""
        document: dict[str, Any] = {"version": CALIBRATION_VERSION, "runs": len(self.before)}
        for profile in _profiles([prediction.run for prediction in self.before]):
            document.setdefault(profile.preset_folder, {})[profile.name.lower()] = {}
        for constant, value in self.changes.items():
            document[constant.folder][constant.profile][constant.name] = value
        return document


def calibrate(runs: Sequence[Run]) -> Calibrated:
    runs = _usable(runs)
    stand_ins, before = [], []
    for run in runs:
        result = simulate_run(run)
        stand_ins.append(StandIn(run, result))
        before.append(Prediction.of(run, result))
    belief = belief_about(stand_ins)
    point = settle(
        belief, measurements_of(belief, stand_ins), np.zeros(len(belief.constants)), ROUNDS
    )
    # Other constants may make another path the critical one.
    stand_ins = [StandIn(run, simulate_run(run, belief.job_at(run, point))) for run in runs]
    point = settle(belief, measurements_of(belief, stand_ins), point, rounds=1)
    point[np.abs(point) < SMALLEST_CHANGE] = 0
    moved = zip(belief.values(point).items(), point, strict=True)
    changes = {constant: rounded(value) for (constant, value), shift in moved if shift}
    return Calibrated(changes, before, [predict(run, belief.job_at(run, point)) for run in runs])


def belief_about(stand_ins: Sequence[StandIn]) -> Belief:
    """A few runs that disagree mostly differ in what no key says, so they are trusted less."""
    profiles = _profiles([stand_in.run for stand_in in stand_ins])
    constants = tuple(c for profile in profiles for c in _constants(profile))
    errors = [
        math.log(stand_in.step_time_s({}) / measured_s)
        for stand_in in stand_ins
        if (measured_s := stand_in.run.measured.step_time_s)
    ] or [0.0]
    noise = math.hypot(NOISE, SCATTER_SHARE * float(np.std(errors)) / math.sqrt(len(errors)))
    return Belief(
        constants, kinship=0.5, inherited=False, noise=noise, runs_per_source=RUNS_PER_SOURCE
    )


def _usable(runs: Sequence[Run]) -> list[Run]:
    usable = [run for run in runs if run.measured.step_time_s or run.measured.peak_memory_gib]
    if not usable:
        problem = "no run has a time or a memory figure; add one, for example 4.2"
        raise InputError(problem, key="measured.step_time_s", file=runs[0].file)
    if len(usable) > MAX_RUNS:
        problem = f"{len(usable)} runs are past the limit of {MAX_RUNS}; keep the most typical"
        raise InputError(problem, file=runs[0].file)
    for run in usable:
        if run.work.accelerator.calibrated_on_runs:
            problem = "calibrating starts from the shipped profiles; remove it"
            raise InputError(problem, key="calibration", file=run.file, line=run.line)
    return usable


def _profiles(runs: Sequence[Run]) -> list[Profile]:
    first: dict[tuple[str, str], Profile] = {}
    for run in runs:
        for profile in (run.work.accelerator, run.job.framework):
            first.setdefault((profile.preset_folder, profile.name.lower()), profile)
    return list(first.values())


def _constants(profile: Profile) -> Iterator[Constant]:
    stated = profile.stated_settings()
    for name in profile.constant_names():
        if not (value := getattr(profile, name)):
            continue
        entry = stated.get(name)
        low, high = (
            (entry["low"], entry["high"]) if isinstance(entry, dict) else (value / 1.4, value * 1.4)
        )
        spread = SPREAD_OF_RANGE * math.log(high / low)
        low, high = (
            low / RANGE_WIDENING,
            high * (1 if name.endswith("efficiency") else RANGE_WIDENING),
        )
        if name == "speed":
            spread, (low, high) = SPEED_SPREAD, SPEED_RANGE
        least, most = profile.limits_of(name)
        low, high = max(min(low, value / 2), least), min(max(high, value), most)
        yield Constant(profile.preset_folder, profile.name.lower(), name, value, spread, low, high)
