"""The launchers of fine-tuning and reinforcement learning: ms-swift, slime and verl."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from pipesim.errors import InputError
from pipesim.formats.imported import Undecided
from pipesim.formats.launchers.launch import Launch, Launcher
from pipesim.formats.shell import unknown
from pipesim.spec import values
from pipesim.spec.workload import divisors

_ONLY_TRAINING = "generation and the other models of the loop: this is one training step"
_USUAL = "use_distributed_optimizer attention_backend=flash moe_token_dispatcher_type=alltoall"


def set_dtype(launch: Launch, name: str, default: str) -> None:
    def is_it(*spellings: str) -> bool:
        dtype = launch.own.word(name, default)
        if not dtype:
            raise Undecided(f"the file has no {name.partition('|')[0]}")
        return dtype.removeprefix("torch.").startswith(spellings)

    launch.derive(bf16=lambda: is_it("bf", "fp8"), fp16=lambda: is_it("fp16", "float16", "16"))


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
    in_fp16 = "".join(own.given.get("fp16", ["false"])[:1]).lower() in ("true", "")
    set_dtype(launch, "torch_dtype", "fp16" if in_fp16 else "bf16")
    launch.derive(
        lora_r=lambda: own.whole("lora_rank", 8) * ("lora" in own.word("tuner_type|train_type"))
    )
    if "freeze_parameters_ratio" in own.given:
        share = partial(own.read, "freeze_parameters_ratio", values.number, 0)
        launch.derive(frozen_layers=lambda: int(share() * imported.count("model.layers")))
    if "rlhf_type" in own.given:
        imported.unmodelled.append(f"{_ONLY_TRAINING}, with one sequence for each sample")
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


def _verl(launch: Launch) -> None:
    own, imported = launch.own, launch.imported
    is_loop = any(name.startswith("actor_rollout_ref.") for name in own.given)
    words = " ".join(f"{name} {' '.join(value)}" for name, value in own.given.items())
    if "megatron" not in words and "engine.pipeline_model" not in words:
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
        if not own.switch(f"{_ACTOR}use_dynamic_bsz|data.use_dynamic_bsz", default=not is_loop):
            return None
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
            share = max(1, batch() * tp * pp * cp // devices)
        return max(size for size in divisors(share) if size <= max(1, tokens * cp // length()))

    def stated_devices(started: Callable[[], int] = launch.devices) -> int:
        if not is_loop and "trainer.n_gpus_per_node" not in own.given:
            with suppress(Undecided):
                return started()  # by torchrun
        per_node = own.whole("trainer.n_gpus_per_node", 8 if is_loop else 1)
        return own.whole("trainer.nnodes", 1) * per_node

    launch.devices = stated_devices
    launch.name_model(f"{_MODEL}path" if is_loop else "model.path")
    set_dtype(launch, f"{_ACTOR}megatron.dtype|engine.dtype", "bf16")
    launch.derive(seq_length=length, global_batch_size=batch, micro_batch_size=micro_batch)
    # These park the state during generation, and do not lower a step's peak.
    launch.given.consulted |= {"param_offload", "grad_offload", "optimizer_offload"}
    imported.unmodelled += [_ONLY_TRAINING] * is_loop
    launch.note_length_limit()


SWIFT = Launcher(
    "ms-swift",
    lambda own: own.keys() & {"tuner_type", "train_type"} or {"model", "dataset"} <= own.keys(),
    names={"seq_length": "packing_length|max_length", "lora_target_modules": "target_modules"},
    defaults=f"{_USUAL} recompute_granularity=selective micro_batch_size=1 global_batch_size=16 "
    "moe_grouped_gemm cross_entropy_loss_fusion expert_tensor_parallel_size=1",
    adapt=_swift,
)
SLIME = Launcher(
    "slime",
    lambda own: own.keys() & {"actor_num_nodes", "actor_num_gpus_per_node", "rollout_batch_size"},
    defaults=f"{_USUAL} micro_batch_size=1",
    adapt=_slime,
)
VERL = Launcher(
    "verl",
    lambda own: any(
        name.startswith(("actor_rollout_ref.", "trainer.n_gpus_per_node", "engine.pipeline_model"))
        for name in own
    ),
    sections=(
        *(f"{_ACTOR}megatron.", f"{_ACTOR}megatron.override_transformer_config."),
        *(f"{_ACTOR}optim.override_optimizer_config.", f"{_ACTOR}megatron.override_ddp_config."),
        *("engine.", "engine.override_transformer_config.", "optim.override_optimizer_config."),
    ),
    names={
        "micro_batch_size": f"{_ACTOR}ppo_micro_batch_size_per_gpu|data.micro_batch_size_per_gpu",
        "lora_r": f"{_MODEL}lora.rank|{_MODEL}lora_rank|model.lora.rank|model.lora_rank",
        "lora_target_modules": f"{_MODEL}lora.target_modules|model.lora.target_modules",
        "cross_entropy_loss_fusion": f"{_MODEL}use_fused_kernels|model.use_fused_kernels",
    },
    defaults=f"{_USUAL} sequence_parallel moe_grouped_gemm",
    adapt=_verl,
)
