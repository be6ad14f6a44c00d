"""The most probable constants, given their priors and some measured runs.

Gauss-Newton on logarithms, inside each constant's range. Errors count by their absolute size, so
one odd run cannot drag a constant, and the runs of one source share a fixed weight.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipesim.accuracy.constants import MEMORY_CONSTANTS, Constant, Values, applies, with_values
from pipesim.accuracy.runs import Run
from pipesim.accuracy.stand_in import StandIn
from pipesim.sim.durations import Floats
from pipesim.spec.job import Job

_NUDGE = 0.03  # of a logarithm, for slopes
_REWEIGHTINGS = 8
# A run that ran bounds the memory from above, and one that crashed from below. Further from the
# limit a bound either holds anyway, or the table lacks a setting.
_TELLING_FULLNESS = (0.96, 1.03)
_BOUND_MARGIN = 0.01
_BOUND_WEIGHT = 5


class Belief(NamedTuple):
    """What a fit assumes before it sees the runs."""

    constants: tuple[Constant, ...]
    kinship: float  # correlation of one constant of time between profiles
    inherited: bool  # a constant also reaches the profiles that are based on its own
    noise: float  # of the logarithm of one measurement
    runs_per_source: float  # as how many independent runs a source counts, at most

    def values(self, point: Floats) -> dict[Constant, float]:
        """A point holds the logarithm of each constant over its centre."""
        factors = np.exp(point).tolist()
        return {
            c: min(max(c.centre * factor, c.low), c.high)
            for c, factor in zip(self.constants, factors, strict=True)
        }

    def job_at(self, run: Run, point: Floats) -> Job:
        values, own = self.values(point), (self.constants[n] for n in self.columns_of(run))
        return with_values(run.job, {constant: values[constant] for constant in own})

    def columns_of(self, run: Run) -> list[int]:
        profiles = run.work.accelerator, run.job.framework
        return [
            number
            for number, constant in enumerate(self.constants)
            if any(applies(constant, profile, self.inherited) for profile in profiles)
        ]


@dataclass(frozen=True, eq=False)
class Measurement:
    """A run's step time, its memory, or without a figure whether it had room."""

    stand_in: StandIn
    is_memory: bool
    measured: float | None
    columns: list[int]  # the constants that it depends on

    def own(self, belief: Belief, values: Values) -> dict[Constant, float]:
        return {belief.constants[n]: values[belief.constants[n]] for n in self.columns}

    def error(self, belief: Belief, values: Values) -> float:
        if self.measured is None:
            excess = math.log(self.stand_in.fullness(self.own(belief, values)))
            if self.stand_in.run.measured.out_of_memory:
                return _BOUND_WEIGHT * min(0.0, excess - _BOUND_MARGIN)
            return _BOUND_WEIGHT * max(0.0, excess + _BOUND_MARGIN)
        predict = self.stand_in.memory_gib if self.is_memory else self.stand_in.step_time_s
        return math.log(predict(self.own(belief, values)) / self.measured)


def measurements_of(
    belief: Belief, stand_ins: Sequence[StandIn], bounds: bool = False
) -> list[Measurement]:
    found = []
    for stand_in in stand_ins:
        measured, columns = stand_in.run.measured, belief.columns_of(stand_in.run)
        for is_memory, value in ((False, measured.step_time_s), (True, measured.peak_memory_gib)):
            own = [
                n for n in columns if (belief.constants[n].name in MEMORY_CONSTANTS) == is_memory
            ]
            low, high = _TELLING_FULLNESS
            if value or (bounds and is_memory and low < stand_in.fullness({}) < high):
                found.append(Measurement(stand_in, is_memory, value, own))
    return found


def settle(
    belief: Belief, measurements: Sequence[Measurement], point: Floats, rounds: int
) -> Floats:
    for _ in range(rounds):
        errors, slopes = (at(belief, measurements, point) for at in (errors_at, slopes_at))
        point = improve(belief, measurements, point, errors, slopes)
    return point


def errors_at(belief: Belief, measurements: Sequence[Measurement], point: Floats) -> Floats:
    values = belief.values(point)
    return np.array([measurement.error(belief, values) for measurement in measurements])


def slopes_at(belief: Belief, measurements: Sequence[Measurement], point: Floats) -> Floats:
    """How each error changes with each constant, by a nudge downwards, which is always valid."""
    values = belief.values(point)
    slopes = np.zeros((len(measurements), len(point)))
    for row, measurement in enumerate(measurements):
        error, own = measurement.error(belief, values), measurement.own(belief, values)
        for column in measurement.columns:
            constant = belief.constants[column]
            nudged = own | {constant: own[constant] * math.exp(-_NUDGE)}
            slopes[row, column] = (error - measurement.error(belief, nudged)) / _NUDGE
    return slopes


def improve(
    belief: Belief,
    measurements: Sequence[Measurement],
    point: Floats,
    errors: Floats,
    slopes: Floats,
) -> Floats:
    """The best point if the errors were linear, by reweighted least squares."""
    from scipy.linalg import cholesky, solve_triangular
    from scipy.optimize import lsq_linear

    groups = [(m.stand_in.run.source, m.is_memory) for m in measurements]
    sizes = Counter(groups)
    shares = np.array([min(1, belief.runs_per_source / sizes[group]) for group in groups])
    precision, target = _prior_precision(belief), slopes @ point - errors
    lows, highs = np.log([[c.low / c.centre, c.high / c.centre] for c in belief.constants]).T
    weights = shares
    for _ in range(_REWEIGHTINGS):
        weighted = slopes.T * weights / belief.noise**2
        root = cholesky(weighted @ slopes + precision)  # a square system is quicker to solve
        wanted = solve_triangular(root, weighted @ target, trans="T")
        point = lsq_linear(root, wanted, (lows, highs), method="bvls").x
        weights = shares / np.hypot(1, (slopes @ point - target) / belief.noise)
    return point


def _prior_precision(belief: Belief) -> Floats:
    names = np.array([constant.name for constant in belief.constants])
    spreads = np.array([constant.spread for constant in belief.constants])
    # Memory is mostly known from bounds, which say little about another profile.
    is_kin = (names[:, None] == names) & ~np.isin(names, list(MEMORY_CONSTANTS))
    correlation = belief.kinship * is_kin
    np.fill_diagonal(correlation, 1)
    precision: Floats = np.linalg.inv(correlation) / np.outer(spreads, spreads)
    return precision
