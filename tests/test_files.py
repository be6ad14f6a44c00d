import os
from pathlib import Path

import pytest

import pipesim
from pipesim.errors import InputError
from pipesim.files import read_text, sealed, staged_folder, write_text
from pipesim.formats.examples import examples_folder
from pipesim.formats.imports import import_text
from pipesim.formats.scenario_yaml import load_scenario
from pipesim.report.folder import RECORD


def test_a_failure_leaves_the_earlier_files_whole(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path) as draft:
        (draft / "a.txt").write_text("new")
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.txt": "old"}


def test_success_replaces_its_own_files_and_keeps_the_users(tmp_path):
    for name in ("a.txt", "mine.txt"):
        (tmp_path / name).write_text("old")
    with staged_folder(tmp_path) as draft:
        (draft / "a.txt").write_text("new")
    files = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert files == {"a.txt": "new", "mine.txt": "old"}


def test_a_place_that_cannot_be_written_is_bad_input(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(InputError, match="cannot be written"):
        write_text(tmp_path / "file" / "below.txt", "text")


def test_a_binary_file_is_refused(tmp_path):
    (tmp_path / "image").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\r")
    with pytest.raises(InputError, match="not a text file"):
        read_text(tmp_path / "image")


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_text_reads_alike_in_every_usual_encoding(tmp_path, encoding):
    text = "name: café – first\xa0trial\nmodel: llama3-8b\n"
    (tmp_path / "a").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "a") == text


DIRECT = "parallel: {pp: 2}\ntraining: {microbatches: 2}\n"
DIRECT += "costs: {forward: 1, backward_input: 1, backward_weight: 1}\n"
SMALL = """\
model: {layers: 4, hidden: 256, heads: 4, vocab: 1024}
cluster: {accelerator: h100, devices: 2}
parallel: {pp: 2}
training: {seq_len: 128, global_batch: 4, framework: torch}
"""
RUNS = "model,cluster.accelerator,cluster.devices,parallel.pp,training.seq_len,"
RUNS += "training.global_batch,measured.step_time_s\nllama3-8b,h100,8,2,1024,8,1\n"
ORDER = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n"
CONFIG = (Path(__file__).parent / "data/imports/config.json").read_text()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"validation.csv": RUNS}, "validate validation.csv --out ."),
        ({"runs.csv": RUNS}, "calibrate runs.csv -o ./runs.csv"),
        ({"results.csv": "mine,1\n"}, "run direct.yaml --out ."),
        ({"report.html": "<p>mine"}, "run direct.yaml --out ."),
        ({"timeline-1f1b.png": "mine"}, "run direct.yaml --out ."),
        ({"plans.json": "{}"}, "plan small.yaml --out ."),
        ({"rows.jsonl": '{"a": 1}\n'}, "sweep direct.yaml --vary parallel.pp=1,2 --out ."),
        (
            {"a.csv": ORDER},
            "export direct.yaml --set schedules={csv:\ta.csv} --to graphml -o a.csv",
        ),
        ({"c.json": CONFIG}, "export small.yaml --set model=c.json --to graphml -o c.json"),
        ({"c.json": CONFIG}, "plan small.yaml --set model=c.json -o c.json"),
        (
            {"k.yaml": "version: 1"},
            "export small.yaml --set calibration=k.yaml --to graphml -o k.yaml",
        ),
        ({"config.json": CONFIG}, "import . -o config.json"),
        (
            {"b.sh": "A=2", "a.sh": ". b.sh; run --num-layers $A --seq-length 8"},
            "import a.sh -o b.sh",
        ),
    ],
)
def test_no_command_replaces_its_input_or_a_file_of_the_users(cli, tmp_path, files, command):
    for name, text in (files | {"direct.yaml": DIRECT, "small.yaml": SMALL}).items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    outcome = cli(*command.split(" "))
    assert outcome.code == 2 and "would be replaced" in outcome.err
    assert next(iter(files)) in outcome.err and contents(tmp_path) == before


def test_an_export_replaces_its_own_schedule_file_and_not_the_users(cli, tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL)
    export = ("export", "small.yaml", "--to", "torchtitan", "-o", "job.toml", "--set")
    for name in ("zb-h1", "zb-h2"):
        assert cli(*export, f"schedules={name}", "--set", "model=llama3-8b").code == 0
    (tmp_path / "job.schedule.csv").write_text(ORDER)
    before = contents(tmp_path)
    outcome = cli(*export, "schedules=zb-h1", "--set", "model=llama3-8b")
    assert outcome.code == 2 and "job.schedule.csv" in outcome.err and contents(tmp_path) == before


def test_a_report_replaces_an_earlier_one_until_the_user_edits_it(cli, tmp_path):
    (tmp_path / "runs.csv").write_text(RUNS)
    command, table = ("validate", "runs.csv", "--out", "out"), tmp_path / "out" / "validation.csv"
    assert cli(*command).code == 0
    (tmp_path / "out" / RECORD).unlink()  # the first release kept none
    table.chmod(0o600)
    assert cli(*command).code == 0 and table.stat().st_mode & 0o777 == 0o600
    table.write_text(table.read_text() + "my remark\n")
    assert cli(*command).code == 2 and table.read_text().endswith("my remark\n")


def test_a_replaced_file_keeps_its_mode(tmp_path):
    (file := tmp_path / "private").touch(0o600)
    write_text(file, "new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)


def test_sealed_code_reaches_only_the_packaged_files(tmp_path):
    (tmp_path / "config.json").write_text(CONFIG)
    (tmp_path / "sizes.sh").write_text("LAYERS=4")
    script = f"source {tmp_path}/sizes.sh\nrun --num-layers $LAYERS --hidden-size 256"
    assert "model.layers" in import_text(script).missing
    with sealed():
        assert pipesim.load("llama8").jobs
        outside = examples_folder() / ".." / "README.md"
        for key, path in (("model", tmp_path / "config.json"), ("calibration", outside)):
            with pytest.raises(InputError, match="cannot be read here"):
                load_scenario("llama8", {key: str(path)})
        with pytest.raises(InputError, match="cannot be written here"):
            write_text(tmp_path / "new", "text")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_full_or_closed_standard_output_is_one_error(cli, monkeypatch, is_closed):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", None if is_closed else full)
        outcome = cli("init", "-")
    assert outcome.code == 2 and outcome.err.startswith("error: standard output: cannot be written")
