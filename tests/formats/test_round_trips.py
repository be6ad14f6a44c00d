"""Exporting a job and importing the result gives the same layout and step time."""

import re
import shlex
import tomllib
from contextlib import suppress

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import pipesim
from pipesim.errors import InputError
from pipesim.formats.exports import export
from pipesim.formats.imports import import_files
from pipesim.formats.megatron_changes import export_changes
from pipesim.resolve import simulate_job
from pipesim.spec.document import Parallel, Training

PROFILES = {"megatron": "megatron", "mindformers": "mindspore", "torchtitan": "torch"}
SCHEDULES = {
    "megatron": ["1f1b", "interleaved"],
    "mindformers": [
        "1f1b",
        "gpipe",
        "interleaved",
        "interleaved-low-memory",
        "looped-bfs",
        "dualpipe-v",
    ],
    "torchtitan": ["1f1b", "gpipe", "interleaved", "interleaved-zb", "zb-v", "zb-h1", "dualpipe-v"],
}
MODELS = ["llama3-8b", "qwen3-0.6b", "gpt3-175b", "mixtral-8x7b", "deepseek-v3", "qwen3-30b-a3b"]


@st.composite
def jobs(draw, to):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    name, ranks = pick(*SCHEDULES[to]), pick(2, 3, 4)
    chunks = {"1f1b": 1, "gpipe": 1, "zb-h1": 1, "zb-v": 2, "dualpipe-v": 2}.get(name) or pick(2, 3)
    stages, is_titan = ranks * chunks, to == "torchtitan"
    split = (
        [pick(1, 2, 2, 2, 5) for _ in range(stages)] if pick(True, True, False) else [2] * stages
    )
    if to == "megatron" or pick(True, False):
        for stage in draw(st.sets(st.sampled_from([0, -1] + [1] * (to == "megatron")), max_size=1)):
            split[stage] = 0
    model = {"preset": pick(*MODELS), "layers": sum(split)}
    if is_titan:  # whose files can only name a model
        model = {"preset": pick("llama3-8b", "deepseek-v2-lite")}
        split = [1] * (stages - 1) + [(32 if "llama" in model["preset"] else 27) - stages + 1]
        split = pick(split, "even")
    has_experts = any(word in model["preset"] for word in ("mixtral", "deepseek", "a3b"))
    tp, cp, dp, micro_batch = pick(1, 2), pick(1, 1, 2), pick(2, 4), pick(1, 2)
    parallel = {"pp": ranks, "tp": tp, "cp": cp, "ep": pick(1, 2) if has_experts else 1}
    training = {"framework": PROFILES[to], "seq_len": 1024, "micro_batch": micro_batch}
    training |= {"global_batch": dp * micro_batch * ranks * pick(2, 4)}
    entry = {"name": name, "chunks": chunks, "layers_per_stage": split}
    recomputes = ["none", "full", "selective"]
    if is_titan:
        parallel |= {
            "zero": pick(2, 3),
            "zero_group": pick(None, 2 * cp),
            "tp_overlap": pick(True, False),
        }
        training |= {"dtype": pick("bf16", "fp8", "fp32"), "fused_loss": pick(True, False)}
    else:
        parallel["sequence_parallel"] = has_experts or pick(True, False)
        parallel |= {"zero_group": pick(None, 2), "bucket_mib": pick(None, 64)}
        training |= {"flash_attention": cp > 1 or pick(True, False), "dropout": pick(None, True)}
    if to == "megatron":
        most = pick(1, 3)
        recomputes.append([min(most, count) for count in split])
        parallel |= {
            "zero": pick(0, 1),
            "dp_overlap": bool(parallel["bucket_mib"]) or pick(True, False),
        }
        parallel["tp_overlap"] = parallel["sequence_parallel"] and pick(True, False)
        training |= {"dtype": pick("bf16", "fp16", "fp8"), "fused_loss": pick("native", False)}
        if parallel["zero"]:
            training["master_dtype"] = pick(None, "bf16", "fp16")
        training["gradient_dtype"] = pick(None, "fp32", "bf16")
        if chunks > 1:
            entry |= {
                "group": pick(None, 2 * ranks),
                "transfers": pick(None, "blocking" if ranks > 2 else None),
            }
    if to == "mindformers":
        recomputes.append([draw(st.integers(0, count)) for count in split])
        parallel |= {"zero": pick(0, 1, 2, 3), "interleave_num": pick(1, micro_batch)}
        parallel["zero_threshold_kib"] = pick(0, 64)
        training["dtype"] = dtype = pick("bf16", "fp16", "fp32")
        training |= pick({}, {"master_dtype": "none", "gradient_dtype": dtype})
    accelerator = "h100"
    if to == "mindformers":
        pool = {"memory_gib": 52.5, "context_gib": 0, "communicator_gib": 0}
        accelerator = pick("ascend-910b", {"preset": "ascend-910b", **pool})
    return {
        "model": model,
        "cluster": {"accelerator": accelerator, "devices": ranks * tp * cp * dp},
        "parallel": parallel,
        "training": training | {"recompute": pick(*recomputes)},
        "schedules": [entry],
    }


