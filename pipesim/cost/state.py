"""What a rank holds for the whole step, and its optimizer step, which is Adam's."""

from __future__ import annotations

from pipesim.cost.buckets import Runs
from pipesim.cost.replicas import Replicas, Share
from pipesim.cost.setup import BYTES_OF_DTYPE, FP32_BYTES, Setup
from pipesim.cost.table import RankCost
from pipesim.spec.document import Training
from pipesim.units import GIB


def least_bytes(training: Training) -> tuple[float, float, float]:
    """No framework keeps less per parameter. ZeRO level n shards the last n of these.

    They are weights, gradients, and Adam's moments with what a master copy adds.
    """
    return 2, 2, 2 * BYTES_OF_DTYPE[training.moment_dtype] + 2


def rank_cost(replicas: Replicas, runs: Runs, layers: Runs, receive_bytes: float) -> RankCost:
    """`runs` are all the rank's blocks, and `layers` the transformer layers among them."""
    setup, framework, device = (
        replicas.setup,
        replicas.setup.framework,
        replicas.setup.work.accelerator,
    )
    share = Share.total((block.share, count) for block, count in runs)
    elements, own = sum(share), replicas.own_elements(share)
    static = _model_state(replicas, elements, own)
    if replicas.stays_gathered:
        static["weights"] += (setup.work.zero == 3) * setup.value_bytes * share.shardable
        static["gradients"] += (setup.work.zero >= 2) * setup.reduce_bytes * share.shardable
    if setup.fp8 and framework.fp8_weight_copies and replicas.traffic_level < 3:
        static["weights"] += 2 * sum(count * sum(block.share) for block, count in layers)
    static["buffers"] = receive_bytes + _buffer_bytes(replicas, runs, layers)
    spared = 2 * (2 * FP32_BYTES - setup.moment_bytes)  # the moments are read and written
    moved = own * max(0.0, framework.update_traffic_bytes - spared)
    moved += static["gradients"]  # which are then cleared
    work = setup.work
    partial_bytes = sum(count * block.partial_bytes for block, count in runs)
    summing_s = setup.network.seconds("all_reduce", partial_bytes, setup.tensor_group)
    communicators = sum(
        size > 1 for size in (setup.ranks, work.tp, work.cp, work.ep, replicas.count)
    )
    return RankCost(
        static_bytes=static,
        update_s=summing_s + setup.kernels.stream_s(moved) + framework.step_ms * 1e-3,
        update_scratch_bytes=own * FP32_BYTES * (setup.gradient_bytes < FP32_BYTES),
        capacity_bytes=device.memory_gib * GIB,
        overhead_bytes=(device.context_gib + communicators * device.communicator_gib) * GIB,
        fragmentation=framework.fragmentation,
    )


def _model_state(replicas: Replicas, elements: float, own: float) -> dict[str, float]:
    setup, framework, level = replicas.setup, replicas.setup.framework, replicas.setup.work.zero
    master = FP32_BYTES * (setup.value_bytes < FP32_BYTES)
    weights = setup.value_bytes * (own if level == 3 else elements)
    if level == 3 and framework.casts_on_gather:
        weights, master = FP32_BYTES * own, 0
    gradients = _gradient_bytes(setup) * (own if level >= 2 else elements)
    optimizer = own * (master + setup.moment_bytes)
    return {"weights": weights, "gradients": gradients, "optimizer": optimizer}


def _gradient_bytes(setup: Setup) -> int:
    both = setup.framework.separate_accumulator and setup.gradient_bytes > setup.value_bytes
    return setup.gradient_bytes + both * setup.value_bytes


def _buffer_bytes(replicas: Replicas, runs: Runs, layers: Runs) -> float:
    setup, level = replicas.setup, replicas.setup.work.zero
    size = setup.framework.workspace_gib * GIB
    if setup.framework.placeholder_gradients:
        shapes = sorted({shape for block, _ in layers for shape in block.matrices})
        size += setup.value_bytes * sum(rows * columns for rows, columns in shapes)
    if setup.sequence_parallel:  # the gathered input of a product, and staging for its chunks
        size += setup.hidden_bytes * (5 if setup.work.tp_overlap else 1)
    if replicas.traffic_level < 2:
        return size
    # Whole for a while: the weights of the block in use and of the next, and one block's gradients.
    sizes = (block.share.shardable for block, count in runs for _ in range(min(count, 2)))
    largest = sorted(sizes, reverse=True)
    size += (level == 3) * setup.value_bytes * sum(largest[:2])
    return size + setup.reduce_bytes * sum(largest[:1])
