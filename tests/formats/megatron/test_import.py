import shlex
import statistics
from pathlib import Path

import pytest

from pipesim.errors import InputError
from pipesim.formats.imports import import_files
from pipesim.formats.launchers.script import import_script
from pipesim.formats.megatron.log import import_log

DATA = Path(__file__).parents[2] / "data" / "imports"
H100 = {"cluster.accelerator": "h100"}
BASE = (
    "--hidden-size 1024 --num-attention-heads 16 --vocab-size 32000 --seq-length 512 "
    "--micro-batch-size 1 --global-batch-size 64 --pipeline-model-parallel-size 4 "
)


def imported(text, changes=None, **variables):
    return import_script(Path("job.sh"), text, H100 | (changes or {}), variables)


def job_of(flags):
    return imported(BASE + flags, {"cluster.devices": 8}).scenario().jobs[0]


@pytest.mark.parametrize(
    ("flags", "loss", "master"),
    [
        ("--cross-entropy-fusion-impl te", False, None),
        ("--cross-entropy-loss-fusion --use-precision-aware-optimizer", "native", "bf16"),
        ("--cross-entropy-loss-fusion --cross-entropy-fusion-impl te", True, None),
        ("--use-precision-aware-optimizer --main-params-dtype fp16", False, "fp16"),
        ("--use-precision-aware-optimizer --fp8-format hybrid", False, None),
        ("--reuse-fp32-param", False, "bf16"),
    ],
)
def test_the_loss_and_the_master_weights(flags, loss, master):
    work = job_of(f"--num-layers 4 --bf16 --use-distributed-optimizer {flags}").work
    assert (work.fused_loss, work.master_dtype) == (loss, master)


def test_a_launch_script():
    found = imported((DATA / "launch.sh").read_text())
    job = found.scenario().jobs[0]
    assert job.work.model.parameters == 8_030_261_248
    assert (job.shape.ranks, job.work.dp, job.shape.microbatches) == (8, 8, 32)
    assert (job.schedule, job.work.zero, job.work.dp_overlap) == ("1f1b", 1, False)
    kernel, size = found.assumed
    assert "FlashAttention" in kernel and "does not set $SIZE; --var NAME=VALUE" in size
    assert (
        imported((DATA / "launch.sh").read_text(), SIZE="small", PP="4").settings["model"]["layers"]
        == 12
    )


@pytest.mark.parametrize(
    ("flags", "split"),
    [
        ("16", [4, 4, 4, 4]),
        ("16 --num-layers-per-virtual-pipeline-stage 2", [2] * 8),
        ("16 --num-virtual-stages-per-pipeline-rank=4", [1] * 16),
        ("14 --decoder-first-pipeline-num-layers 2", [2, 4, 4, 4]),
        ("13 --decoder-last-pipeline-num-layers 1", [4, 4, 4, 1]),
        (
            "14 --decoder-first-pipeline-num-layers 4 --decoder-last-pipeline-num-layers 2 "
            "--num-virtual-stages-per-pipeline-rank 2",
            [2, 2, 2, 1, 2, 2, 2, 1],
        ),
        ("15 --account-for-loss-in-pipeline-split", [4, 4, 4, 3]),
        (
            "14 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split "
            "--num-layers-per-virtual-pipeline-stage 2",
            [1, 2, 2, 2, 2, 2, 2, 1],
        ),
        ("9 --pipeline-model-parallel-layout 'Ett|(ttt|)*2,tL'", [2, 3, 3, 1]),
        ("12 --pipeline-model-parallel-layout E|(t*2|)*6,mL", [0, 2, 2, 2, 2, 2, 2, 0]),
        ("16 --noop-layers 0,14,15", [3, 4, 4, 2]),
        ("16 --num-layer-list 3,5,5,3", [3, 5, 5, 3]),
        ("12 --standalone-embedding-stage", [0, 4, 4, 4]),
    ],
)
def test_each_way_of_splitting_layers(flags, split):
    assert list(job_of(f"--num-layers {flags}").work.layers_per_stage) == split


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("15", "--num-layers: Megatron cannot share 15 layers"),
        ("16 --num-layers-per-virtual-pipeline-stage 3", "chunks of 3"),
        ("16 --decoder-first-pipeline-num-layers 20", "get 20 layers"),
        ("4 --pipeline-model-parallel-layout 'Et|t|ttL'", "3 stages equally among 4"),
        ("4 --pipeline-model-parallel-layout 'Et|t|t|ttL'", "has 5 layers"),
        ("4 --pipeline-model-parallel-layout 't|t|t|tL'", "is not a layout"),
        ("4 --pipeline-model-parallel-layout 'E(t*999999|)*999999L'", "expands past"),
        ("four", "--num-layers: expected a whole number"),
        ("4 --tensor-model-parallel-size", "has no value"),
        ("4 --num-experts 8 --moe-layer-freq 'exit()'", "expected a number or a list"),
    ],
)
def test_what_megatron_refuses_is_refused(flags, said):
    with pytest.raises(InputError, match=said):
        job_of(f"--num-layers {flags}")


