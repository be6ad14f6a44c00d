"""The launchers that take nested settings: NeMo, Megatron-Bridge, nanotron and GPT-NeoX."""

from __future__ import annotations

import math
import re
from itertools import accumulate, pairwise

from pipesim.errors import InputError
from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.launchers.launch import Launch, Launcher, Settings
from pipesim.formats.launchers.tuning import set_dtype, unsplit_experts
from pipesim.spec import values
from pipesim.spec.job import even_split

_PEFT_KEYS = ("model.peft.peft_scheme", "peft_scheme", "peft", "recipe", "mode")
_BRIDGE_KEYS = {"train.global_batch_size", "train.micro_batch_size", "train.train_iters"}
# What a recipe of Megatron-Bridge sets for itself, if its name has the word.
_OF_RECIPE = dict.fromkeys(("tensor_model_parallel_size", "pipeline_model_parallel_size"), "")
_OF_RECIPE |= dict.fromkeys(("seq_length", "micro_batch_size", "global_batch_size"), "")
_OF_RECIPE |= {"precision": "fp8", "use_megatron_fsdp": "fsdp"}
_FP8_RECIPES = {"nanov2|subchannel": "blockwise", "mxfp8": "mxfp8", "delayed": "delayed"}
_NEMO_TARGETS = {r"\battention\b": "qkv proj", r"\bmlp\b": "fc1 fc2"}
# The items before and after the layers that DeepSpeed shares out with them. The usual method goes
# by name, and so counts the two reshapes that have "transformer" in theirs.
_NEOX_ENDS = {"type:transformer|mlp": (1, 1), "type:transformer": (1, 1), "uniform": (2, 3)}
_MEGATRON_KEYS = ("num_layers", "num_attention_heads", "seq_length", "model_parallel_size")


def _has(own: Settings, *sections: str) -> bool:
    return all(any(name.startswith(section) for name in own) for section in sections)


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
    is_lora = _has(own.given, "peft.") or re.search("[ld]ora|peft", str(schemes).lower())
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
    elif kind or _has(own.given, "model.decoder.") or _has(own.given, "model.bert_binary_head"):
        raise InputError("is not of a decoder-only model, the only kind that pipesim simulates")
    _from_model_class(launch, "model.config._target_|model.restore_from_path")
    set_dtype(launch, "trainer.precision|trainer.plugins.precision|model.precision", "")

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
        callbacks = "".join(own.given.get("trainer.callbacks", ""))
        overlaps = "MegatronCommOverlapCallback" in callbacks
        stated = dict(re.findall(r"'(\w*overlap\w*)': (True|False)", callbacks))
        _overlap(launch, {name: [word] for name, word in stated.items()} if overlaps else None)
        launch.default("cross_entropy_loss_fusion", True)
        return
    given.given["use_legacy_models"] = []  # NeMo 1, which ended in 2024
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


def _overlap(launch: Launch, stated: Settings | None) -> None:
    """NeMo 2 and Megatron-Bridge may have settings for overlap, which replace all others."""
    if stated is not None:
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
        set_dtype(launch, "mixed_precision", "bf16")
    if own.given.get("mixed_precision") != ["None"]:  # which overrides the section ddp
        in_fp32 = "mixed_precision.grad_reduce_in_fp32"
        launch.derive(grad_reduce_in_fp32=lambda: own.switch(in_fp32, "fp16" not in precision))
    named = (kind for words, kind in _FP8_RECIPES.items() if re.search(words, precision))
    if "fp8" in precision:
        launch.derive(fp8_recipe=lambda: next(named, "tensorwise"))
        launch.derive(fp8_param_gather=lambda: "subchannel" not in precision)
    launch.default("fp8_recipe", "tensorwise" if own.has("mixed_precision.fp8") else "delayed")
    if _has(own.given, section := "comm_overlap."):
        keys = (key for key in own.given if key.startswith(section) and own.has(key))
        _overlap(launch, {key.removeprefix(section): own.given[key] for key in keys})
    unsplit_experts(launch)
    shards = ("ddp.use_distributed_optimizer", "optimizer.use_distributed_optimizer")
    launch.derive(  # either section turns these on
        use_distributed_optimizer=lambda: own.switch(
            "|".join(shards), not any(map(own.has, shards))
        ),
        use_megatron_fsdp=lambda: own.switch("dist.use_megatron_fsdp|ddp.use_megatron_fsdp"),
    )


