"""Jobs as people launch them. The right values are model-labelled, from source or arithmetic."""

import shlex
from pathlib import Path
from statistics import median

import pytest

import pipesim
from pipesim.accuracy.published import published_runs
from pipesim.spec.settings import value_at
from pipesim.spec.what_if import Documents
from pipesim.units import GIB

CASES = Path(__file__).parents[1] / "data" / "cases"
CRASH = (
    "\n[rank6]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB. GPU 6 "
    "has a total capacity of 79.10 GiB of which 310.00 MiB is free. Of the allocated memory "
    "75.20 GiB is allocated by PyTorch, and 1.10 GiB is reserved by PyTorch but unallocated.\n"
)


@pytest.fixture
def imported(cli):
    def run(file, changes=""):
        options = [f"--set={c}" for c in ("cluster.accelerator=h100", *changes.split())]
        return cli("import", CASES / file, *options, "--json").json

    return run


def simulated(found):
    result = pipesim.simulate(found["scenario"])[0]
    return result, result.memory[result.fullest_rank].device_bytes / GIB


@pytest.mark.parametrize(
    ("file", "changes", "expected"),
    [
        (
            "swift_full.sh",
            "model=qwen3-14b cluster.devices=16 training.seq_len=6144",
            {
                "training.dtype": "bf16",
                "parallel.zero": 1,
                "training.dropout": False,
                "training.recompute": "selective",
            },
        ),
        ("swift_full.sh", "model=qwen3-14b", {"training.seq_len": 6144, "cluster.devices": 16}),
        (
            "slime_rl.sh",
            "cluster.devices=16 training.seq_len=6000 training.micro_batch=1",
            {"training.dtype": "bf16", "parallel.zero": 1},
        ),
        (
            "slime_rl.sh",
            "training.seq_len=6000",
            {"cluster.devices": 16, "training.micro_batch": 1},
        ),
        (
            "sources_sibling.sh",
            "",
            {"model.layers": 20, "model.hidden": 2560, "model.vocab": 48000},
        ),
        ("deepspeed_bf16_stage0.sh", "cluster.accelerator=a100-80g", {"parallel.zero": 1}),
        ("deepspeed_json.sh", "", {"parallel.zero": 1}),
        (
            "verl_grpo.sh",
            "model=qwen3-32b",
            {
                "parallel.pp": 4,
                "parallel.tp": 2,
                "cluster.devices": 16,
                "training.seq_len": 4096,
                "training.micro_batch": 1,
                "training.global_batch": 64,
                "training.dtype": "bf16",
            },
        ),
        (
            "nemo.yaml",
            "model.vocab=32000",
            {
                "model.layers": 24,
                "model.gated_mlp": True,
                "parallel.pp": 4,
                "parallel.tp": 2,
                "parallel.zero": 1,
                "cluster.devices": 16,
                "training.seq_len": 4096,
                "training.global_batch": 64,
                "training.dtype": "bf16",
            },
        ),
        (
            "nanotron.yaml",
            "",
            {
                "model.layers": 20,
                "parallel.pp": 2,
                "parallel.tp": 2,
                "cluster.devices": 16,
                "training.micro_batch": 2,
                "training.global_batch": 48,
                "training.seq_len": 2048,
            },
        ),
        (
            "neox.yml",
            "model.vocab=50304 cluster.devices=16",
            {
                "model.layers": 28,
                "parallel.pp": 4,
                "parallel.tp": 2,
                "parallel.zero": 1,
                "training.micro_batch": 2,
                "training.global_batch": 48,
                "training.recompute": "full",
                "training.dtype": "fp16",
            },
        ),
        (
            "quoted_launch.sh",
            "cluster.devices=8",
            {"model.layers": 24, "parallel.pp": 4, "training.global_batch": 96},
        ),
        (
            "calls_worker.sh",
            "",
            {"parallel.pp": 4, "training.global_batch": 48, "training.seq_len": 4096},
        ),
    ],
    ids=lambda value: value if str(value).count(".") == 1 else "",
)
def test_a_launcher_is_read_with_its_own_defaults(imported, file, changes, expected):
    scenario = imported(file, changes)["scenario"]
    assert {key: value_at(scenario, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("file", "changes", "least_gib", "most_gib"),
    [
        ("swift_lora.sh", "model=qwen3-32b cluster.devices=4 training.seq_len=2048", 15, 45),
        ("experts_etp1.sh", "cluster.accelerator=h200", 81, 139),
        ("optimizer_offload.sh", "", 25, 45),
    ],
)
def test_what_decides_the_fit_is_modelled(imported, file, changes, least_gib, most_gib):
    assert least_gib < simulated(imported(file, changes))[1] < most_gib


def test_what_a_file_leaves_open_is_said_and_nothing_else(imported):
    assert "--use-checkpoint-args" in str(imported("checkpoint_args.sh")["assumed"])
    assert "FlashAttention" in str(imported("no_flash_2023.sh")["assumed"])
    assert not imported("selective_twice.txt", "cluster.devices=2")["unmodelled"]
    assert simulated(imported("two_ranks_interleaved.txt", "cluster.devices=2"))[0].warnings
    assert (
        "moe" in imported("modules_after_core_attn.sh")["scenario"]["training"]["recompute_modules"]
    )
    assert imported("mtp_layout.sh")["scenario"]["model"]["mtp_layers"] == 1


@pytest.mark.parametrize("name", ["a800", "h20"])
def test_common_accelerators_are_known(imported, name):
    result, _ = simulated(
        imported("plain_flags.txt", f"cluster.accelerator={name} cluster.devices=8")
    )
    assert result.workload.accelerator.name.lower().startswith(name)


@pytest.mark.parametrize(
    ("log", "key", "low", "high"),
    [
        ("recompute_mlp.log", "memory_gib", 30, 56),
        ("mtp_last_rank.log", "memory_gib", 34, 49),
        # Measured: 41.25 s without the overlap, and 31.31 s with it. Most of the gain must show.
        ("expert_overlap.log", "step_time_s", 26.6, 36.0),
    ],
)
def test_a_log_is_predicted(cli, log, key, low, high):
    options = ("--set", "cluster.accelerator=h100", "--no-report", "--workers", 1, "--json")
    assert low < cli("validate", CASES / log, *options).json["runs"][0][key] < high


def test_from_a_crash_to_settings_that_fit_in_three_commands(cli):
    log = (CASES / "recompute_mlp.log").read_text()
    kept = [line for line in log.splitlines() if "recompute" not in line and "elapsed" not in line]
    Path("train.log").write_text("\n".join(kept) + CRASH)
    assert (
        cli("import", "train.log", "--set", "cluster.accelerator=h100", "-o", "job.yaml").code == 0
    )
    run = cli("run", "job.yaml", "--no-verify", "--no-report")
    assert "ran out of memory" in run.out
    assert "The log's device" not in run.out
    cli("import", "train.log", "--set", "cluster.accelerator=h200", "-o", "other.yaml")
    assert "device has 79.1 GiB" in cli("run", "other.yaml", "--no-verify", "--no-report").out
    options = next(line for line in run.out.splitlines() if line.strip().startswith("--set"))
    options = shlex.split(options)
    assert all(
        r["fits"]
        for r in cli("run", "job.yaml", *options, "--no-verify", "--no-report", "--json").json[
            "results"
        ]
    )
    assert (
        "--pipeline-model-parallel-size"
        in cli("export", "job.yaml", *options, "--to", "megatron").out
    )


@pytest.mark.parametrize(
    ("share", "said"),
    [(1, "as fast as it should be"), (2, "100% slower"), (0.5, "believe the log")],
)
def test_a_measured_step_is_set_beside_the_prediction(cli, share, said):
    measured_s = (
        share * pipesim.simulate(pipesim.load("llama8", {"schedules": "1f1b"}))[0].step_time_s
    )
    changes = ("--set=schedules=1f1b", f"--set=measured.step_time_s={measured_s}")
    assert said in cli("run", "llama8", *changes, "--no-verify", "--no-report").out


def test_nanotron_splits_and_costs_as_in_its_published_run(imported):
    (run,) = (run for run in published_runs() if run.id == "ultrascale-0034")
    changes = "model=llama3-8b cluster.devices=8 parallel.pp=4 parallel.tp=1 training.seq_len=4096"
    found = imported("nanotron.yaml", f"{changes} training.micro_batch=1 training.global_batch=256")
    result, _ = simulated(found)
    assert result.workload.layers_per_stage == run.work.layers_per_stage
    assert result.step_time_s == pytest.approx(run.measured.step_time_s, rel=0.1)


def test_megatron_bridge_settings_with_links_and_a_named_model(imported, tmp_path):
    (tmp_path / "bridge.yaml").write_text(
        "model:\n  hf_model_id: meta-llama/Meta-Llama-3.1-8B-Instruct\n  seq_length: 4096\n"
        "  pipeline_model_parallel_size: 2\n"
        "  tensor_model_parallel_size: ${train.micro_batch_size}\n"
        "train:\n  micro_batch_size: 2\n  global_batch_size: 64\n"
        "mixed_precision: bf16_with_fp8_current_scaling_mixed\npeft:\n  dim: 16\n"
    )
    work = simulated(imported(tmp_path / "bridge.yaml", "cluster.devices=16"))[0].workload
    assert (work.model.layers, work.tp, work.dp, work.zero, work.lora.rank) == (32, 2, 4, 1, 16)
    assert (work.dtype, work.fp8_recipe, work.seq_len) == ("fp8", "tensorwise", 4096)


def test_nemo_1_overlaps_pipeline_messages_only_when_told(imported, tmp_path):
    def is_blocking(line):
        keys = f"\nmodel:\n  virtual_pipeline_model_parallel_size: 2\n{line}"
        text = (CASES / "nemo.yaml").read_text().replace("  virtual_pipeline", "  # ")
        (tmp_path / "job.yaml").write_text(text.replace("\nmodel:\n", keys))
        return simulated(imported(tmp_path / "job.yaml", "model.vocab=32000"))[0].job.blocking

    assert is_blocking("") and not is_blocking("  overlap_p2p_comm: true\n")


def test_drawn_documents_fill_each_sequence_and_have_their_median():
    packs = Documents(median=200, spread=0.5).packs(8192, 40)
    assert {sum(pack) for pack in packs} == {8192}
    assert median(length for pack in packs for length in pack[:-1]) == pytest.approx(200, rel=0.05)


def test_real_batches():
    def result(file, changes=None):
        return pipesim.simulate(pipesim.load(CASES / file, changes))[0]

    assert "padded" in str(result("lengths_torch.yaml").warnings).lower()
    assert result("encoder_by_microbatch.yaml").step_time_s == pytest.approx(49)
    assert result("paired_cost.yaml").step_time_s == pytest.approx(69)
    packed = result("packed.yaml")
    rows = 8 * packed.job.shape.microbatches * packed.workload.dp
    apart = {"what_if": None, "training.seq_len": 4096, "training.micro_batch": 8}
    apart = result("packed.yaml", apart | {"training.global_batch": rows})
    assert packed.step_time_s == pytest.approx(apart.step_time_s, rel=0.05)


def test_an_unknown_norm_is_refused_and_a_pasted_crash_is_read(cli):
    flags = (CASES / "plain_flags.txt").read_text()
    Path("flags.txt").write_text(f"{flags} --normalization RMSNrom")
    assert "did you mean rmsnorm" in cli("import", "flags.txt").err
    log = (CASES / "recompute_mlp.log").read_text()
    Path("train.log").write_text(log + CRASH.replace(" ", "\N{NO-BREAK SPACE}"), encoding="utf-8")
    imported = cli("import", "train.log", "--set", "cluster.accelerator=h100", "--json").json
    assert imported["scenario"]["measured"]["out_of_memory"]
