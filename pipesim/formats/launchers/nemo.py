"""NeMo and its successor Megatron-Bridge, which both print Megatron Core's config classes."""

from __future__ import annotations

import re

from pipesim.errors import InputError
from pipesim.formats.imported import Undecided
from pipesim.formats.launchers.launch import Launch, Launcher, Settings, has_sections

_PEFT_KEYS = ("model.peft.peft_scheme", "peft_scheme", "peft", "recipe", "mode")
_BRIDGE_KEYS = {"train.global_batch_size", "train.micro_batch_size", "train.train_iters"}
# What a recipe of Megatron-Bridge sets for itself, if its name has the word.
_OF_RECIPE = dict.fromkeys(("tensor_model_parallel_size", "pipeline_model_parallel_size"), "")
_OF_RECIPE |= dict.fromkeys(("seq_length", "micro_batch_size", "global_batch_size"), "")
_OF_RECIPE |= {"precision": "fp8", "use_megatron_fsdp": "fsdp"}
_FP8_RECIPES = {"nanov2|subchannel": "blockwise", "mxfp8": "mxfp8", "delayed": "delayed"}
_NEMO_TARGETS = {r"\battention\b": "qkv proj", r"\bmlp\b": "fc1 fc2"}


def _from_model_class(launch: Launch, class_key: str) -> None:
    """Megatron Core's config classes, as NeMo and Megatron-Bridge print them."""
    given, own = launch.given, launch.own
    if "num_layers" not in given.given:
        named = next((own.given[key] for key in class_key.split("|") if key in own.given), [""])
        own.given["checkpoint"] = [re.sub(r"^nemo\.[\w.]*\.", "", "".join(named[:1]))]
        launch.name_model("checkpoint")
        launch.imported.assumed.append("the base recipe changes none of the keys that are left out")
    tied = "share_embeddings_and_output_weights"
    launch.derive(
        untie_embeddings_and_output_weights=lambda: not given.switch(tied, True),
        group_query_attention=lambda: bool(given.whole("num_query_groups")),
        swiglu=lambda: given.switch("gated_linear_unit") or "glu" in given.word("activation"),
        fp8=lambda: "hybrid" if given.switch("fp8") or "fp8" in given.word("precision") else "None",
        fp4=lambda: "e2m1" if "fp4" in "".join(given.given.get("precision", "")) else None,
        cpu_offloading_num_layers=lambda: None if given.switch("cpu_offloading") else 0,
    )
    given.consulted |= {"cpu_offloading_activations", "cpu_offloading_weights"}
    given.given.setdefault("lora_r", ["0"])
    schemes = [own.given.get(key) for key in _PEFT_KEYS]
    is_lora = has_sections(own.given, "peft.") or re.search("[ld]ora|peft", str(schemes).lower())
    launch.derive(lora_r=lambda: (given.whole("lora_r", low=0) or 32) if is_lora else 0)
    if other := re.search("adapter|ptuning|ia3", str(schemes).lower()):
        launch.imported.unmodelled.append(
            f"the scheme {other[0]}: every weight is taken as trained"
        )
    if given.given["lora_r"] != ["0"] or "model.data.train_ds.max_seq_length" in own.given:
        launch.note_length_limit()


