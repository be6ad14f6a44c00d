import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

import pipesim
from pipesim.cli.commands import run
from pipesim.report import findings
from pipesim.report.pictures import style
from pipesim.runtime.weights import Weight

SCENARIO = """
name: ../../outside
parallel: {pp: 2}
training: {microbatches: 3}
costs: {forward: 1, backward_input: 1, backward_weight: 1}
schedules: [{name: 1f1b, label: "=1+1"}, {name: gpipe, label: "../[red]x"}]
"""
QUICK = ("--no-verify", "--no-report")


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "small.yaml").write_text(SCENARIO)
    return tmp_path / "small.yaml"


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_the_life_of_a_report_folder(cli, scenario, tmp_path, monkeypatch):
    first = cli("run", scenario, "--json")
    report = contents("reports/outside")
    assert first.code == 0
    assert {file.name for file in tmp_path.iterdir()} == {"small.yaml", "reports"}
    assert set(report) == {
        *("report.html", "results.csv", "results.json", "explanation.json"),
        ".pipesim-report.json",
        *("bubble.png", "memory.png", "time-memory.png", "timeline-1-1.png", "timeline-red-x.png"),
    }
    assert json.loads(report["results.json"]) == first.json
    assert all(result["verification"]["passed"] for result in first.json["results"])
    rows = list(csv.DictReader(report["results.csv"].decode().splitlines()))
    assert [(row["label"], row["step_time_s"]) for row in rows] == [
        ("'=1+1", "12.0"),
        ("../[red]x", "12.0"),
    ]

    assert cli("run", scenario, "--set", "parallel.pp=0").code == 2
    assert contents("reports/outside") == report

    again = [sys.executable, "-m", "pipesim", "run", scenario, "--out", tmp_path / "again"]
    subprocess.run(again, check=True, capture_output=True, cwd=Path(pipesim.__file__).parents[1])
    assert contents("again") == report

    monkeypatch.setattr(style, "png", lambda figure: report["bubble.png"])  # quicker than drawing
    cli("run", scenario, "--set", "schedules=zb-h1", "--no-verify")
    timelines = [name for name in contents("reports/outside") if name.startswith("timeline")]
    assert timelines == ["timeline-zb-h1.png"]


def test_json_is_that_of_the_library_and_writes_nothing(cli, scenario):
    document = cli("run", scenario, "--json", *QUICK).json
    assert document == pipesim.simulate(scenario).to_dict()
    assert not Path("reports").exists()
    explained = cli("run", scenario, "--json", "--explain", *QUICK).json
    assert explained.pop("explanation")["time_parts_s"]["=1+1"]["fill_and_drain"] == 3
    assert explained == document


def test_wrong_gradients_are_the_verdict_and_exit_1(cli, scenario, monkeypatch):
    right = Weight.accumulate
    monkeypatch.setattr(Weight, "accumulate", lambda weight, user, g: right(weight, user, 2 * g))
    outcome = cli("run", scenario, "--no-report")
    assert outcome.code == 1 and "Verification failed for =1+1 and ../[red]x" in outcome.out
    assert outcome.out.count("WRONG") == 2 and "Every schedule gives" not in outcome.out


def test_gradients_without_any_error_are_called_equal(cli, scenario):
    outcome = cli("run", scenario, "--no-report", "--set", "training.microbatches=1")
    assert "unsplit batch, bit for bit." in outcome.out


def test_warnings_go_to_standard_error(cli, scenario):
    too_few = ("--set", "training.framework=torch", "--set", "training.microbatches=1")
    outcome = cli("run", scenario, "--json", *too_few, *QUICK)
    assert outcome.code == 0 and outcome.json["results"][0]["warnings"][0] in outcome.err


def test_the_main_job_reads_at_80_columns(cli, monkeypatch):
    monkeypatch.setattr(findings.Findings, "advice", ())
    narrow = Console(width=80, force_terminal=True, color_system=None, markup=False)
    monkeypatch.setattr(run, "console", lambda: narrow)
    lines = cli("run", "llama8", "--set", "schedules=[gpipe, 1f1b]", *QUICK).out.splitlines()
    assert max(len(line) for line in lines if "--set" not in line) <= 80
    (gpipe,) = (line.split() for line in lines if line.startswith("gpipe "))
    assert gpipe[-3:] == ["GiB", "7", "no"]
    assert any("The output head overloads the last rank" in line for line in lines)


def test_a_run_without_a_report_imports_nothing_that_draws(scenario):
    command = [sys.executable, "-X", "importtime", "-m", "pipesim", "run", scenario, *QUICK]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(pipesim.__file__).parents[1]
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "simpy" in imported
    assert not imported & {"pandas", "matplotlib", "jinja2"}
