"""Fits and scores on runs whose truth is known, since the simulator itself measured them."""

import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pipesim
from pipesim.accuracy.calibration import belief_about, calibrate
from pipesim.accuracy.prediction import Prediction, predict, simulate_run
from pipesim.accuracy.ranges import coverage, factor_range, time_range
from pipesim.accuracy.runs import Measured, Run
from pipesim.accuracy.scores import overall, scores_by_source
from pipesim.accuracy.shipping import write_study
from pipesim.accuracy.stand_in import StandIn
from pipesim.accuracy.study import study
from tests.builders import only_result, small_model

LARGE = {"model.hidden": 4096, "cluster.devices": 16, "training.global_batch": 32}
LAYOUTS = [
    {"parallel.pp": 2},
    {"parallel.pp": 4, "parallel.tp": 2, "schedules": "interleaved"},
    {"parallel.pp": 1, "parallel.zero": 3, "training.micro_batch": 2},
    {"parallel.pp": 4, "training.seq_len": 4096, "schedules": "zb-v"},
]


def run_of(layout, truth=None, source="mine", **measured):
    (job,) = pipesim.load(small_model(LARGE | layout)).jobs
    if truth is not None:
        measured["step_time_s"] = only_result(small_model(LARGE | layout | truth)).step_time_s
    return Run("run", source, job, job.work, Measured.parse(measured), Path("runs.csv"))


@pytest.mark.parametrize("layout", [*LAYOUTS, {"training.sync_optimizer": False}])
def test_a_stand_in_follows_the_simulator_to_other_constants(layout):
    run = run_of(layout, {})
    stand_in = StandIn(run, simulate_run(run))
    belief = belief_about([stand_in])
    point = np.full(len(belief.constants), -0.1)
    simulated_s = predict(run, belief.job_at(run, point)).step_time_s
    assert simulated_s > 1.1 * run.measured.step_time_s
    assert stand_in.step_time_s(belief.values(point)) == pytest.approx(simulated_s, rel=0.01)


def test_three_runs_on_a_slow_cluster_predict_a_fourth():
    truth = {"cluster.accelerator.speed": 0.75, "cluster.accelerator.network_efficiency": 0.5}
    *own, unseen = (run_of(layout, truth) for layout in LAYOUTS)
    calibrated = calibrate(own)
    scenario = small_model(LARGE | LAYOUTS[-1] | {"calibration": calibrated.settings()})
    error = only_result(scenario).step_time_s / unseen.measured.step_time_s - 1
    assert abs(error) < abs(predict(unseen).time_error) / 3
    assert max(abs(prediction.time_error) for prediction in calibrated.after) < 0.03
    untouched = {"fp8_efficiency", "fragmentation", "tensor_overlap", "score_traffic"}
    assert not untouched & {constant.name for constant in calibrated.changes}


def test_one_odd_run_among_three_hardly_moves_a_fourth():
    usual, other, odd, unseen = (run_of(layout, {}) for layout in LAYOUTS)
    odd = run_of(LAYOUTS[2], step_time_s=1.6 * odd.measured.step_time_s)
    settings = calibrate([usual, other, odd]).settings()
    step_s = only_result(small_model(LARGE | LAYOUTS[-1] | {"calibration": settings})).step_time_s
    assert step_s == pytest.approx(unseen.measured.step_time_s, rel=0.15)


def test_runs_that_agree_with_the_profile_change_nothing():
    assert calibrate([run_of(LAYOUTS[0], {})]).changes == {}


def test_an_impossible_run_cannot_make_impossible_constants():
    calibrated = calibrate([run_of(LAYOUTS[0], step_time_s=1e-3)])
    result = only_result(small_model(LARGE | {"calibration": calibrated.settings()}))
    assert result.mfu < 1


def test_a_left_out_source_has_no_say_in_its_own_predictions(tmp_path):
    def found(speed):
        odd = [
            run_of(layout, {"cluster.accelerator.speed": speed}, "odd") for layout in LAYOUTS[:2]
        ]
        usual = run_of(LAYOUTS[2], {}, "usual", peak_memory_gib=5)
        return study([*odd, usual], lambda step: None, quick=True)

    slow, fast = found(0.8), found(1.1)
    assert slow.left_out[0].step_time_s == pytest.approx(fast.left_out[0].step_time_s, rel=2e-3)
    assert slow.left_out[2].step_time_s > 1.1 * fast.left_out[2].step_time_s

    shutil.copytree(Path(pipesim.__file__).parent / "data", tmp_path / "data")
    write_study(replace(slow, calibrated={"odd": [0.01]}), tmp_path / "data")
    written = tomllib.loads((tmp_path / "data/accelerators/h100.toml").read_text())
    (value,) = (v for c, v in slow.values.items() if c[1:3] == ("h100", "matmul_efficiency"))
    assert written["matmul_efficiency"]["value"] == pytest.approx(value, rel=1e-3)


def test_scores_weigh_sources_alike_and_price_a_wrong_choice():
    def prediction(layout, source, measured_s, predicted_s):
        return Prediction(
            run_of(layout, None, source, step_time_s=measured_s), predicted_s, 1, True
        )

    predictions = [
        prediction(LAYOUTS[0], "a", 10, 11),
        prediction(LAYOUTS[1], "a", 12, 10.8),
        prediction(LAYOUTS[0], "b", 10, 14),
        Prediction(run_of(LAYOUTS[0], None, "b", out_of_memory=True), 1, 1, True),
    ]
    scores = overall(scores_by_source(predictions).values())
    assert (scores.time_error, scores.time_bias) == pytest.approx((0.25, 0.2))
    assert (scores.choices, scores.choice_loss) == (1, pytest.approx(0.2))
    assert (scores.right_verdicts, scores.verdicts) == (1, 2)


def test_ranges_weigh_sources_alike_and_are_checked_on_others():
    errors = {"many": [0.0] * 100, "slow": [-0.2], "fast": [0.25]}
    assert factor_range(errors) == pytest.approx((0.8, 1.25))
    draws = np.random.default_rng(0).normal(0, 0.1, (300, 10))
    ranges = (time_range({source: [e] for source, e in enumerate(row[1:])}) for row in draws)
    inside = [
        low <= 1 / (1 + new) <= high for (low, high), new in zip(ranges, draws[:, 0], strict=True)
    ]
    assert np.mean(inside) == pytest.approx(0.8, abs=0.05)  # from nine sources, of a tenth
    predictions = [
        Prediction(run_of(LAYOUTS[0], None, source, step_time_s=10), seconds, 1, True)
        for source, seconds in {"fast": 8, "middle": 10.5, "slow": 12}.items()
    ]
    assert list(coverage(predictions).values()) == [False, True, False]
