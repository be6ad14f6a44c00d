from pathlib import Path

import pytest

from tests.builders import DATA

RUNS = """\
Our runs, March
id;model;cluster.accelerator;cluster.devices;parallel.pp;training.seq_len;training.global_batch;\
measured.step_time_s;measured.peak_memory_gib
=one;llama3-8b;h100;16;2;8192;64;4,25;
two;llama3-8b;h100;16;4;4096;64;2,45;38,5
"""


@pytest.fixture
def runs(cli):
    Path("runs.csv").write_text(RUNS)
    return "runs.csv"


def test_validate_reports_errors_and_draws_them(cli, runs):
    document = cli("validate", runs, "--json").json
    first, second = document["runs"]
    assert first["time_error"] == pytest.approx(first["step_time_s"] / 4.25 - 1)
    assert document["overall"]["memory_error"] == abs(second["memory_error"])
    assert Path("reports/validation/predicted-measured.png").read_bytes().startswith(b"\x89PNG")
    assert "\n'=one," in Path("reports/validation/validation.csv").read_text()


def test_a_calibration_says_what_it_changed_and_takes_effect(cli, runs):
    before = cli("validate", runs, "--json", "--no-report").json["overall"]
    outcome = cli("calibrate", runs, "-o", "mine.yaml")
    after = cli("validate", runs, "--json", "--no-report", "--calibration", "mine.yaml").json
    assert outcome.code == 0
    assert "matmul_efficiency" in outcome.out
    assert Path("mine.yaml").read_text().startswith("version: 2\n")
    assert after["overall"]["time_error"] < 0.02 < 0.1 < before["time_error"]


def test_calibrate_doubts_a_time_in_the_wrong_unit(cli, runs):
    Path(runs).write_text(RUNS.replace("4,25", "4250"))
    outcome = cli("calibrate", runs, "-o", "mine.yaml", "--json")
    assert "check the run's settings and units" in outcome.err
    assert outcome.json["changes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["calibrate", "runs.csv", "-o", "runs.csv"], "this command's input"),
        (["calibrate", "absent.csv", "-o", "mine.yaml"], "absent.csv: no such file"),
        (["calibrate", "runs.csv", "-o", "mine.yaml", "--set", "parallel.tp=3"], "line 3: "),
        (["validate", "runs.csv", "--calibration", "absent.yaml"], "absent.yaml: no such file"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(cli, runs, arguments, message):
    outcome = cli(*arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [(runs, RUNS)]


def test_a_megatron_log_is_a_run(cli):
    log = DATA / "imports" / "run.log"
    assert cli("calibrate", log, "-o", "mine.yaml").code == 2  # a log names no accelerator
    outcome = cli(
        "calibrate", log, "-o", "mine.yaml", "--set", "cluster.accelerator=h100", "--json"
    )
    (before,), (after,) = outcome.json["before"], outcome.json["after"]
    assert before["memory_kind"] == "allocated"
    assert abs(after["time_error"]) < 0.02 < abs(before["time_error"])