def _nanotron(launch: Launch) -> None:
    own, shape = launch.own, "model.model_config."
    if not own.given.keys() & {f"{shape}is_{kind}_config" for kind in ("llama", "qwen2")}:
        launch.refuse_model("its layers are not Llama's or Qwen2's")

    def size(*names: str) -> int:
        return math.prod(own.whole(f"parallelism.{name}", 1) for name in names)

    rounds = "tokens.batch_accumulation_per_replica"
    launch.devices = lambda: size("dp", "pp", "tp", "context_parallel_size", "expert_parallel_size")
    set_dtype(launch, "model.dtype", "bf16")
    launch.derive(
        global_batch_size=lambda: (
            size("dp") * own.required("tokens.micro_batch_size") * own.whole(rounds, 1)
        ),
        untie_embeddings_and_output_weights=lambda: not own.switch(f"{shape}tie_word_embeddings"),
        group_query_attention=lambda: bool(launch.given.whole("num_query_groups")),
        sequence_parallel=lambda: own.word("parallelism.tp_mode") == "reduce_scatter",
        recompute_granularity=lambda: "full" if own.switch("parallelism.recompute_layer") else None,
    )
    is_gpipe = size("pp") > 1 and own.word("parallelism.pp_engine", "afab") == "afab"
    launch.imported.settle("schedules", lambda: ["gpipe" if is_gpipe else "1f1b"])
    profile = {"preset": "torch", "keeps_receive_buffers": False}
    launch.imported.settle("training.framework", lambda: profile)
    launch.split = lambda: _nanotron_split(launch.imported)
    if not own.switch("optimizer.accumulate_grad_in_fp32", True):  # Adam updates what it is given
        launch.imported.settle("training.master_dtype", lambda: "none")
        launch.imported.settle("training.moment_dtype", lambda: own.word("model.dtype", "bf16"))
    if _has(own.given, moe := f"{shape}moe_config."):
        launch.default("num_experts", 8)
        width = own.whole(f"{moe}shared_expert_intermediate_size", 5632)
        if own.switch(f"{moe}enable_shared_expert"):
            launch.default("moe_shared_expert_intermediate_size", width)


def _nanotron_split(imported: Imported) -> tuple[int, ...]:
    """A rank takes layers until it is past its share of the weights, the head's among them."""
    ranks, hidden = imported.count("parallel.pp"), imported.count("model.hidden")
    each = 4 * hidden + 3 * imported.count("model.ffn_hidden", 4 * hidden)
    total = (layers := imported.count("model.layers")) * each + imported.count("model.vocab")
    counts, rank = [0] * ranks, 0
    for layer in range(1, layers + 1):
        counts[rank] += 1
        rank += layer * each * ranks > total * (rank + 1)
    return tuple(counts)


