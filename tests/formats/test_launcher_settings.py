"""Settings that a launcher reads otherwise than Megatron does."""

import json
from pathlib import Path

import pytest

from pipesim.formats.imports import import_text

CASES = Path(__file__).parents[1] / "data" / "cases"
SHAPE = {"num_layers": 8, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 1024}
FLAGS = (
    "--num-layers 8 --hidden-size 256 --num-attention-heads 4 --vocab-size 1024 "
    "--seq-length 128 --micro-batch-size 1 --bf16"
)
GIVEN = {"cluster.accelerator": "h100", "cluster.devices": 16, "model.vocab": 32000}


def job_of(text):
    return import_text(text, GIVEN).scenario().jobs[0]


def bridge(sections=None, **model):
    model |= SHAPE | {"pipeline_model_parallel_size": 2, "seq_length": 128}
    train = {"global_batch_size": 64, "micro_batch_size": 1}
    return json.dumps({"model": model, "train": train} | (sections or {}))


@pytest.mark.parametrize(
    ("granularity", "method", "layers", "recompute"),
    [
        ("null", "null", "null", "none"),
        ("null", "block", 0, "none"),
        ("null", "block", 2, "none"),
        ("full", "block", 0, "none"),
        ("full", "block", 2, (2, 2, 2, 2)),
        ("selective", "block", 0, "selective"),
    ],
)
def test_nemo_recomputes_by_its_granularity(granularity, method, layers, recompute):
    keys = {"granularity": granularity, "method": method, "num_layers": layers}
    lines = "".join(f"  activations_checkpoint_{key}: {value}\n" for key, value in keys.items())
    job = job_of((CASES / "nemo.yaml").read_text() + lines)
    assert job.work.recompute == recompute
    assert job.work.flash_attention and job.framework.launch_rules == "megatron-2024"


def test_a_null_leaves_another_sections_value():
    unset = dict.fromkeys(("overlap_grad_reduce", "overlap_p2p_comm"))
    sections = {"ddp": {"overlap_grad_reduce": True}, "comm_overlap": unset}
    job = job_of(bridge(sections, virtual_pipeline_model_parallel_size=2))
    assert job.work.dp_overlap and not job.blocking


def test_a_layout_may_be_a_list_of_stages():
    layout = [["embedding"] + ["decoder"] * 5, [], ["decoder"] * 3, ["loss"]]
    job = job_of(bridge(pipeline_model_parallel_layout=layout))
    assert job.work.layers_per_stage == (5, 0, 3, 0)


@pytest.mark.parametrize(
    ("file", "old", "new", "split"),
    [("nanotron.yaml", "s: 20", "s: 21", (12, 9)), ("neox.yml", "28", "30", (7, 8, 8, 7))],
)
def test_other_launchers_take_layers_that_do_not_divide(file, old, new, split):
    text = (CASES / file).read_text().replace(old, new, 1)
    assert job_of(text).work.layers_per_stage == split


def test_a_note_names_no_flag_of_another_launcher():
    assert "--" not in str(import_text((CASES / "nanotron.yaml").read_text(), GIVEN).unmodelled)


def test_swift_takes_fp16_in_any_letter_case():
    text = (CASES / "swift_lora.sh").read_text().replace("--bf16 true", "--fp16 True")
    assert import_text(text).settings["training"]["dtype"] == "fp16"


@pytest.mark.parametrize(
    "launch",
    ["export SLURM_NNODES=$(wc -l < hosts)\nsrun python", "deepspeed --hostfile h --num_gpus 8"],
)
def test_nodes_that_another_file_lists_are_missing(launch):
    assert "cluster.devices" in import_text(f"{launch} pretrain_gpt.py {FLAGS}").missing


def test_full_recomputation_includes_the_experts():
    flags = "--num-experts 4 --moe-layer-recompute --recompute-granularity full"
    assert job_of(f"{FLAGS} {flags}").work.recompute == "full"


@pytest.mark.parametrize(
    ("first", "second", "is_noted"),
    [("bf16", "fp32", True), ("fp8", "fp8", True), ("bf16", "bf16", False)],
)
def test_moments_that_are_taken_as_fp32_are_noted(first, second, is_noted):
    found = import_text(f"{FLAGS} --exp-avg-dtype {first} --exp-avg-sq-dtype {second}")
    assert ("moments" in str(found.unmodelled)) == is_noted


def test_verls_fine_tuning_has_the_devices_of_torchrun():
    launch = "torchrun --nnodes 2 --nproc_per_node 8 -m verl.trainer.sft_trainer engine=megatron"
    found = import_text(f"#!/bin/bash\n{launch} engine.pipeline_model_parallel_size=1")
    assert found.value("cluster.devices") == 16


def test_what_nemo_leaves_open_is_said():
    text = (CASES / "nemo.yaml").read_text().replace("devices: 8", "devices: -1")
    found = import_text(text + "  peft: {peft_scheme: ptuning}\n")
    assert "cluster.devices" in found.missing and "ptuning" in str(found.unmodelled)
