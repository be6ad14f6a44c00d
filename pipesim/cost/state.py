"""What a rank holds for the whole step."""

from __future__ import annotations

from pipesim.cost.buckets import Runs, shares
from pipesim.cost.replicas import Replicas
from pipesim.cost.setup import BYTES_OF_DTYPE, FP32_BYTES, Setup
from pipesim.cost.table import RankCost
from pipesim.cost.update import moment_bytes, update_s
from pipesim.spec.document import Training
from pipesim.units import GIB

FP8_COPY_BYTES = 2  # Transformer Engine casts a weight by rows and by columns


def least_bytes(training: Training) -> tuple[float, float, float]:
    """No framework keeps less per parameter. ZeRO level n shards the last n of these.

    They are weights, gradients, and the moments with what a master copy adds.
    """
    if training.lora or training.frozen_layers:
        return 2, 0, 0
    moments = 2 * BYTES_OF_DTYPE[training.moment_dtype]
    if training.optimizer == "muon":
        moments = min(moments, FP32_BYTES)
    master = 2 * (training.master_dtype in (None, "fp32"))  # FSDP's 16-bit one is the weight
    return 2, 2, 0 if training.offload_optimizer else moments + master


def rank_cost(
    replicas: Replicas, runs: Runs, layers: Runs, carried_bytes: float, accumulates: bool
) -> RankCost:
    """`runs` are all the rank's blocks, and `layers` the transformer layers among them."""
    setup = replicas.setup
    work, framework, device = setup.work, setup.framework, setup.work.accelerator
    own = replicas.own_elements(shares(runs)[0])
    static = _model_state(replicas, runs, layers, accumulates)
    static["buffers"] = carried_bytes + _buffer_bytes(replicas, runs, layers)
    clearing_s = setup.kernels.stream_s(static["gradients"])
    partial_bytes = sum(count * block.partial_bytes for block, count in runs)
    summing_s = setup.network.seconds("all_reduce", partial_bytes, setup.tensor_group)
    widens_gradients = setup.gradient_bytes < setup.master_bytes and not work.offload_optimizer
    communicators = sum(
        size > 1 for size in (setup.ranks, work.tp, work.cp, work.ep, replicas.count)
    )
    outside_gib = device.context_gib + communicators * device.communicator_gib
    stepping_s = update_s(replicas, own, layers) + framework.step_ms * 1e-3
    return RankCost(
        static_bytes=static,
        update_s=summing_s + stepping_s + clearing_s,
        update_scratch_bytes=own * FP32_BYTES * widens_gradients,
        capacity_bytes=device.memory_gib * GIB,
        overhead_bytes=(outside_gib + work.unexplained_gib) * GIB,
        fragmentation=framework.fragmentation,
    )


def _model_state(
    replicas: Replicas, runs: Runs, layers: Runs, accumulates: bool
) -> dict[str, float]:
    setup, level = replicas.setup, replicas.setup.work.zero
    trained, frozen = shares(runs)
    own = replicas.own_elements(trained)
    master = own * setup.master_bytes
    weights = setup.value_bytes * (sum(trained) + sum(frozen))
    if level == 3:
        weights = setup.value_bytes * replicas.own_elements(frozen)
        if setup.framework.casts_on_gather:
            weights, master = weights + max(master, setup.value_bytes * own), 0
        else:
            weights += setup.value_bytes * own
        gathered = trained.shardable + frozen.shardable
        weights += replicas.stays_gathered * setup.value_bytes * gathered
    if replicas.traffic_level < 3 and _keeps_fp8_copies(setup):
        weights += FP8_COPY_BYTES * sum(count * sum(block.share) for block, count in layers)
    # In a pipeline FSDP sums whole gradients, and frees each as it makes the shard.
    # Without accumulation each is reduced, and so sharded, as soon as it exists.
    held = own if replicas.traffic_level >= 2 or not accumulates else sum(trained)
    optimizer = master + moment_bytes(replicas, own, layers)
    return {
        "weights": weights,
        "gradients": _gradient_bytes(replicas) * held,
        "optimizer": 0.0 if setup.work.offload_optimizer else optimizer,
    }


def _keeps_fp8_copies(setup: Setup) -> bool:
    """Beside the 16-bit weights that it trains. Frozen ones are stored in FP8 alone."""
    framework = setup.framework
    caches = framework.fp8_weight_copies or framework.family == "megatron"
    return setup.fp8 and caches and not setup.work.stores_fp8_weights(framework)


def _gradient_bytes(replicas: Replicas) -> int:
    setup, framework = replicas.setup, replicas.setup.framework
    accumulated = framework.separate_accumulator and setup.gradient_bytes > setup.value_bytes
    bucketed = framework.separate_buckets and setup.work.zero < 2 and replicas.count > 1
    summed = setup.reduce_bytes * (replicas.traffic_level < setup.work.zero)  # by FSDP, whole
    return max(setup.gradient_bytes, summed) + (accumulated or bucketed) * setup.value_bytes


def _buffer_bytes(replicas: Replicas, runs: Runs, layers: Runs) -> float:
    setup, level = replicas.setup, replicas.traffic_level
    size = setup.framework.workspace_gib * GIB
    if setup.framework.placeholder_gradients:
        shapes = sorted({shape for block, _ in layers for shape in block.matrices})
        size += setup.value_bytes * sum(rows * columns for rows, columns in shapes)
    if setup.sequence_parallel:  # the gathered input of a product, and staging for its chunks
        size += setup.hidden_bytes * (5 if setup.work.tp_overlap else 1)
    if level < 2:
        return size
    # Whole for a while: the weights of the block in use and of the next, and one block's gradients.
    blocks = [block for block, count in runs for _ in range(min(count, 2))]
    weights = sorted(block.share.shardable + block.frozen.shardable for block in blocks)
    size += (level == 3) * setup.value_bytes * sum(weights[-2:])
    return size + setup.reduce_bytes * max((block.share.shardable for block in blocks), default=0)