def _neox(launch: Launch) -> None:
    own, imported = launch.own, launch.imported
    kinds = own.word("attention_config")
    if any(kind in kinds for kind in ("mamba", "rwkv", "gmlp", "amlp")):
        launch.refuse_model(f"attention_config has other layers: {kinds[:40]}")

    if re.search("local|sparse|bigbird|longformer", kinds):
        imported.unmodelled.append("attention_config: sparse attention is priced as full")
    if not any(map(own.has, ("train_micro_batch_size_per_gpu", "train_batch_size"))):
        imported.assumed.append("the run's other files set no precision, ZeRO or checkpointing")
    is_llama = own.word("mlp_type") == "llama"  # until September 2024

    def width() -> int:
        """GPT-NeoX's own gated MLP has a third of the stated width in each matrix."""
        stated, hidden = own.whole("intermediate_size"), own.required("hidden_size")
        if is_llama:
            return stated or math.ceil(8 * hidden // 3 / 256) * 256
        size = stated or int(own.read("expansion_factor", values.number, 4) * hidden)
        if own.switch("te_layernorm_mlp"):
            return size
        size = 2 * size // 3 // 2 if "glu" in own.word("activation") else size
        return size + -size % own.whole("mlp_multiple_of", 1)

    def batch() -> int:
        rounds = own.whole("gradient_accumulation_steps", 1)
        return own.whole("train_batch_size") or (
            imported.count("training.micro_batch") * rounds * imported.replicas()
        )

    def split() -> tuple[int, ...]:
        layers, ranks = imported.count("model.layers"), imported.count("parallel.pp")
        method = own.word("pipe_partition_method", "type:transformer")
        if method not in _NEOX_ENDS and ranks > 1:
            raise Undecided(f"the method is {method[:40]}; the run's log lists each stage's layers")
        before, after = _NEOX_ENDS.get(method, (0, 0))
        ends = accumulate(even_split(before + layers + after, ranks), initial=-before)
        return tuple(b - a for a, b in pairwise(min(max(end, 0), layers) for end in ends))

    def dense_layers() -> list[dict[str, object]] | None:
        interval = own.whole("moe_expert_interval|expert_interval", 1)
        dense = [n for n in range(imported.count("model.layers")) if n % interval]
        return (
            [{"layers": dense, "dense": True}]
            if dense and imported.value("model.experts")
            else None
        )

    def devices() -> int:
        if own.has("hostfile") and own.whole("num_nodes", low=-1) < 1:
            raise Undecided("the nodes are those of its hostfile")
        return own.required("num_gpus") * max(1, own.whole("num_nodes", low=-1))

    def in_bf16() -> bool:
        """DeepSpeed's gradients, which under ZeRO have the weights' type unless told otherwise."""
        usual = "bf16" if own.whole("zero_optimization.stage", low=0) else "fp32"
        return dtype().startswith("bf") and own.word("data_types.grad_accum_dtype", usual) == "bf16"

    def dtype() -> str:
        is_bf16 = own.switch("bf16.enabled") or own.word("fp16.type") == "bfloat16"
        enabled = "bf16" if is_bf16 else "fp16" if own.switch("fp16.enabled") else "fp32"
        return own.word("precision") or enabled

    launch.derive(
        pipeline_model_parallel_size=lambda: max(1, own.whole("pipe_parallel_size", low=0)),
        micro_batch_size=lambda: own.required("train_micro_batch_size_per_gpu"),
        ffn_hidden_size=width,
        swiglu=lambda: is_llama or "glu" in own.word("activation"),
        expert_interval=lambda: 1,
        grad_reduce_in_bf16=in_bf16,
        position_embedding_type=lambda: (
            "learned_absolute" if own.word("pos_emb", "learned") == "learned" else "rope"
        ),
        normalization=lambda: "rmsnorm" if "rms" in own.word("norm") else "layernorm",
        bf16=lambda: dtype().startswith("bf"),
        fp16=lambda: dtype() == "fp16",
        use_flash_attn=lambda: "flash" in kinds or own.switch("te_mha|te_fp8_mha"),
        cpu_optimizer=lambda: own.word("optimizer.type").startswith("cpu_") or None,
        num_experts=lambda: own.whole("moe_num_experts", 1),
    )
    launch.late = {"training.global_batch": batch, "model.layer_changes": dense_layers}
    launch.late["model.mlp_bias"] = lambda: own.switch("use_bias_in_mlp", not is_llama) or None
    launch.devices, launch.split = lambda: own.whole("global_num_gpus") or devices(), split


NEMO = Launcher(
    "NeMo",
    lambda own: (
        _has(own, "trainer.", "model.")
        and not _has(own, "model.model_config.")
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
        or (_has(own, "model.") and own.keys() & _BRIDGE_KEYS)
        or ("recipe" in own and _has(own, "train.") | _has(own, "model.") | ("mode" in own))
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
NANOTRON = Launcher(
    "nanotron",
    lambda own: (
        _has(own, "parallelism.") and (_has(own, "tokens.") or "parallelism.pp_engine" in own)
    ),
    sections=(),
    names={
        "num_layers": "model.model_config.num_hidden_layers",
        "hidden_size": "model.model_config.hidden_size",
        "ffn_hidden_size": "model.model_config.intermediate_size",
        "num_attention_heads": "model.model_config.num_attention_heads",
        "num_query_groups": "model.model_config.num_key_value_heads",
        "vocab_size": "model.model_config.vocab_size",
        "add_qkv_bias": "model.model_config.attention_bias",
        "sliding_window": "model.model_config.sliding_window_size",
        "num_experts": "model.model_config.moe_config.num_experts",
        "moe_router_topk": "model.model_config.moe_config.top_k",
        "moe_ffn_hidden_size": "model.model_config.moe_config.moe_intermediate_size",
        "reset_attention_mask": "model.model_config._use_doc_masking",
        "pipeline_model_parallel_size": "parallelism.pp",
        "tensor_model_parallel_size": "parallelism.tp",
        "context_parallel_size": "parallelism.context_parallel_size",
        "expert_model_parallel_size": "parallelism.expert_parallel_size",
        "use_distributed_optimizer": "optimizer.zero_stage",
        "grad_reduce_in_fp32": "optimizer.accumulate_grad_in_fp32",
        "seq_length": "tokens.sequence_length",
        "micro_batch_size": "tokens.micro_batch_size",
    },
    defaults="swiglu normalization=rmsnorm position_embedding_type=rope add_bias_linear=false "
    "attention_backend=flash hidden_dropout=0 attention_dropout=0 overlap_grad_reduce "
    "moe_token_dispatcher_type=alltoall moe_grouped_gemm moe_ffn_hidden_size=1408",
    adapt=_nanotron,
)
NEOX = Launcher(
    "GPT-NeoX",
    lambda own: own.keys() & {"pipe_parallel_size", "pos_emb", "no_weight_tying"},
    names={
        "tensor_model_parallel_size": "model_parallel_size",
        "untie_embeddings_and_output_weights": "no_weight_tying",
        "num_key_value_heads": "num_kv_heads",
        "add_bias_linear": "use_bias_in_attn_linear",
        "qk_layernorm": "use_qk_layernorm",
        "cpu_optimizer": "zero_optimization.offload_optimizer.device|zero_optimization.cpu_offload",
        "recompute_num_layers": "checkpoint_num_layers",
        "zero_stage": "zero_optimization.stage",
        "topk": "moe_top_k",
        "sliding_window": "sliding_window_width",
        "optimizer": "optimizer.type",
    },
    defaults="deepspeed zero_stage=0 hidden_dropout=0 attention_dropout=0 recompute_method=uniform "
    "moe_token_dispatcher_type=allgather moe_grouped_gemm",
    adapt=_neox,
    effects={
        "gpt_j_residual": "attention and the MLP side by side, with one all-reduce for both",
        "zero_optimization.offload_param.device": "weights in host memory",
        "train_impl": "the step is priced as one of pretraining",
        "te_fp8_mha": "FP8 products",
    },
)
ARGUMENTS = Launcher(
    "Megatron",
    lambda own: sum(name.endswith(_MEGATRON_KEYS) for name in own) > 2,
    sections=(
        "",
        "args.",
        "model_args.",
        "language_model.",
        "model_parallel.",
        "model.",
        "training.",
    ),
)
