from pathlib import Path

import pytest

from pipesim.errors import InputError
from pipesim.formats.torchtitan.config import import_torchtitan
from pipesim.formats.torchtitan.layers import FLAVOURS
from pipesim.spec.section import preset_names

SAMPLE = (Path(__file__).parents[2] / "data" / "imports" / "torchtitan.toml").read_text()


def imported(old="", new=""):
    assert old in SAMPLE
    text = SAMPLE.replace(old, new)
    return import_torchtitan(Path("job.toml"), text, {"cluster.accelerator": "h100"})


def test_a_job():
    found = imported()
    job = found.scenario().jobs[0]
    assert (job.schedule, job.shape.microbatches, job.work.micro_batch) == ("interleaved", 8, 2)
    assert job.work.layers_per_stage == (4, 5, 4, 4, 4, 4, 4, 3)
    assert (job.work.dp, job.work.zero, job.work.zero_group) == (8, 3, 4)
    assert job.work.compile and not found.unmodelled


def test_forced_balance_is_read():
    forced = imported("[activ", "[debug]\nmoe_force_load_balance = true\n[activ")
    assert forced.settings["training"]["expert_imbalance"] == 1
    assert "expert_imbalance" not in imported().settings["training"]


def test_every_flavour_has_its_preset():
    assert set(FLAVOURS) <= set(preset_names("models"))


def test_layers_per_stage_sets_the_chunks():
    job = imported("[activ", "pipeline_parallel_layers_per_stage = 3\n[activ").scenario().jobs[0]
    assert job.work.layers_per_stage == (2, *[3] * 9, 2, 1)


def test_every_second_layer_is_recomputed_by_default():
    job = imported('mode = "full"', "").scenario().jobs[0]
    assert job.work.recompute == (2, 2, 2, 2, 2, 2, 2, 1)


def test_accumulation_over_several_pipeline_runs_is_reported():
    found = imported("seq_len", "global_batch_size = 512\nseq_len")
    assert found.settings["training"]["global_batch"] == 128
    assert "4 times a step" in found.unmodelled[0]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("shard_degree = 4", "shard_degree = -1", "--set cluster.devices="),
        ('"8B"', '"debugmodel"', "--set model="),
        ("Interleaved1F1B", "Zigzag", "pipeline_parallel_schedule: unknown"),
        ("pipeline_parallel_degree", "pipline_parallel_degree", "did you mean pipeline_parallel"),
        ("size = 2", "size = 3", "does not divide local_batch_size"),
        ("[activ", "pipeline_parallel_layers_per_stage = 7\n[activ", "gives 5 stages"),
        ("[activ", 'pipeline_parallel_schedule_csv = "gone.csv"\n[activ', "'gone.csv' is not here"),
        ("[training]", "[training", "not valid TOML"),
    ],
)
def test_what_is_open_or_wrong_is_named(old, new, said):
    with pytest.raises(InputError, match=said):
        imported(old, new).scenario()


def test_the_older_name_of_the_mx_converter():
    training = imported("[model]", '[model]\nconverters = ["mx"]').settings["training"]
    assert (training["dtype"], training["fp8_recipe"]) == ("fp8", "mxfp8")
