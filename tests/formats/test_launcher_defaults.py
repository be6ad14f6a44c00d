"""What each launcher makes of its settings. The values are model-labelled, from its source."""

import json
from pathlib import Path

import pytest

from pipesim.errors import InputError
from pipesim.formats.imports import import_files, import_text
from pipesim.spec.settings import value_at

CASES = Path(__file__).parents[1] / "data" / "cases"
GIVEN = {"cluster.accelerator": "h100", "cluster.devices": 16}
SHAPE = {"num_layers": 8, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 1024}
ACTOR = "actor_rollout_ref.actor"
OVERLAPS = {"name": "interleaved", "chunks": 2}
BLOCKS = OVERLAPS | {"transfers": "blocking"}


def command(text):
    return f"#!/bin/bash\n{text}\n"


def swift(flags):
    return command(f"megatron rlhf --model Qwen/Qwen3-8B --max_length 1000 {flags}")


def verl(keys):
    text = (CASES / "verl_grpo.sh").read_text().replace("Qwen3-32B", "Qwen3-30B-A3B")
    return f"{text.rstrip()} {keys}\n"


def recipe(flags, name="--recipe qwen3_30b_a3b_pretrain_config"):
    return command(f"python run_recipe.py {name} train.train_iters=9 {flags}")


def bridge(**sections):
    model = SHAPE | {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    return json.dumps({"model": model, "train": {"global_batch_size": 64}} | sections)


def nemo_1(**keys):
    model = SHAPE | {"global_batch_size": 64, "megatron_amp_O2": True} | keys
    return json.dumps({"trainer": {"precision": "bf16"}, "model": model})


def nemo_2(*callbacks, **plugins):
    strategy = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    plugins["precision"] = "bf16-mixed"
    trainer = {"strategy": strategy, "plugins": plugins, "callbacks": callbacks}
    config = {"_target_": "nemo.collections.llm.gpt.model.llama.Llama3Config8B"}
    return json.dumps({"trainer": trainer, "model": {"config": config}})


def neox(**keys):
    return json.dumps(json.loads((CASES / "neox.yml").read_text()) | keys)


def nanotron(old, new):
    return (CASES / "nanotron.yaml").read_text().replace(old, new)


def lora(**tuning):
    return nemo_1(peft={"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 4} | tuning})


PRECISE = f"{ACTOR}.optim.exp_avg_dtype=bf16 {ACTOR}.optim.exp_avg_sq_dtype=bf16"
PRECISE += f" {ACTOR}.optim.main_grads_dtype=bf16"
EXPERTS = f"{ACTOR}.megatron.expert_model_parallel_size=2"
MTP = "actor_rollout_ref.model.mtp.enable=True actor_rollout_ref.model.mtp.enable_train"
CALLBACK = {"_target_": "nemo.MegatronCommOverlapCallback", "tp_comm_overlap": True}
IN_BF16 = {"fp16": {}, "precision": "bfloat16"}
SPLIT, GRADIENTS = "parallel.layers_per_stage", "training.gradient_dtype"
READ = [
    (swift("--rlhf_type grpo"), {"training.seq_len": 1512}),
    (swift("--rlhf_type gkd --max_completion_length 24"), {"training.seq_len": 1024}),
    (swift("--rlhf_type dpo"), {"training.micro_batch": 2, "training.global_batch": 32}),
    (swift("--rlhf_type dpo --packing true"), {"training.micro_batch": 1}),
    (swift("--torch_dtype float32"), {"training.dtype": "fp16"}),
    (swift("--torch_dtype float32 --fp16 false"), {"training.dtype": "fp32"}),
    (swift("--optimizer muon"), {"parallel.zero": 0}),
    (swift("--optimizer dist_muon"), {"parallel.zero": 1}),
    (swift("--mcore_adapter saved"), {"training.lora": {"rank": 8}}),
    (swift("--freeze_parameters_ratio 0.5"), {"training.frozen_layers": 18}),
    (swift("--freeze_parameters_ratio 0.5 --tuner_type lora"), {"training.frozen_layers": None}),
    (verl(EXPERTS), {"parallel.etp": 1}),
    (verl(f"{EXPERTS} {ACTOR}.megatron.vanilla_mbridge=True"), {"parallel.etp": None}),
    (verl("actor_rollout_ref.model.lora_rank=8"), {"training.lora": None}),
    (verl("actor_rollout_ref.model.use_fused_kernels=True"), {"training.loss_chunks": 16}),
    (nemo_1(optim={"name": "distributed_fused_adam"}), {"training.master_dtype": "bf16"}),
    (verl(f"{MTP}=True"), {"model.mtp_layers": 1}),
    (verl(f"{MTP}=False"), {"model": "qwen3-30b-a3b"}),
    (verl(f"{ACTOR}.optim.optimizer=muon"), {"training.optimizer": "muon"}),
    (verl(PRECISE), {"training.moment_dtype": None, GRADIENTS: None}),
    (
        verl(f"{PRECISE} {ACTOR}.optim.use_precision_aware_optimizer=True"),
        {"training.moment_dtype": "bf16", GRADIENTS: "bf16"},
    ),
    (verl(f"{ACTOR}.megatron.dtype=float16"), {"training.dtype": "fp16", GRADIENTS: "fp32"}),
    (verl(f"+{ACTOR}.megatron.override_ddp_config.grad_reduce_in_fp32=False"), {GRADIENTS: "bf16"}),
    (verl(f"{ACTOR}.megatron.use_megatron_fsdp=True"), {"parallel.dp_overlap": True}),
    (
        verl(
            f"{ACTOR}.use_dynamic_bsz=True {ACTOR}.ppo_max_token_len_per_gpu=999999 "
            f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size=2"
        ),
        {"training.micro_batch": 8, "schedules": [OVERLAPS]},
    ),
    (
        command("python sft.py engine.pipeline_model_parallel_size=2 data.use_dynamic_bsz=False"),
        {"training.micro_batch": 4},
    ),
    (
        bridge(),
        {"schedules": [BLOCKS], "training.fused_loss": "native", "parallel.dp_overlap": False},
    ),
    (
        bridge(comm_overlap={"tp_comm_overlap": False}, ddp={"overlap_grad_reduce": False}),
        {"schedules": [OVERLAPS], "parallel.dp_overlap": True},
    ),
    (bridge(comm_overlap={"overlap_p2p_comm": False}), {"schedules": [BLOCKS]}),
    (bridge(optimizer={"use_distributed_optimizer": False}), {"parallel.zero": 0}),
    (bridge(ddp={"grad_reduce_in_fp32": False}), {GRADIENTS: None}),
    (bridge(mixed_precision={"bf16": True, "grad_reduce_in_fp32": False}), {GRADIENTS: "bf16"}),
    (bridge(mixed_precision="fp16_mixed"), {"training.dtype": "fp16", GRADIENTS: None}),
    (bridge(mixed_precision={"bf16": True, "fp8": "e4m3"}), {"training.fp8_recipe": "tensorwise"}),
    (bridge(mixed_precision="bf16_with_mxfp8_mixed"), {"training.framework": "megatron"}),
    (bridge(mixed_precision="nemotron_3_super_bf16_with_nvfp4_mixed"), {"training.dtype": "bf16"}),
    (
        bridge(mixed_precision="nanov2_bf16_with_fp8_current_scaling_mixed"),
        {"training.fp8_recipe": "blockwise"},
    ),
    (
        bridge(
            optimizer={"use_distributed_optimizer": True}, ddp={"use_distributed_optimizer": False}
        ),
        {"parallel.zero": 1},
    ),
    (
        recipe("-tp 2 -pp 2 -ep 4 --seq_length 512 -gb 8 -mb 1 train.micro_batch_size=2"),
        {"parallel.tp": 2, "parallel.etp": 1, "training.seq_len": 512, "training.micro_batch": 2},
    ),
    (
        recipe("--mode lora", name="--model qwen3_8b"),
        {"model": "qwen3-8b", "training.lora": {"rank": 32}},
    ),
    (nemo_1(), {"training.flash_attention": False, "parallel.dp_overlap": False}),
    (nemo_1(optim={"name": "distributed_fused_adam"}), {"parallel.dp_overlap": True}),
    (nemo_1(optim={"name": "mcore_distributed_optim"}), {"parallel.dp_overlap": False}),
    (nemo_1(fsdp=True), {"parallel.zero": 3}),
    (nemo_1(fsdp=True, fsdp_sharding_strategy="grad"), {"parallel.zero": 2}),
    (lora(), {"training.lora": {"rank": 4, "targets": ["qkv"]}}),
    (
        lora(target_modules=["attention_dense", "mlp"]),
        {"training.lora": {"rank": 4, "targets": ["proj", "fc1", "fc2"]}},
    ),
    (nemo_2(), {"schedules": [BLOCKS], "training.fused_loss": "native"}),
    (
        nemo_2(CALLBACK),
        {"schedules": [OVERLAPS], "parallel.dp_overlap": True, "parallel.tp_overlap": True},
    ),
    (nemo_2(grad_reduce_in_fp32=False), {GRADIENTS: "bf16"}),
    (neox(), {SPLIT: [7, 8, 7, 6]}),
    (neox(num_layers=44), {SPLIT: [11, 12, 11, 10]}),
    (neox(pipe_parallel_size=2), {SPLIT: None}),
    (neox(pipe_partition_method="uniform"), {SPLIT: [7, 8, 8, 5]}),
    (neox(moe_num_experts=4), {"model.dense_layers": None, "model.layer_changes": None}),
    (
        neox(moe_num_experts=4, moe_expert_interval=2, num_layers=4),
        {"model.layer_changes": [{"layers": [1, 3], "dense": True}]},
    ),
    (
        neox(mlp_type="llama", activation="silu"),
        {"model.gated_mlp": True, "model.ffn_hidden": 8192, "model.mlp_bias": None},
    ),
    (neox(activation="swiglu", te_layernorm_mlp=True), {"model.ffn_hidden": 12288}),
    (neox(use_bias_in_attn_linear=False), {"model.qkv_bias": None, "model.mlp_bias": True}),
    (neox(use_qk_layernorm=True), {"model.qk_norm": True}),
    (neox(te_mha=True), {"training.flash_attention": True}),
    (neox(**IN_BF16), {GRADIENTS: "bf16"}),
    (neox(**IN_BF16, data_types={"grad_accum_dtype": "fp32"}), {GRADIENTS: None}),
    (
        neox(zero_optimization={"stage": 1, "offload_optimizer": {"device": "cpu"}}),
        {"training.offload_optimizer": True},
    ),
    (neox(optimizer={"type": "cpu_adam"}), {"training.offload_optimizer": True}),
    (neox(gradient_accumulation_steps=None, gas=8), {"training.global_batch": 4}),
    (
        nanotron("zero_stage: 1", "accumulate_grad_in_fp32: false"),
        {GRADIENTS: "bf16", "training.master_dtype": "none"},
    ),
    (
        nanotron("    vocab", "    moe_config: {enable_shared_expert: true}\n    vocab"),
        {"model.experts": 8, "model.expert_ffn_hidden": 1408, "model.shared_experts": 4},
    ),
]


@pytest.mark.parametrize(("text", "expected"), READ, ids=range(len(READ)))
def test_a_setting_is_read_as_its_launcher_reads_it(text, expected):
    settings = import_text(text, GIVEN).settings
    assert {key: value_at(settings, key) for key in expected} == expected


MISSING = [
    (recipe(""), {"parallel.pp", "parallel.tp", "training.seq_len", "training.global_batch"}),
    (recipe("", name="--recipe llama3_8b_pretrain_fp8_config"), {"training.dtype"}),
    (
        nemo_1(hybrid_override_pattern=None).replace("{", '{"name": "megatron_mamba", ', 1),
        {"model"},
    ),
    (neox(pipe_partition_method="parameters"), {SPLIT}),
    (neox(num_gpus=8, hostfile="hosts"), {"cluster.devices"}),
    (command("$START engine=megatron engine.pipeline_model_parallel_size=1"), {"cluster.devices"}),
]


@pytest.mark.parametrize(("text", "keys"), MISSING, ids=range(len(MISSING)))
def test_what_lies_outside_the_file_is_missing(text, keys):
    assert keys <= import_text(text).missing.keys()


NOTED = [
    (swift("--modules_to_save output_layer"), "--modules_to_save"),
    (swift("--task_type seq_cls"), "head"),
    (verl("actor_rollout_ref.model.lora_rank=8"), "lora.rank"),
    (verl("$(cat more)"), "no further flags"),
    (bridge(mixed_precision="bf16_with_nvfp4_mixed"), "FP4"),
    (nemo_1(megatron_amp_O2=False), "autocast"),
    (neox(gpt_j_residual=True), "side by side"),
    (neox(checkpoint_num_layers=2), "several layers"),
    (neox(attention_config=[[["local"], 28]]), "sparse"),
    (neox(train_micro_batch_size_per_gpu=None), "other files"),
]


@pytest.mark.parametrize(("text", "note"), NOTED, ids=[note for _, note in NOTED])
def test_what_is_left_out_is_noted(text, note):
    assert note in str(import_text(text, GIVEN).notes())


def test_settings_without_an_effect_are_not_noted():
    found = import_text(swift("--task_type causal_lm --offload_model true"), GIVEN)
    assert "--" not in str(found.unmodelled)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (command("python sft.py engine=mlite engine.tp=2 trainer.n_gpus_per_node=8"), "mlite"),
        (command(f"python ppo.py {ACTOR}.strategy=fsdp2 trainer.project_name=megatron"), "FSDP"),
        (nemo_1().replace("{", '{"name": "megatron_t5", ', 1), "decoder-only"),
    ],
    ids=["mlite", "fsdp", "t5"],
)
def test_another_engine_or_kind_of_model_is_refused(text, said):
    with pytest.raises(InputError, match=said):
        import_text(text)


def test_broken_yaml_is_refused_with_its_line(tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        (CASES / "nemo.yaml").read_text().replace("  ", "\t")
    )
    with pytest.raises(InputError, match="line 3"):
        import_files([file], {})