def _nemo(launch: Launch) -> None:
    given, own = launch.given, launch.own
    kind = re.search("megatron_(t5|t0|bart|ul2|retro|griffin|mamba)", str(own.given.get("name")))
    if kind and kind[1] in ("griffin", "mamba"):
        if not given.has("hybrid_override_pattern"):
            launch.refuse_model(f"the file does not give the layers of its {kind[1]} model")
    elif (
        kind
        or has_sections(own.given, "model.decoder.")
        or has_sections(own.given, "model.bert_binary_head")
    ):
        raise InputError("is not of a decoder-only model, the only kind that pipesim simulates")
    _from_model_class(launch, "model.config._target_|model.restore_from_path")
    launch.set_dtype("trainer.precision|trainer.plugins.precision|model.precision", "")

    def devices() -> int:
        if (count := own.word("trainer.devices")) in ("-1", "auto"):
            raise Undecided(f"trainer.devices is {count}, which takes all that a node has")
        return own.required("trainer.devices") * own.whole("trainer.num_nodes", 1)

    launch.devices = devices
    is_empty = given.given.get("recompute_num_layers") == ["0"]  # a block of no layers
    if is_empty or "model.activations_checkpoint_granularity" in own.given:
        for name in ("activations_checkpoint_method", "activations_checkpoint_num_layers"):
            given.given.pop(name, None)  # which in Megatron of 2022 turned recomputation on
    if is_empty:
        key = "recompute_granularity"
        launch.derive(recompute_granularity=lambda: "None" if given.word(key) == "full" else None)
    launch.derive(
        use_distributed_optimizer=lambda: "distributed" in own.word("model.optim.name") or None,
        use_megatron_fsdp=lambda: given.switch("fsdp") or None,
        data_parallel_sharding_strategy=lambda: (
            "optim_grads" if given.word("fsdp_sharding_strategy") == "grad" else None
        ),
        grad_reduce_in_bf16=lambda: own.word("model.optim.grad_sync_dtype") == "bf16",
        normalization=lambda: given.word("normalization", "layernorm"),
    )
    if "model.config._target_" in own.given:
        _nemo_2(launch)
    else:
        _nemo_1(launch)


def _nemo_2(launch: Launch) -> None:
    callbacks = "".join(launch.own.given.get("trainer.callbacks", ""))
    if "MegatronCommOverlapCallback" in callbacks:
        stated = re.findall(r"'(\w*overlap\w*)': (True|False)", callbacks)
        _overlap(launch, {name: [word] for name, word in stated})
    launch.default("cross_entropy_loss_fusion", True)


def _nemo_1(launch: Launch) -> None:
    given, own = launch.given, launch.own
    given.given["use_legacy_models"] = []  # it ended in 2024
    is_tuned = "num_layers" not in given.given  # so that the checkpoint has the other settings
    is_newer = own.switch("model.mcore_gpt|model.transformer_engine", default=is_tuned)
    launch.default("attention_backend", "flash" if is_newer else "unfused")
    is_apex = own.word("model.optim.name") == "distributed_fused_adam"
    launch.default("overlap_grad_reduce", is_apex)
    launch.default("reuse_fp32_param", is_apex and given.switch("megatron_amp_o2"))
    targets = "".join(given.given.get("lora_target_modules", ["qkv"]))
    for group, members in _NEMO_TARGETS.items():
        targets = re.sub(group, members, targets)
    given.given["lora_target_modules"] = [targets]
    if given.given.get("bf16") != given.given.get("fp16") and not given.switch("megatron_amp_o2"):
        launch.imported.unmodelled.append("fp32 weights under autocast, without megatron_amp_O2")


def _overlap(launch: Launch, stated: Settings) -> None:
    """NeMo 2 and Megatron-Bridge may have settings for overlap, which replace all others."""
    given = launch.given
    given.given |= {"overlap_p2p_comm": ["true"], "tp_comm_overlap": ["false"]}
    given.given |= {"overlap_grad_reduce": ["true"], "overlap_param_gather": ["true"]} | stated


