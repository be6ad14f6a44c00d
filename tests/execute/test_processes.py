from dataclasses import replace

import pytest

import pipesim
from pipesim.execute import gradients
from pipesim.execute.timing import timed_twins
from pipesim.resolve import simulate_scenario
from pipesim.runtime.processes.launch import ProcessFailure
from pipesim.schedule.catalog import AUTO, FAMILIES
from pipesim.verification.checks import execute
from pipesim.verification.twin import twin_of

SCENARIO = """
parallel: {pp: 2}
training: {microbatches: 2}
costs: {forward: 1, backward_input: 1, backward_weight: 1}
schedules: [1f1b, zb-h1]
"""


def twins(schedules, microbatches, **parallel):
    dp = 4 // parallel["pp"] // parallel.get("tp", 1) // parallel.get("cp", 1)
    scenario = {
        "model": {"preset": "llama3-8b", "tied_embeddings": True},
        "cluster": {"accelerator": "h100", "devices": 4},
        "parallel": parallel,
        "training": {"seq_len": 128, "global_batch": dp * microbatches},
        "schedules": schedules,
    }
    results = simulate_scenario(pipesim.load(scenario), "fast")
    return [(f"{result.label} {parallel}", twin_of(result)) for result in results]


def test_four_processes_give_the_gradients_of_one():
    cases = twins([*FAMILIES, AUTO], 8, pp=4)
    for zero in (0, 1, 3):
        cases += twins("1f1b", 2, pp=2, zero=zero)
    for sequence_parallel in (False, True):
        cases += twins("zb-v", 2, pp=2, tp=2, sequence_parallel=sequence_parallel)
    cases += twins("1f1b", 2, pp=2, cp=2)
    assert {gradients.processes_of(twin) for _, twin in cases} == {4}
    checks = gradients.check_processes(cases)
    assert {c.label: c.one_process_error for c in checks} == {label: 0 for label, _ in cases}
    assert max(check.full_batch_error for check in checks) < 1e-12


def test_one_wrong_element_on_one_replica_fails_the_check():
    ((label, twin),) = twins("1f1b", 2, pp=2, zero=0)
    run = execute(twin)
    parts = [replace(run, reports={device: report}) for device, report in run.reports.items()]
    assert gradients._check(label, twin, parts).passed
    run.reports[run.grid.devices[-1]].gradients["norm.gamma"].array[0] *= 1 + 1e-6
    assert not gradients._check(label, twin, parts).passed


def test_execute_checks_measures_and_draws(cli, tmp_path, monkeypatch):
    (tmp_path / "two.yaml").write_text(SCENARIO)
    outcome = cli("execute", "two.yaml", "--measure", "--repeats", 1, "--json")
    document = outcome.json
    assert (outcome.code, document["processes"], document["task_times_from"]) == (0, 2, "zb-h1")
    assert all(result["timing"]["predicted_step_time_s"] > 0 for result in document["results"])
    picture = tmp_path / "reports/two-execute/measured.png"
    assert picture.read_bytes().startswith(b"\x89PNG")

    def dying(*_):
        raise ProcessFailure("process 1 died")

    monkeypatch.setattr(gradients, "run_processes", dying)
    failed = cli("execute", "two.yaml", "--json")
    assert (failed.code, failed.json["failure"]) == (1, "process 1 died")
    assert failed.json.keys() == document.keys()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--from", "gpipe"], "--from: 'gpipe' is not in the scenario"),
        (["--from", "1f1b"], "does not time weight gradients apart"),
        (["--set", "parallel.pp=65"], "parallel.pp: needs 65 processes"),
    ],
)
def test_execute_refuses_what_it_cannot_start(cli, tmp_path, options, words):
    (tmp_path / "two.yaml").write_text(SCENARIO)
    outcome = cli("execute", "two.yaml", *options)
    assert outcome.code == 2
    assert words in outcome.err


def test_a_timed_twin_has_one_device_on_each_rank():
    scenario = {
        "model": {"layers": 2, "hidden": 64, "heads": 4, "vocab": 64, "experts": 4, "top_k": 2},
        "cluster": {"accelerator": "h100", "devices": 8},
        "parallel": {"pp": 2, "cp": 2, "ep": 2, "etp": 2},
        "training": {"seq_len": 128, "global_batch": 4},
        "schedules": "1f1b",
    }
    (twin,) = timed_twins(simulate_scenario(pipesim.load(scenario), "fast"))
    assert execute(twin).grid == (2, 1, 1)


def test_a_hybrid_models_pattern_follows_the_timed_layers():
    scenario = {
        "model": {"layers": 4, "hidden": 1024, "heads": 4, "vocab": 64, "layer_pattern": "M*M*"},
        "cluster": {"accelerator": "h100", "devices": 2},
        "parallel": {"pp": 2},
        "training": {"seq_len": 128, "global_batch": 2},
        "schedules": ["1f1b", "interleaved"],
    }
    twins = timed_twins(simulate_scenario(pipesim.load(scenario), "fast"))
    assert [len(twin.network().layers) for twin in twins] == [4, 4]