@pytest.mark.parametrize(
    ("flags", "recompute"),
    [
        ("--recompute-activations", "selective"),
        ("--checkpoint-activations", "full"),
        (
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
            "full",
        ),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 3",
            (2, 3, 3, 3),
        ),
    ],
)
def test_recomputation(flags, recompute):
    job = job_of(f"--num-layers 14 --decoder-first-pipeline-num-layers 2 {flags}")
    assert job.work.recompute == recompute


def test_megatrons_defaults_are_gpt2s():
    flags = "--num-layers 12 --hidden-size 768 --num-attention-heads 12 --vocab-size 50257"
    assert job_of(f"{flags} --max-position-embeddings 1024").work.model.parameters == 124_439_808


def test_what_a_script_leaves_open_is_named_with_its_option():
    text = f"""
    if [ $1 = big ]; then L=80; else L=32; fi
    [ "$FP8" = 1 ] && EXTRA="--fp8-format hybrid"
    torchrun --nproc_per_node $(nproc) train.py {BASE} --num-layers $L $EXTRA $MORE
    """
    found = imported(text)
    assert found.missing == {
        "model.layers": "--num-layers depends on argument $1",
        "cluster.devices": "--nproc_per_node depends on the result of `nproc`",
        "training.dtype": "--fp8-format depends on $FP8",
    }
    assert found.assumed == ["no further flags come from $MORE"]
    with pytest.raises(InputError) as caught:
        found.scenario()
    options = [shlex.split(line)[1] for line in caught.value.problem.splitlines()[1:-1]]
    assert [option.partition("=")[0] for option in options] == list(found.missing)
    supplied = imported(text, {"cluster.devices": 8, "training.dtype": "bf16"}, **{"1": "big"})
    assert supplied.scenario().model.layers == 80


@pytest.mark.parametrize(
    ("launcher", "devices"),
    [
        ("torchrun --nproc-per-node=4 --nnodes=4", 16),
        ("deepspeed --num_nodes 2 --num_gpus 8", 16),
        ("mpirun -np 32 python", 32),
        ("#SBATCH -N 3\n#SBATCH --gres=gpu:a100:4\n##SBATCH -N 9\nsrun python", 12),
        ("#SBATCH --nodes 2\nsrun --ntasks-per-node=4 python", 8),
        ("torchrun --nproc_per_node 2", None),
        ("torchrun --nproc_per_node 8 --nnodes 1:4", None),
        ("python", None),
    ],
)
def test_the_device_count(launcher, devices):
    found = imported(f"{launcher} train.py {BASE} --num-layers 8")
    assert found.settings["cluster"].get("devices") == devices
    assert ("cluster.devices" in found.missing) == (devices is None)


