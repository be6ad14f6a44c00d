"""The fit of the shipped profiles to the published runs, and how it does on unseen sources."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipesim.accuracy import calibration
from pipesim.accuracy.constants import Constant, stated_constants
from pipesim.accuracy.fit import (
    Belief,
    Measurement,
    errors_at,
    improve,
    measurements_of,
    settle,
    slopes_at,
)
from pipesim.accuracy.prediction import Prediction, predict, simulate_run
from pipesim.accuracy.published import ONLY_CHECKED
from pipesim.accuracy.ranges import Errors
from pipesim.accuracy.runs import Run
from pipesim.accuracy.scores import grouped
from pipesim.accuracy.stand_in import StandIn
from pipesim.sim.durations import Floats

KINSHIP = 0.25
NOISE = 0.02
RUNS_PER_SOURCE = 2.5  # runs on one cluster and one software release share most of their error
FOLD_ROUNDS = 3
CALIBRATION_RUNS = 3
CALIBRATION_DRAWS = 5


@dataclass(frozen=True)
class Study:
    values: dict[Constant, float]  # fitted to every source
    fitted: list[Prediction]
    left_out: list[Prediction]  # each with constants fitted to the other sources
    calibrated: Errors  # of a left-out source's other step times, after calibrating on a few


def study(runs: Sequence[Run], report: Callable[[str], None], quick: bool = False) -> Study:
    """It starts from the priors, so the values now in use have no say."""
    belief = Belief(tuple(stated_constants()), KINSHIP, True, NOISE, RUNS_PER_SOURCE)
    point = np.zeros(len(belief.constants))
    for exact in (False, not quick):
        report("fitting to all sources")
        stand_ins = [
            StandIn(run, simulate_run(run, belief.job_at(run, point), quick=not exact))
            for run in runs
            if run.id not in ONLY_CHECKED
        ]
        measurements = measurements_of(belief, stand_ins, bounds=True)
        point = settle(belief, measurements, point, rounds=1)
    slopes = slopes_at(belief, measurements, point)
    point = _refit(belief, measurements, point, slopes)
    left_out, calibrated = [], {}
    for source, own in grouped(runs, lambda run: run.source).items():
        report(f"leaving out {source}")
        others = [m.stand_in.run.source != source for m in measurements]
        kept = [m for m, is_kept in zip(measurements, others, strict=True) if is_kept]
        fold = _refit(belief, kept, point, slopes[others])
        unseen = []
        for run in own:
            result = simulate_run(run, belief.job_at(run, fold), quick)
            left_out.append(Prediction.of(run, result))
            if run.measured.step_time_s:
                unseen.append(
                    StandIn(replace(run, job=result.job, work=result.workload or run.work), result)
                )
        calibrated[source] = list(_calibrated_errors(unseen))
    fitted = [predict(run, belief.job_at(run, point), quick) for run in runs]
    return Study(belief.values(point), fitted, left_out, calibrated)


def _refit(
    belief: Belief, measurements: list[Measurement], point: Floats, slopes: Floats
) -> Floats:
    """With slopes that are kept, since they cost the most and depend on no measurement."""
    for _ in range(FOLD_ROUNDS):
        point = improve(belief, measurements, point, errors_at(belief, measurements, point), slopes)
    return point


def _calibrated_errors(stand_ins: list[StandIn]) -> Iterator[float]:
    draws = random.Random(0)
    for _ in range(CALIBRATION_DRAWS if len(stand_ins) > CALIBRATION_RUNS else 0):
        chosen = draws.sample(stand_ins, CALIBRATION_RUNS)
        belief = calibration.belief_about(chosen)
        start = np.zeros(len(belief.constants))
        point = settle(belief, measurements_of(belief, chosen), start, calibration.ROUNDS)
        rest = measurements_of(belief, [other for other in stand_ins if other not in chosen])
        yield from np.expm1(errors_at(belief, [m for m in rest if not m.is_memory], point)).tolist()
