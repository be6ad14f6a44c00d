"""What a scenario leaves out, and the text that names it, reach every later command."""

import json
from pathlib import Path

import pytest

import pipesim
from pipesim.schedule.torch_csv import parse_schedule

DATA = Path(__file__).parent.parent / "data" / "imports"
JOB = {
    "cluster": {"accelerator": "h100", "devices": 8},
    "parallel": {"pp": 2},
    "training": {"seq_len": 1024, "global_batch": 8},
}


def test_what_an_import_left_out_is_repeated_by_run(cli):
    flags = "--num-layers 4 --hidden-size 256 --num-attention-heads 4 --vocab-size 1024 --bf16 "
    flags += "--seq-length 128 --micro-batch-size 1 --fp32-residual-connection"
    Path("flags.txt").write_text(flags)
    cluster = "cluster={accelerator: h100, devices: 1}"
    assert cli("import", "flags.txt", "--set", cluster, "-o", "job.yaml").code == 0
    (sentence,) = cli("run", "job.yaml", "--no-verify", "--no-report", "--json").json[
        "not_modelled"
    ]
    assert "--fp32-residual-connection" in sentence


def test_a_config_with_a_vision_tower_says_that_it_is_dropped(tmp_path):
    config = {
        "text_config": json.loads((DATA / "config.json").read_text()),
        "vision_config": {"depth": 2},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "vision" in " ".join(pipesim.load(JOB | {"model": str(tmp_path)}).not_modelled)


@pytest.mark.parametrize("name", ["run\xa01", "实验\u3000一", "👩\u200d🔬 lab"])
def test_a_name_may_hold_any_space_or_joiner(name):
    assert pipesim.load(JOB | {"model": "llama3-8b", "name": name}).name == name


@pytest.mark.parametrize("title", ["1F1B schedule", "1F1B", "2 ranks, starts with 0F0"])
def test_a_schedules_title_may_start_like_a_cell(title):
    assert parse_schedule(f"{title}\n0F0,0B0\n1F0,1B0").ranks == 2
