from dataclasses import replace

import numpy as np
import pytest

import pipesim
from pipesim.resolve import simulate_scenario
from pipesim.verification.checks import execute, relative_errors
from pipesim.verification.precision import precision_report
from pipesim.verification.twin import twin_of

ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
SCENARIO = "{parallel: {pp: 1}, costs: {forward: 1, backward_input: 1, backward_weight: 1}}"


def result_with(microbatches):
    settings = {
        "parallel": {"pp": 1},
        "training": {"microbatches": microbatches},
        "costs": {"forward": 1, "backward_input": 1, "backward_weight": 1},
        "schedules": "1f1b",
    }
    return simulate_scenario(pipesim.load(settings), "fast")[0]


@pytest.mark.parametrize("microbatches", [4, 64])
def test_accumulation_error_is_a_random_walk_of_each_formats_roundoff(microbatches):
    report = precision_report(result_with(microbatches))
    for name, roundoff in ROUNDOFF.items():
        assert 0.15 < report.accumulation[name].typical / roundoff / microbatches**0.5 < 1
        assert roundoff / 2 < report.computation[name].typical < 20 * roundoff
    assert report.lost_microbatch.typical > 3 * report.accumulation["bfloat16"].typical


def test_it_is_the_error_of_a_real_step_with_a_bfloat16_accumulator():
    result = result_with(32)
    twin = twin_of(result)
    rounded = execute(replace(twin, dtype=np.float32), gradient_dtype="bf16").gradients
    errors = relative_errors(rounded, execute(twin).gradients)
    reported = precision_report(result).accumulation["bfloat16"]
    assert reported.typical == pytest.approx(np.median([*errors.values()]), rel=0.4)


def test_verify_shows_it_for_the_scenarios_microbatches(cli, tmp_path):
    (tmp_path / "run.yaml").write_text(SCENARIO)
    command = ("verify", "run.yaml", "--set", "training.microbatches=3", "--precision")
    report = cli(*command, "--json").json["precision"]
    assert (report["microbatches"], list(report["accumulation"])) == (3, list(ROUNDOFF))
    assert f"{report['accumulation']['bfloat16']['largest']:.1e}" in cli(*command).out