def facts(scenario):
    result = simulate_job(scenario.jobs[0], "fast")
    work, stages = result.workload, range(result.job.shape.stages)
    return {
        "parameters": work.model.parameters,
        "sizes": (result.job.shape.ranks, work.tp, work.cp, work.ep, work.dp, work.micro_batch),
        "layers": work.layers_per_stage,
        "recomputed": [work.recomputed_layers(stage) for stage in stages],
        "order": [row.tolist() for row in result.schedule.rows],
        "step_time_s": pytest.approx(result.step_time_s, rel=1e-12),
        "memory": [(round(rank.device_bytes), rank.cost.capacity_bytes) for rank in result.memory],
    }


@pytest.mark.parametrize("to", PROFILES)
@settings(max_examples=30)
@given(data=st.data())
def test_a_job_comes_back_the_same(tmp_path_factory, to, data):
    folder, original = tmp_path_factory.getbasetemp(), data.draw(jobs(to))
    scenario = pipesim.load(original)
    exported = export(scenario, to, None, "order.csv")
    (folder / "job.txt").write_text(exported.text)
    (folder / "order.csv").write_text(exported.schedule_csv or "")
    unstated = {"megatron": ("accelerator", "devices"), "torchtitan": ("accelerator",)}.get(to, ())
    changes = {f"cluster.{key}": original["cluster"][key] for key in unstated}
    again = import_files([folder / "job.txt"], changes).scenario()
    assert not [said for said in exported.warnings if "no setting" in said]
    before, after = facts(scenario), facts(again)
    assert after | {"step_time_s": after["step_time_s"].expected} == before


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"schedules": "zb-h1", "training.recompute": "full", "training.fused_loss": True},
        {
            "training.loss_chunks": 4,
            "training.master_dtype": "none",
            "training.reduce_dtype": "fp32",
        }
        | {"training.gradient_dtype": "bf16", "training.moment_dtype": "bf16"},
        {"parallel.cp": 2, "parallel.cp_kind": "all_to_all", "training.recompute": "selective"},
        {"schedules": "interleaved", "parallel.tp_overlap": True, "training.micro_batch": 2},
        {"model": "deepseek-v2-lite", "parallel.ep": 4, "parallel.etp": 1, "parallel.cp": 2},
        {"parallel.pp": 1, "training.dtype": "fp8", "training.fp8_recipe": "mxfp8"},
    ],
)
def test_a_torchtitan_recipe_comes_back_the_same(tmp_path, changes):
    job = {
        "model": "llama3-8b",
        "cluster": {"accelerator": "b200", "devices": 32},
        "parallel": {"pp": 4, "tp": 2, "zero": 3},
        "training": {"framework": "torch", "seq_len": 1024, "global_batch": 64},
        "schedules": "1f1b",
    }
    written = export(scenario := pipesim.load(job, changes), "torchtitan-config", None, "order.csv")
    (tmp_path / "my_job.py").write_text(written.text)
    (tmp_path / "order.csv").write_text(written.schedule_csv or "")
    cluster = {f"cluster.{key}": value for key, value in job["cluster"].items()}
    after = facts(import_files([tmp_path / "my_job.py"], cluster).scenario())
    assert after | {"step_time_s": after["step_time_s"].expected} == facts(scenario)


def values_of(schema):
    for choice in schema.get("anyOf", [schema]):
        yield from choice.get("enum", ())
        yield from ([item] for item in choice.get("items", {}).get("enum", ()))
        yield from {"boolean": (True, False), "integer": (2,)}.get(choice.get("type"), ())


VALUES = {
    f"{name}.{key}": list(values_of(schema))
    for name, section in (("parallel", Parallel), ("training", Training))
    for key, schema in section.model_json_schema()["properties"].items()
} | {
    "parallel.zero_threshold_kib": [64],
    "parallel.bucket_mib": [64],
    "parallel.bucket_ends": [[3]],
    "training.framework": ["megatron-2024"],
    "training.seq_len": [512],
    "training.offload": [0.5],
    "training.expert_imbalance": [1, 1.5],
    "training.expert_capacity": [1, 1.5],
    "training.release": ["2025-01"],
    "training.lora": [{"rank": 8}],
    "training.checkpoint_s": [30],
    "training.restart_s": [30],
}


def comes_back_or_is_named(folder, to, model, changes):
    """False if there is no such job, or the framework refuses it."""
    job = {
        "model": model,
        "cluster": {"accelerator": "b200", "devices": 32},
        "parallel": {"pp": 4, "tp": 2, "ep": 1 + ("deep" in model), "sequence_parallel": True},
        "training": {"framework": PROFILES[to], "seq_len": 1024, "global_batch": 32},
        "schedules": "1f1b",
    }
    job["parallel"]["zero"] = 3 if to == "torchtitan" else 1
    written = None
    with suppress(InputError):
        written = export(scenario := pipesim.load(job, changes), to, None, "order.csv")
    if written and not re.search("no setting|today's flags|simulated for", str(written.warnings)):
        (folder / "job.txt").write_text(written.text)
        cluster = {f"cluster.{key}": value for key, value in job["cluster"].items()}
        after = facts(import_files([folder / "job.txt"], cluster).scenario())
        assert after | {"step_time_s": after["step_time_s"].expected} == facts(scenario), changes
    return bool(written)


