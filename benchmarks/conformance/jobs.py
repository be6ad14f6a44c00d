"""Seeded jobs across dense, expert and hybrid models, and across the keys that `plan` searches."""

import random
from collections.abc import Iterator

import pipesim
from pipesim.spec.scenario import Scenario
from pipesim.spec.settings import with_changes

MODELS = (
    *("llama3-8b", "llama3-70b", "gpt3-175b", "qwen3-4b", "qwen2.5-7b", "mixtral-8x7b"),
    *("qwen3-30b-a3b", "deepseek-v2-lite", "deepseek-v3", "gpt-oss-20b", "glm-4.5-air"),
    *("qwen3-next-80b-a3b", "nemotron3-nano-30b-a3b"),
)
LAYOUTS = {
    "parallel.pp": (1, 2, 2, 4, 4, 8),
    "parallel.tp": (1, 1, 2, 4, 8),
    "parallel.cp": (1, 1, 1, 2),
    "parallel.ep": (1, 2, 8, 16),
    "parallel.zero": (0, 1, 1, 1, 2, 3),
    "training.micro_batch": (1, 2),
    "schedules": ("1f1b", "interleaved"),
}
TECHNIQUES = {  # each is drawn for one job in five
    "parallel.etp": (1, 2),
    "parallel.dispatcher": ("allgather", "deepep", "hybridep"),
    "parallel.ep_overlap": (True,),
    "parallel.cp_kind": ("all_to_all", "hybrid"),
    "parallel.sequence_parallel": (False,),
    "parallel.tp_overlap": (True,),
    "parallel.zero_group": (2, 4),
    "parallel.layers_per_stage": ("balanced",),
    "model.mtp_layers": (1,),
    "training.dtype": ("fp8", "fp8", "fp16"),
    "training.fp8_recipe": ("tensorwise", "blockwise", "mxfp8"),
    "training.recompute": ("full", "selective"),
    "training.recompute_modules": (["moe_act", "layernorm"], ["mlp", "moe"], ["mla_up_proj"]),
    "training.offload_modules": (["expert_fc1"], ["core_attn", "attn_proj"], ["attn_proj"]),
    "training.cuda_graphs": (["attn"], ["moe_router", "moe_preprocess"], ["full_iteration"]),
    "training.optimizer": ("muon",),
    "training.offload_optimizer": (True,),
    "training.master_dtype": ("bf16", "fp16"),
}


def open_job(draw: random.Random, models=MODELS, framework="megatron") -> dict:
    devices = draw.choice((64, 128, 256))
    return {
        "model": draw.choice(models),
        "cluster": {"accelerator": draw.choice(("h100", "b200")), "devices": devices},
        "training": {"framework": framework, "seq_len": 4096, "global_batch": 2 * devices},
    }


def drawn(seed: int, keys=None, **how) -> Iterator[Scenario]:
    """Valid scenarios, which a framework may or may not launch."""
    draw = random.Random(seed)
    while True:
        changes = {key: draw.choice(values) for key, values in (LAYOUTS | (keys or {})).items()}
        if not keys:
            changes |= {k: draw.choice(v) for k, v in TECHNIQUES.items() if draw.random() < 0.2}
        try:
            yield pipesim.load(with_changes(open_job(draw, **how), changes))
        except pipesim.ScenarioError:
            continue


def planned(seed: int) -> Iterator[Scenario]:
    draw = random.Random(seed)
    while True:
        yield from (pipesim.load(plan.scenario) for plan in pipesim.plan(open_job(draw)))
