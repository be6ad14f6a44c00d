"""The launchers of fine-tuning and reinforcement learning: ms-swift, slime and verl."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from pipesim.errors import InputError
from pipesim.formats.imported import Undecided
from pipesim.formats.launchers.launch import Launch, Launcher
from pipesim.formats.megatron.job import MOMENTS
from pipesim.formats.shell import unknown
from pipesim.spec import values
from pipesim.spec.workload import divisors

_ONLY_TRAINING = "generation and the other models of the loop: this is one training step"
# These park the state during generation, and do not lower a step's peak.
_PARKED = {
    "param_offload",
    "grad_offload",
    "optimizer_offload",
    "offload_model",
    "offload_optimizer",
}
_USUAL = "use_distributed_optimizer attention_backend=flash moe_token_dispatcher_type=alltoall"


def swift_devices(environment: Mapping[str, str]) -> int:
    sizes = {name: environment.get(name, "") for name in ("NPROC_PER_NODE", "NNODES")}
    if causes := unknown.causes(*sizes.values()):
        raise Undecided(f"the count depends on {unknown.describe(causes)}")
    try:
        return values.whole(sizes["NPROC_PER_NODE"]) * values.whole(sizes["NNODES"] or 1)
    except ValueError:
        raise Undecided("the script sets no NPROC_PER_NODE that is a count") from None


def _swift(launch: Launch) -> None:
    own, imported = launch.own, launch.imported
    launch.name_model(next((key for key in ("model", "load") if key in own.given), "mcore_model"))
    if not own.given.keys() & {"torch_dtype", "bf16", "fp16"}:
        imported.assumed.append("bf16, for the type that the model's config names")

    def stated(*dtypes: str) -> bool:
        return own.word("torch_dtype", "bfloat16").removeprefix("torch.") in dtypes

    def rank() -> int:
        resumes = any(map(own.has, ("adapters", "mcore_adapter")))
        return own.whole("lora_rank", 8) * (resumes or "lora" in own.word("tuner_type|train_type"))

    def frozen_layers() -> int:
        share = 0 if rank() else own.read("freeze_parameters_ratio", values.number, 0)
        return int(share and share * imported.count("model.layers"))

    def length() -> int:
        """Where the model generates, the limit is the prompt's."""
        generates = own.word("rlhf_type") in ("grpo", "gkd")
        limit = own.whole("packing_length") or own.required("max_length")
        return limit + generates * own.whole("max_completion_length", 512)

    def sequences(name: str) -> int:
        """A sample of preferences is two sequences, and a pack holds both."""
        is_paired = own.word("rlhf_type") in ("dpo", "rm") and not own.switch("packing")
        return launch.given.required(name) * (1 + is_paired)

    launch.derive(
        fp16=lambda: own.switch("fp16", stated("float16", "float32")),  # as ms-swift has it
        bf16=lambda: not launch.given.switch("fp16") and own.switch("bf16", stated("bfloat16")),
        use_distributed_optimizer=lambda: False if "muon" in own.word("optimizer") else None,
        lora_r=rank,
        frozen_layers=frozen_layers,
        seq_length=length,
        **{name: partial(sequences, name) for name in ("micro_batch_size", "global_batch_size")},
    )
    launch.given.consulted |= _PARKED
    imported.unmodelled += [_ONLY_TRAINING] * ("rlhf_type" in own.given)
    launch.note_length_limit()


def _slime(launch: Launch) -> None:
    own = launch.own

    def length() -> int:
        if own.switch("use_dynamic_batch_size"):
            return own.required("max_tokens_per_gpu") * own.whole("context_parallel_size", 1)
        return own.required("rollout_max_context_len")

    def batch() -> int:
        samples = own.whole("n_samples_per_prompt", 1)
        return own.whole("global_batch_size") or (
            own.required("rollout_batch_size") * samples // own.whole("num_steps_per_rollout", 1)
        )

    launch.devices = lambda: (
        own.whole("actor_num_nodes", 1) * own.whole("actor_num_gpus_per_node", 8)
    )
    launch.derive(bf16=lambda: not own.switch("fp16"), seq_length=length, global_batch_size=batch)
    launch.derive(micro_batch_size=lambda: 1 if own.switch("use_dynamic_batch_size") else None)
    if own.given.get("moe_token_dispatcher_type") == ["allgather"]:
        launch.derive(moe_token_dispatcher_type=lambda: "alltoall")
    if "num_layers" not in own.given:
        launch.name_model("hf_checkpoint")
    if "spec" in own.given:
        launch.imported.unmodelled.append("--spec: the layers are taken from the other flags")
    launch.imported.unmodelled.append(_ONLY_TRAINING)
    launch.note_length_limit()


_ACTOR, _MODEL = "actor_rollout_ref.actor.", "actor_rollout_ref.model."
_VERL_LOSS_CHUNKS = 16  # its kernel takes 9,504 words at a time, of some 150,000
_MEGATRON_ENGINE = re.compile(
    r"\.megatron\.|(engine|strategy) megatron|megatron_trainer|engine\.pipeline_model"
)