@pytest.mark.parametrize("to", PROFILES)
def test_each_key_of_the_schema_comes_back_or_is_named(tmp_path, to):
    assert all(VALUES.values())
    written = [
        comes_back_or_is_named(tmp_path, to, "deepseek-v2-lite", {key: value})
        for key, values in VALUES.items()
        for value in values[-2:]
    ]
    assert sum(written) > len(written) / 2  # refusing everything must not pass


@settings(max_examples=40)
@given(data=st.data())
def test_keys_drawn_together_come_back_or_are_named(tmp_path_factory, data):
    keys = data.draw(st.sets(st.sampled_from(sorted(VALUES)), min_size=2, max_size=4))
    changes = {key: data.draw(st.sampled_from(VALUES[key])) for key in sorted(keys)}
    to = data.draw(st.sampled_from(sorted(PROFILES)))
    model = data.draw(st.sampled_from(["llama3-8b", "deepseek-v2-lite"]))
    assume(comes_back_or_is_named(tmp_path_factory.getbasetemp(), to, model, changes))


@settings(max_examples=12)
@given(old=jobs("megatron"), new=jobs("megatron"))
def test_a_script_with_the_printed_changes_imports_as_the_plan(tmp_path_factory, old, new):
    script = tmp_path_factory.getbasetemp() / "flags.txt"
    own = ["--lr 3e-4", "--data-path corpus"]
    lines = export(pipesim.load(old), "megatron", None, "").text.splitlines() + own
    script.write_text("\n".join(lines))
    changes = export_changes(simulate_job(pipesim.load(new).jobs[0], "fast"), script).changes
    gone = {line.split()[0] for line in changes["change"] + changes["remove"]}
    lines = [line for line in lines if line.split()[0] not in gone]
    assert set(own) <= set(lines)
    script.write_text("\n".join(lines + changes["add"] + changes["change"]))
    cluster = {f"cluster.{key}": value for key, value in new["cluster"].items()}
    after = facts(import_files([script], cluster).scenario())
    assert after | {"step_time_s": after["step_time_s"].expected} == facts(pipesim.load(new))


def exported(to, **changes):
    base = {"schedules": "1f1b", "training.framework": PROFILES[to]}
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return export(pipesim.load("llama8", base | changes), to, None, 'my "order".csv')


def test_what_a_framework_runs_differently_is_warned_of():
    assert "transfers: async" in exported("megatron", parallel__transfers="async").warnings[0]
    assert "simulated for torch" in exported("megatron", training__framework="torch").warnings[0]


def test_mindspores_pool_leaves_out_the_context_and_the_communication_library():
    device = {"preset": "ascend-910b", "memory_gib": 60, "context_gib": 2, "communicator_gib": 0}
    assert "max_device_memory: 58GB" in exported("mindformers", cluster__accelerator=device).text
    corrected = exported("mindformers", cluster__accelerator=device, measured__unexplained_gib=9)
    assert "max_device_memory: 58GB" in corrected.text


def test_megatron_is_given_the_group_that_torch_derived():
    job = {"schedules": "interleaved", "training__global_batch": 80, "training__framework": "torch"}
    assert (
        "--microbatch-group-size-per-virtual-pipeline-stage 10" in exported("megatron", **job).text
    )


def test_values_are_quoted():
    text = exported("megatron", parallel__layers_per_stage=[3, 5, 4, 4, 4, 4, 5, 3]).text
    assert "--pipeline-model-parallel-layout 'Ettt|t*5|(t*4|)*4,t*5|tttL'\n" in text
    assert all(len(shlex.split(line)) <= 2 for line in text.splitlines())
    keys = tomllib.loads(exported("torchtitan", schedules="zb-h1").text)["parallelism"]
    assert keys["pipeline_parallel_schedule_csv"] == 'my "order".csv'


def test_a_script_keeps_the_loss_that_no_export_writes(cli, tmp_path):
    flags = cli("export", "llama8", "--to", "megatron", "--schedule", "1f1b").out
    (tmp_path / "job.txt").write_text(f"{flags}--cross-entropy-fusion-impl te\n")
    words = ("export", "llama8", "--to", "megatron", "--schedule", "1f1b")
    words += ("--set", "training.fused_loss=true")
    assert "no setting for training.fused_loss" in cli(*words).err
    edits = cli(*words, "--changes", "job.txt")
    assert not edits.out.strip() and "no setting" not in edits.err


def test_fp32_without_master_weights_is_not_written_as_bf16():
    job = {"training__dtype": "fp32", "training__master_dtype": "none"}
    assert "bfloat16" not in exported("torchtitan", training__framework="torch", **job).text
