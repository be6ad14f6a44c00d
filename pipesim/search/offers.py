"""What each framework can launch, as far as the planner chooses it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pipesim.schedule.catalog import FAMILIES
from pipesim.schedule.frameworks import unavailable
from pipesim.spec.document import Training
from pipesim.spec.model import Model

_ALL_LEVELS = (0, 1, 2, 3)


@dataclass(frozen=True)
class Offer:
    """The defaults are everything that pipesim can simulate."""

    schedules: tuple[str, ...] = tuple(FAMILIES)
    zero_levels: tuple[int, ...] = _ALL_LEVELS
    pipelined_zero_levels: tuple[int, ...] = _ALL_LEVELS
    context_parallel: bool = True
    any_split: bool = True  # else equal stages, with the embedding and the head as layers or not
    pipelines: bool = True
    recomputes: tuple[str, ...] = ("auto", "selective")  # `auto` runs from none to full
    recompute_per_stage: bool = True  # else one count of layers for all stages


# Megatron shards gradients and weights only through FSDP, which it refuses in a pipeline. Its
# --recompute-num-layers is one number, and --pipeline-model-parallel-layout dates from 2025.
_MEGATRON = Offer(pipelined_zero_levels=(0, 1), recompute_per_stage=False)
_OLDER_MEGATRON = replace(_MEGATRON, zero_levels=(0, 1), any_split=False)
_BY_PROFILE = {
    # DDP or FSDP. In a pipeline FSDP keeps the weights gathered, so its two levels run alike.
    # torchtitan has no count of recomputed layers.
    "torch": Offer(
        zero_levels=(0, 2, 3),
        pipelined_zero_levels=(0, 3),
        recomputes=("none", "selective", "full"),
    ),
    "megatron": _MEGATRON,
    "megatron-2024": _OLDER_MEGATRON,
    "megatron-2022": replace(_OLDER_MEGATRON, context_parallel=False),
    "megatron-deepspeed": replace(_OLDER_MEGATRON, schedules=("1f1b",), context_parallel=False),
}


def offer_of(training: Training, model: Model) -> Offer:
    framework = training.framework
    offer = _BY_PROFILE.get(framework.name) or _BY_PROFILE.get(framework.family, Offer())
    names = tuple(name for name in offer.schedules if not unavailable(name, framework.family))
    if framework.family == "torch" and model.tied_embeddings:  # nothing sums the two gradients
        offer = replace(offer, pipelines=False)
    if framework.family == "torch" and model.experts:  # ep is taken out of the replicas that shard
        offer = _sharded(offer)
    if framework.family == "megatron" and training.offload:
        offer = replace(offer, pipelines=False, recomputes=("none",))
    if framework.family == "megatron" and training.moment_dtype != "fp32":  # needs sharded state
        offer = _sharded(offer)
    return replace(offer, schedules=names)


def _sharded(offer: Offer) -> Offer:
    """Without level 0, which is the first."""
    return replace(
        offer,
        zero_levels=offer.zero_levels[1:],
        pipelined_zero_levels=offer.pipelined_zero_levels[1:],
    )