def _bridge(launch: Launch) -> None:
    own, given = launch.own, launch.given
    recipe, precision = "".join(own.given.get("recipe", "")), own.word("mixed_precision")
    for name, word in _OF_RECIPE.items() if "num_layers" not in given.given else ():
        if word in recipe and not given.has(name):
            given.open[name] = "the recipe sets it, in Python; the run's log has the value"
    _from_model_class(launch, "model.hf_model_id|hf_path|recipe")
    if not precision and own.given.keys() & {"mixed_precision.bf16", "model.bf16"}:
        launch.derive(bf16=lambda: own.switch("mixed_precision.bf16|model.bf16"))
        launch.derive(fp16=lambda: own.switch("mixed_precision.fp16|model.fp16"))
    else:
        launch.set_dtype("mixed_precision", "bf16")
    if own.given.get("mixed_precision") != ["None"]:  # which overrides the section ddp
        in_fp32 = "mixed_precision.grad_reduce_in_fp32"
        launch.derive(grad_reduce_in_fp32=lambda: own.switch(in_fp32, "fp16" not in precision))
    named = (kind for words, kind in _FP8_RECIPES.items() if re.search(words, precision))
    if "fp8" in precision:
        launch.derive(fp8_recipe=lambda: next(named, "tensorwise"))
        launch.derive(fp8_param_gather=lambda: "subchannel" not in precision)
    launch.default("fp8_recipe", "tensorwise" if own.has("mixed_precision.fp8") else "delayed")
    if has_sections(own.given, section := "comm_overlap."):
        keys = (key for key in own.given if key.startswith(section) and own.has(key))
        _overlap(launch, {key.removeprefix(section): own.given[key] for key in keys})
    launch.unsplit_experts()
    shards = ("ddp.use_distributed_optimizer", "optimizer.use_distributed_optimizer")
    launch.derive(  # either section turns these on
        use_distributed_optimizer=lambda: own.switch(
            "|".join(shards), not any(map(own.has, shards))
        ),
        use_megatron_fsdp=lambda: own.switch("dist.use_megatron_fsdp|ddp.use_megatron_fsdp"),
    )


NEMO = Launcher(
    "NeMo",
    lambda own: (
        has_sections(own, "trainer.", "model.")
        and not has_sections(own, "model.model_config.")
        and any(name.endswith(("model_parallel_size", "global_batch_size")) for name in own)
    ),
    sections=(
        *("data.", "model.", "model.config.", "optim.config."),
        *("trainer.strategy.", "trainer.strategy.ddp.", "trainer.plugins."),
    ),
    names={
        "seq_length": "data.seq_length|model.data.train_ds.max_seq_length|model.encoder_seq_length",
        "add_bias_linear": "model.bias",
        "add_qkv_bias": "model.qkv_bias",
        "vocab_size": "model.override_vocab_size",
        "recompute_granularity": "model.activations_checkpoint_granularity",
        "recompute_method": "model.activations_checkpoint_method",
        "recompute_num_layers": "model.activations_checkpoint_num_layers",
        "tp_comm_overlap": "model.ub_tp_comm_overlap",
        "use_flash_attn": "model.use_flash_attention",
        "overlap_grad_reduce": "model.optim.overlap_grad_sync",
        "overlap_param_gather": "model.optim.overlap_param_sync",
        "fp8_param_gather": "model.fp8_params",
        "reset_attention_mask": "model.data.reset_attention_mask",
        "lora_r": "peft.dim|model.peft.lora_tuning.adapter_dim",
        "lora_target_modules": "peft.target_modules|model.peft.lora_tuning.target_modules",
    },
    defaults="overlap_p2p_comm=false",
    adapt=_nemo,
    effects={
        "model.num_micro_batches_with_partial_activation_checkpoints": "all recompute alike",
        "model.drop_layers": "no layer is dropped",
    },
)
BRIDGE = Launcher(
    "Megatron-Bridge",
    lambda own: (
        "megatron.bridge" in "".join(own.get("_target_", ""))
        or (has_sections(own, "model.") and own.keys() & _BRIDGE_KEYS)
        or (
            "recipe" in own
            and has_sections(own, "train.") | has_sections(own, "model.") | ("mode" in own)
        )
    ),
    sections=(
        *("dataset.", "dist.", "optimizer.", "ddp.", "model.", "train."),
        *("mixed_precision.", "comm_overlap."),
    ),
    names={
        "seq_length": "model.seq_length|dataset.seq_length|dataset.sequence_length",
        "precision": "mixed_precision|mixed_precision.fp8",
        "lora_r": "peft.dim",
        "lora_target_modules": "peft.target_modules",
    },
    defaults="attention_backend=flash overlap_p2p_comm=false cross_entropy_loss_fusion "
    "moe_token_dispatcher_type=alltoall moe_grouped_gemm",
    adapt=_bridge,
)
