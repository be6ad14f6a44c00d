"""The words "fits" and "right" claim only what was checked."""

from pathlib import Path

import pytest

QUICK = ("--no-verify", "--no-report")


@pytest.mark.parametrize(
    ("name", "gib"),
    [("a100-80g", 79.25), ("h100", 79.1), ("h200", 139.8), ("b200", 178.35), ("gb200", 184.3)],
)
def test_the_limit_is_what_cuda_gives_a_process(cli, name, gib):
    options = ("--set", f"cluster.accelerator={name}", "--set", "schedules=gpipe")
    said = " ".join(cli("run", "llama8", *options, *QUICK).out.split())
    assert f"GiB of {gib:.1f} GiB" in said


def test_advice_names_the_recomputation_that_it_adds(cli):
    said = cli(
        "run",
        "llama8",
        "--set",
        "schedules=gpipe",
        "--set",
        "training.fused_loss=true",
        "--explain",
        *QUICK,
    ).out
    (advice,) = " ".join(said.split()).split("To make gpipe fit")[1:]
    assert "recomput" in advice.partition("--set")[0]


def test_the_page_says_that_its_figures_leave_out_jitter(cli):
    cli("run", "jitter", "--set", "what_if.jitter.samples=5", "--no-verify", "--out", "report")
    assert "without jitter" in Path("report/report.html").read_text(encoding="utf-8")


def test_right_gradients_of_given_costs_say_nothing_of_the_real_model(cli):
    costs = "costs: {forward: 1, backward_input: 1, backward_weight: 1}"
    Path("traced.yaml").write_text(f"parallel: {{pp: 2}}\ntraining: {{microbatches: 2}}\n{costs}")
    said = " ".join(cli("run", "traced.yaml", "--no-report").out.split())
    assert "did not execute: the job's own model and parallelism" in said


def test_fp8_weights_are_exported_as_they_are_simulated(cli):
    options = ("--set", "training.dtype=fp8", "--schedule", "1f1b", "--to", "megatron")
    assert "--fp8-param-gather" in cli("export", "llama8", *options).out


@pytest.mark.parametrize(
    ("lengths", "left_out", "absent"),
    [
        ("[[1024, 7168], [8192]]", "packed documents", "different lengths"),
        ("[1024, 8192]", "different lengths", "packed documents"),
    ],
)
def test_the_twin_tells_packing_from_unequal_lengths(cli, lengths, left_out, absent):
    changes = ("schedules=1f1b", "training.global_batch=16", f"what_if.seq_lens={lengths}")
    said = cli("verify", "llama8", *(f"--set={change}" for change in changes), "--json").out
    assert left_out in said and absent not in said
