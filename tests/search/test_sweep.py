import json
from pathlib import Path

import pytest

from pipesim import ScenarioError
from pipesim.errors import InputError
from pipesim.search import sweep as sweeping
from pipesim.search.sweep import parse_vary, sweep
from tests.builders import small_model

UNIT = {
    "parallel": {"pp": 4},
    "training": {"microbatches": 8},
    "costs": {"forward": 1, "backward_input": 1, "backward_weight": 1},
    "schedules": ["1f1b", "zb-v"],
}
GRID = {"parallel.pp": [2, 4], "training.microbatches": [4, 8, 16]}


@pytest.mark.parametrize("workers", [1, 2])
def test_rows_are_in_grid_order_and_follow_the_closed_form(workers):
    rows = sweep(UNIT, GRID, {"schedules": "1f1b"}, workers=workers).rows
    points = [(p, m) for p in (2, 4) for m in (4, 8, 16)]
    assert [(row["parallel.pp"], row["training.microbatches"]) for row in rows] == points
    expected = [(p - 1) / (m + p - 1) for p, m in points]
    assert [row["bubble_fraction"] for row in rows] == pytest.approx(expected)


def test_an_invalid_point_is_a_row_and_spares_other_schedules():
    vary = {"parallel.pp": [0, 4], "parallel.transfers": ["blocking"]}
    whole, good, own = sweep(UNIT, vary, workers=1).rows
    assert whole["error"].startswith("parallel.pp: expected") and whole["step_time_s"] is None
    assert (good["label"], good["step_time_s"], good["error"]) == ("1f1b", 33, None)
    assert own["label"] == "zb-v" and "no known order" in own["error"]


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"parallel.ppp": [1, 2]}, "unknown key; did you mean pp"),
        ({}, "nothing to vary"),
        ({"parallel.pp": 4}, "needs a list"),
        ({"parallel.pp": range(1, 1000), "costs.forward": range(1000)}, "past the limit"),
    ],
)
def test_a_grid_that_cannot_be_meant_is_refused(vary, message):
    with pytest.raises(ScenarioError, match=message):
        sweep(UNIT, vary)


def test_values_are_read_as_yaml():
    assert parse_vary(["A.b=1, 1e-3,h100", "c=[4,4],[5,3]"]) == {
        "a.b": [1, 0.001, "h100"],
        "c": [[4, 4], [5, 3]],
    }
    for bad in (["pp"], ["a=1", "A=2"], ["a=[1"]):
        with pytest.raises(InputError, match="--vary"):
            parse_vary(bad)


def test_an_interrupted_sweep_resumes_with_nothing_lost(tmp_path, monkeypatch):
    journal, whole = tmp_path / "rows.jsonl", sweep(UNIT, GRID, workers=1).rows

    def interrupt(done, total):
        if done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(UNIT, GRID, workers=1, journal=journal, progress=interrupt)
    with journal.open("a") as file:
        file.write('{"version": 1, "point": "cut sho')
    simulated, simulate = [], sweeping.simulate_job
    monkeypatch.setattr(sweeping, "simulate_job", lambda *a: simulated.append(a) or simulate(*a))
    assert sweep(UNIT, GRID, workers=1, journal=journal).rows == whole
    assert len(simulated) == 2 * 2
    assert sweep(UNIT, GRID, workers=1, journal=journal).resumed == 6
    assert sweep(UNIT, GRID, {"costs.forward": 2}, workers=1, journal=journal).resumed == 0


def test_an_edited_schedule_file_is_not_resumed_from(tmp_path):
    csv, journal = tmp_path / "mine.csv", tmp_path / "rows.jsonl"
    changes = {"schedules": {"csv": str(csv)}, "parallel.pp": 1, "training.microbatches": 2}
    for row, held in (("0F0,0B0,0F1,0B1", 1), ("0F0,0F1,0B0,0B1", 2)):
        csv.write_text(row)
        (found,) = sweep(UNIT, {"costs.forward": [1]}, changes, journal=journal).rows
        assert (found["label"], found["peak_in_flight"]) == ("mine", held)


def test_a_newer_journal_is_refused(tmp_path):
    (journal := tmp_path / "rows.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(InputError, match="newer pipesim"):
        sweep(UNIT, GRID, journal=journal)


def test_on_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        rows = sweep(UNIT, GRID, dask=cluster.scheduler_address).rows
        assert sum(worker.state.executed_count for worker in cluster.workers.values()) == 6
    assert rows == sweep(UNIT, GRID, workers=1).rows


def test_the_command_prints_json_and_writes_its_report(cli):
    Path("unit.yaml").write_text(
        json.dumps(UNIT | {"schedules": {"name": "1f1b", "label": "=1+1"}})
    )
    arguments = ("sweep", "unit.yaml", "--vary", "training.microbatches=.inf,4,8", "--workers", 1)
    outcome = cli(*arguments, "--json")
    assert outcome.code == 0 and "3 of 3 points" in outcome.err
    assert [row["step_time_s"] for row in outcome.json["rows"]] == [None, 21, 33]
    folder = Path("reports/unit-sweep")
    assert "'=1+1" in (folder / "sweep.csv").read_text() and list(folder.glob("*.png"))
    assert len((folder / "rows.jsonl").read_text().splitlines()) == 3
    assert "(1) training.microbatches: expected" in cli(*arguments, "--no-report").out


def test_rows_carry_jitter_and_what_the_framework_would_refuse():
    changes = {"schedules": "interleaved", "what_if.jitter": {"spread": 0.2, "samples": 20}}
    taken, refused = sweep(UNIT, {"training.microbatches": [8, 9]}, changes, workers=1).rows
    assert taken["step_time_s"] < taken["jitter_median_s"] < taken["jitter_p99_s"]
    assert taken["warning"] is None and "last group" in refused["warning"]


def test_a_schedule_keeps_its_label_where_another_cannot_run():
    vary = {"parallel.pp": [3, 4]}
    for schedules in (["seq1f1b", {"name": "seq1f1b", "chunks": 2}], "1f1b, dualpipe"):
        rows = sweep(UNIT, vary, {"schedules": schedules}, workers=1).rows
        assert [row["label"] for row in rows[:2]] == [row["label"] for row in rows[2:]]
        assert [bool(row["error"]) for row in rows] == [False, True, False, False]


def test_a_crash_corrects_every_point_and_what_is_not_modelled_is_said():
    crashed = small_model({"measured.out_of_memory": True, "not_modelled": ["a vision tower"]})
    rows = sweep(crashed, {"training.seq_len": [4096, 2048, 1024]}, workers=1).rows
    assert [row["fits"] for row in rows] == [False, False, True]
    assert {row["warning"] for row in rows} == {"not modelled: a vision tower"}
