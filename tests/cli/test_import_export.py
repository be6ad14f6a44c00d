from pathlib import Path

import pytest

import pipesim
from pipesim.formats.examples import example_files

DATA = Path(__file__).parent.parent / "data" / "imports"
H100 = ("--set", "cluster.accelerator=h100")


def test_a_script_goes_in_and_a_better_split_comes_out(cli):
    assert cli("import", DATA / "launch.sh", *H100, "-o", "job.yaml").code == 0
    assert cli("plan", "job.yaml", "-o", "best.yaml", "--no-report").code == 0
    flags = cli("export", "best.yaml", "--to", "megatron").out
    assert "--pipeline-model-parallel-layout '" in flags
    Path("flags.txt").write_text(flags)
    cli("import", "flags.txt", *H100, "--set", "cluster.devices=64", "-o", "again.yaml")
    before, best, again = (
        pipesim.simulate(f"{name}.yaml", "fast").to_dict()["results"][0]["step_time_s"]
        for name in ("job", "best", "again")
    )
    assert again == best < 0.95 * before


def test_a_missing_key_is_an_error_and_nothing_is_written(cli):
    outcome = cli("import", DATA / "launch.sh", "-o", "job.yaml")
    assert (outcome.code, outcome.out, Path("job.yaml").exists()) == (2, "", False)
    assert "--set cluster.accelerator=NAME" in outcome.err


def test_a_partial_import_runs_once_the_key_is_supplied(cli):
    assert cli("import", DATA / "launch.sh", "--partial", "-o", "job.yaml").code == 0
    assert "# missing: --set cluster.accelerator" in Path("job.yaml").read_text()
    assert pipesim.load("job.yaml", {"cluster.accelerator": "h100"}).model.layers == 32


def test_a_config_alone_gives_the_model(cli):
    outcome = cli("import", DATA / "config.json")
    assert (outcome.code, "  hidden: 64\n" in outcome.out) == (0, True)


def test_json_has_the_measurements(cli):
    document = cli("import", DATA / "run.log", *H100, "--json").json
    assert document["measured"]["step_time_s"] == 0.51
    assert pipesim.load(document["scenario"]).jobs[0].shape.chunks == 2


def test_text_from_a_file_cannot_leave_its_comment(cli):
    Path("a\nmodel: x.sh").write_text((DATA / "launch.sh").read_text())
    cli("import", "a\nmodel: x.sh", *H100, "-o", "job.yaml")
    assert pipesim.load("job.yaml").model.layers == 32


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("import", "gone.sh"), "gone.sh: no such file"),
        (("import", "examples/gone.sh"), "gone.sh: no such file"),
        (("import", DATA.parent / "per_stage.csv"), "is not a file that pipesim imports"),
        (("import", DATA / "run.log", "--var", "A=1"), "only for scripts"),
        (("import", DATA / "launch.sh", "--var", "A"), "NAME=VALUE"),
        (("import", DATA / "launch.sh", "-o", DATA / "launch.sh"), "this command's input"),
        (("import", example_files()["llama8"]), "is a scenario already"),
        (("run", DATA / "launch.sh"), "`pipesim import` makes one"),
        (("plan", DATA / "torchtitan.toml"), "`pipesim import` makes one"),
        (("export", "llama8", "--to", "megatorn"), "did you mean megatron"),
        (("export", "llama8", "--to", "megatron", "--schedule", "x"), "choose from gpipe"),
        (("export", "llama8", "--to", "megatron", "--schedule", "gpipe"), "does not offer gpipe"),
        (("init", "--set", "parallel.pp=5"), "cluster.devices"),
    ],
)
def test_bad_input(cli, arguments, said):
    outcome = cli(*arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert said in outcome.err


@pytest.mark.parametrize("command", [("export", "--to", "megatron"), ("plan", "--no-report")])
def test_no_command_replaces_its_scenario(cli, command):
    cli("init")
    before = Path("scenario.yaml").read_text()
    assert cli(*command, "scenario.yaml", "-o", "./scenario.yaml").code == 2
    assert Path("scenario.yaml").read_text() == before


def test_an_export_as_json_has_the_same_text(cli):
    command = ("export", "jitter", "--to", "torch-csv")
    document = cli(*command, "--json").json
    assert (document["label"], document["text"]) == ("zb-v", cli(*command).out)


def test_a_script_that_waits_for_an_argument_points_to_var(cli):
    Path("job.sh").write_text(
        (DATA / "launch.sh").read_text().replace("--seq-length ", "--seq-length $1 ")
    )
    assert "--var 2=70B" in cli("import", "job.sh", *H100).err
    assert "seq_len: 512" in cli("import", "job.sh", *H100, "--var", "1=512").out


def test_a_torchtitan_export_writes_its_schedule_beside_it(cli):
    cli("export", "llama8", "--to", "torchtitan", "--set", "schedules=zb-h1", "-o", "out/job.toml")
    assert '"out/job.schedule.csv"' in Path("out/job.toml").read_text()
    assert len(Path("out/job.schedule.csv").read_text().splitlines()) == 8


def test_init_writes_a_scenario_that_fits_and_never_overwrites(cli):
    assert cli("init", "--set", "training.seq_len=4096").code == 0
    assert "seq_len: 4096           # tokens" in Path("scenario.yaml").read_text()
    assert all(result["fits"] for result in pipesim.simulate("scenario.yaml").to_dict()["results"])
    assert cli("init").code == 2
    assert "seq_len: 4096" in Path("scenario.yaml").read_text()


def test_an_export_passes_over_a_faster_schedule_that_does_not_fit(cli):
    both = "schedules=[gpipe, {name: 1f1b, recompute: full}]"
    outcome = cli("export", "llama8", "--to", "torch-csv", "--set", both, "--json")
    assert outcome.json["label"] == "1f1b"


def test_init_in_another_folder_keeps_a_config_that_was_named_from_here(cli):
    Path("config.json").write_text((DATA / "config.json").read_text())
    assert (
        cli("init", "jobs/a.yaml", "--set", "model=config.json", "--set", "schedules=1f1b").code
        == 0
    )
    assert pipesim.load("jobs/a.yaml").model.hidden == 64
