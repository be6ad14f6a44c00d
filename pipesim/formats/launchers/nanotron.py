"""nanotron's YAML, and its rule for sharing out the layers."""

from __future__ import annotations

import math

from pipesim.formats.imported import Imported
from pipesim.formats.launchers.launch import Launch, Launcher, has_sections


def _nanotron(launch: Launch) -> None:
    own, shape = launch.own, "model.model_config."
    if not own.given.keys() & {f"{shape}is_{kind}_config" for kind in ("llama", "qwen2")}:
        launch.refuse_model("its layers are not Llama's or Qwen2's")

    def size(*names: str) -> int:
        return math.prod(own.whole(f"parallelism.{name}", 1) for name in names)

    rounds = "tokens.batch_accumulation_per_replica"
    launch.devices = lambda: size("dp", "pp", "tp", "context_parallel_size", "expert_parallel_size")
    launch.set_dtype("model.dtype", "bf16")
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
    if has_sections(own.given, moe := f"{shape}moe_config."):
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


NANOTRON = Launcher(
    "nanotron",
    lambda own: (
        has_sections(own, "parallelism.")
        and (has_sections(own, "tokens.") or "parallelism.pp_engine" in own)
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