def _verl(launch: Launch) -> None:
    own, imported = launch.own, launch.imported
    is_loop = any(name.startswith("actor_rollout_ref.") for name in own.given)
    words = " ".join(f"{name} {' '.join(value)}" for name, value in own.given.items())
    if re.search(r"engine( mlite|\.tp )", words):
        raise InputError("uses verl's mlite engine, which pipesim does not read; write a scenario")
    if not _MEGATRON_ENGINE.search(words):
        problem = "does not use verl's Megatron engine; for FSDP, write a scenario with pp: 1"
        raise InputError(f"{problem}, zero: 3 and framework: torch")

    def length() -> int:
        if not is_loop:
            return own.whole("data.max_length", 1024)
        return own.whole("data.max_prompt_length", 512) + own.whole("data.max_response_length", 512)

    def batch() -> int:
        if not is_loop:
            return own.whole("data.train_batch_size", 256)
        samples = own.whole("actor_rollout_ref.rollout.n", 1)
        return own.whole(f"{_ACTOR}ppo_mini_batch_size", 256) * samples

    def micro_batch() -> int | None:
        """With a budget of tokens: as many sequences of the full length as it holds."""
        if not own.switch(f"{_ACTOR if is_loop else 'data.'}use_dynamic_bsz", not is_loop):
            return None if is_loop else own.whole("data.micro_batch_size_per_gpu", 4)
        budget = f"{_ACTOR}ppo_max_token_len_per_gpu|data.max_token_len_per_gpu"
        tokens = own.whole(budget, 16384 if is_loop else 8192)
        tp, pp, cp = (
            launch.given.whole(f"{kind}_parallel_size", 1)
            for kind in ("tensor_model", "pipeline_model", "context")
        )
        share = 1
        with suppress(Undecided):
            is_given = "cluster.devices" in imported.changes
            devices = imported.count("cluster.devices") if is_given else launch.devices()
            # An interleaved pipeline rounds the count of micro-batches up to whole groups.
            is_interleaved = launch.given.whole("virtual_pipeline_model_parallel_size") > 1
            share = max(1, batch() * tp * (1 if is_interleaved else pp) * cp // devices)
        return max(size for size in divisors(share) if size <= max(1, tokens * cp // length()))

    def stated_devices(started: Callable[[], int] = launch.devices) -> int:
        if not is_loop and "trainer.n_gpus_per_node" not in own.given:
            return started()  # by torchrun
        return own.whole("trainer.nnodes", 1) * own.whole("trainer.n_gpus_per_node", 8)

    def predictions() -> int:
        return int(all(own.switch(f"{model}mtp.{name}") for name in ("enable", "enable_train")))

    launch.devices, model = stated_devices, _MODEL if is_loop else "model."
    launch.derive(mtp_num_layers=predictions)
    with suppress(Undecided):
        packs = own.switch(f"{model}use_remove_padding", True)
        if own.switch(f"{model}use_fused_kernels") and packs and not predictions():
            imported.settle("training.fused_loss", lambda: True)
            imported.settle("training.loss_chunks", lambda: _VERL_LOSS_CHUNKS)
    launch.name_model(f"{model}path")
    launch.unsplit_experts()
    with suppress(Undecided):
        if not launch.given.switch("use_precision_aware_optimizer"):
            launch.given.given |= {name: ["fp32"] for name in (*MOMENTS, "main_grads_dtype")}
    with suppress(Undecided):  # which is then said of the sharding
        for name in ("overlap_grad_reduce", "overlap_param_gather"):
            launch.default(name, launch.given.switch("use_megatron_fsdp"))
    launch.set_dtype(f"{_ACTOR}megatron.dtype|engine.dtype", "bf16")
    launch.derive(seq_length=length, global_batch_size=batch, micro_batch_size=micro_batch)
    launch.given.consulted |= _PARKED
    imported.unmodelled += [_ONLY_TRAINING] * is_loop
    launch.note_length_limit()


SWIFT = Launcher(
    "ms-swift",
    lambda own: own.keys() & {"tuner_type", "train_type"} or {"model", "dataset"} <= own.keys(),
    names={"lora_target_modules": "target_modules"},
    defaults=f"{_USUAL} recompute_granularity=selective micro_batch_size=1 global_batch_size=16 "
    "moe_grouped_gemm cross_entropy_loss_fusion expert_tensor_parallel_size=1",
    adapt=_swift,
    effects={
        "modules_to_save|trainable_parameters|trainable_parameters_regex": "more trained weights",
        "target_regex": "every matrix is taken to have an adapter",
        "adapters": "the rank is taken from --lora_rank, and not from the adapter's own config",
        "task_type": "the head is taken to be a language model's",
        "megatron_extra_kwargs": "the settings in it are not read",
        "mtp_shared_weights": "each prediction layer is taken to have its own",
    },
)
SLIME = Launcher(
    "slime",
    lambda own: own.keys() & {"actor_num_nodes", "actor_num_gpus_per_node", "rollout_batch_size"},
    defaults=f"{_USUAL} micro_batch_size=1",
    adapt=_slime,
    effects={"only_train_params_name_list": "every weight is taken as trained"},
)
VERL = Launcher(
    "verl",
    lambda own: any(
        name.startswith(("actor_rollout_ref.", "trainer.n_gpus_per_node", "engine.pipeline_model"))
        for name in own
    ),
    sections=(
        *(f"{_ACTOR}megatron.", f"{_ACTOR}megatron.override_transformer_config."),
        *(f"{_ACTOR}megatron.override_ddp_config.", "engine.override_ddp_config."),
        *(f"{_ACTOR}optim.", f"{_ACTOR}optim.override_optimizer_config."),
        *("engine.", "engine.override_transformer_config."),
        *("optim.", "optim.override_optimizer_config."),
    ),
    names={
        "micro_batch_size": f"{_ACTOR}ppo_micro_batch_size_per_gpu|data.micro_batch_size_per_gpu",
        "lora_r": f"{_MODEL}lora.rank|model.lora.rank",
        "lora_target_modules": f"{_MODEL}lora.target_modules|model.lora.target_modules",
    },
    defaults=f"{_USUAL} sequence_parallel moe_grouped_gemm grad_reduce_in_fp32",
    adapt=_verl,
    effects={
        f"{_MODEL}lora_rank|model.lora_rank": "only FSDP reads it; Megatron's is lora.rank",
    },
)