def test_launches_that_differ_are_not_guessed_between():
    found = imported(f"for n in 8 16; do mpirun -np 8 train {BASE} --num-layers $n; done")
    assert list(found.missing) == ["model.layers"]


def test_a_flag_cut_off_from_its_command_is_reported():
    found = imported(f"mpirun -np 8 train {BASE} --num-layers 8\n  --bf16")
    assert found.settings["training"]["dtype"] == "fp32"
    assert "line 2, --bf16" in found.assumed[-1]


def test_settings_that_are_not_modelled_are_listed():
    flags = "--num-layers 8 --mtp-num-layers 1 --optimizer adam --swap-attention --lr 0.1"
    notes = imported(BASE + flags).unmodelled
    assert [note.split()[0] for note in notes] == ["--swap-attention"]


def test_a_log_gives_its_job_and_its_measurements():
    found = import_files([DATA / "run.log"], H100)
    job = found.scenario().jobs[0]
    assert (job.schedule, job.shape.chunks, job.shape.microbatches) == ("interleaved", 2, 16)
    assert (job.work.model.vocab, job.work.model.kv_heads, job.work.dp) == (32256, 16, 2)
    assert found.measured.step_time_s == statistics.median([0.5, 0.51, 0.99])
    assert found.measured.peak_memory_by_rank == {0: 9200 * 2**20, 1: 7000 * 2**20}
    assert [note.partition(":")[0] for note in found.unmodelled] == ["rampup_batch_size"]


def test_a_log_with_prefixes_colours_and_a_restart():
    text = (DATA / "run.log").read_text()
    earlier = text.replace(
        "num_layers ...................................... 16", "num_layers ... 8"
    )
    marked = "".join(
        f"[default0]: \x1b[32m{line}\x1b[0m\n" for line in (earlier + text).splitlines()
    )
    found, clean = import_log(Path("log"), marked, H100), import_files([DATA / "run.log"], H100)
    assert (found.settings, found.measured) == (clean.settings, clean.measured)


@pytest.mark.parametrize("part", [slice(0, 900), slice(2400, None)])
def test_part_of_a_log_is_refused(part):
    with pytest.raises(InputError, match="arguments"):
        import_log(Path("log"), (DATA / "run.log").read_text()[part])


def test_deepspeeds_experts_stand_in_every_second_layer_and_take_one_token():
    flags = (
        "--num-layers 16 --deepspeed --zero-stage 1 --num-experts 8 --moe-expert-parallel-size 2"
    )
    work = job_of(flags).work
    assert [layer.parts[1].title for layer in work.spec.layers] == ["dense MLP", "experts"] * 8
    assert (work.model.top_k, work.ep) == (1, 2)
    model = job_of(f"{flags} --topk 2 --expert-interval 1").work.model
    assert (model.dense_layers, model.top_k) == (0, 2)


def test_flags_of_forks_are_read_or_listed():
    job = job_of("--num-layers 16 --pad-vocab-size-to 51200 --enable-zbh1-pipeline")
    assert (job.work.model.vocab, job.schedule) == (51200, "zb-h1")
    notes = imported(f"{BASE} --num-layers 16 --full-attention-interval 4 --freeze-LM").unmodelled
    assert "linear attention" in notes[0] and notes[1] == "--freeze-lm"


def test_the_first_step_of_a_log_is_start_up():
    arguments = (DATA / "run.log").read_text().partition("elapsed time per iteration")[0]
    steps = "".join(f"elapsed time per iteration (ms): {ms} |\n" for ms in (9000, 500))
    assert import_log(Path("run.log"), arguments + steps, H100).measured.step_time_s == 0.5


def test_a_batch_schedule_gives_its_last_size():
    flags = BASE.replace("--global-batch-size 64", "--step-batch-size-schedule '0:16 2B:64'")
    found = imported(f"{flags} --num-layers 16", {"cluster.devices": 8})
    assert found.settings["training"]["global_batch"] == 64
