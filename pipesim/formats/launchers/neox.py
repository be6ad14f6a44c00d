"""GPT-NeoX's YAML, and how DeepSpeed shares out its layers."""

from __future__ import annotations

import math
import re
from itertools import accumulate, pairwise

from pipesim.formats.imported import Undecided
from pipesim.formats.launchers.launch import Launch, Launcher
from pipesim.spec import values
from pipesim.spec.job import even_split

# The items before and after the layers that DeepSpeed shares out with them. The usual method goes
# by name, and so counts the two reshapes that have "transformer" in theirs.
_NEOX_ENDS = {"type:transformer|mlp": (1, 1), "type:transformer": (1, 1), "uniform": (2, 3)}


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
