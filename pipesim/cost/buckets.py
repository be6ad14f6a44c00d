"""A stage's once-a-step traffic: gradients fused into buckets, and the gather of its weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from pipesim.cost.blocks import Block
from pipesim.cost.operators import Tensor
from pipesim.cost.replicas import Replicas, Share
from pipesim.cost.table import Bucket, StageSync
from pipesim.schedule.actions import Pass
from pipesim.units import MIB

Runs = Sequence[tuple[Block, int]]  # a stage in model order: blocks, each with its repeat count
DEFAULT_BUCKET_PARAMETERS = 40e6  # Megatron's, or a million for each replica if that is more
DEFAULT_TASKS = 8  # fixed, so that all splits of a model share one task graph
MAX_TASKS = 64  # neighbouring buckets beyond this share a task, and each pays its latency


def shares(runs: Runs) -> tuple[Share, Share]:
    """The trained parameters and the frozen ones."""
    trained = Share.total((block.share, count) for block, count in runs)
    return trained, Share.total((block.frozen, count) for block, count in runs)


def stage_sync(replicas: Replicas, runs: Runs, is_first: bool) -> StageSync:
    if replicas.count == 1:
        return StageSync()
    work = replicas.setup.work
    share, frozen = shares(runs)
    pieces = 1
    if work.bucket_mib or work.bucket_ends:
        buckets, pieces = _chosen_buckets(replicas, runs)
    elif is_first and replicas.overlaps_reduction:
        buckets, pieces = _default_buckets(replicas, runs)
    else:
        buckets = [_bucket(replicas, share)]
    gathers = replicas.step_gathers(share, frozen)
    gather_s = replicas.seconds(gathers, pieces)
    # The forward starts after the first piece, and cannot end before the last has arrived.
    forward_s = sum(count * block.times[Pass.FORWARD].total_s for block, count in runs)
    first_block_s = replicas.seconds(replicas.step_gathers(*shares(runs[:1])))
    lead_s = max(gather_s / pieces, first_block_s * is_first, gather_s - forward_s)
    return StageSync(
        buckets=tuple(buckets) if _reduces(replicas, share) else (),
        gather_s=gather_s,
        gather_lead_s=min(lead_s, gather_s),
        port=replicas.port,
    )


def _reduces(replicas: Replicas, share: Share) -> bool:
    """An empty stage keeps its free task if others have one, which keeps the graph the same."""
    return bool(replicas.step_reductions(share)) or replicas.traffic_level < 2


def _bucket(replicas: Replicas, share: Share, ready_share: float = 1.0, pieces: int = 1) -> Bucket:
    messages = replicas.step_reductions(share)
    size = sum(size for _, size, _ in messages)
    return Bucket(replicas.seconds(messages, pieces), ready_share, size)


def _default_buckets(replicas: Replicas, runs: Runs) -> tuple[list[Bucket], int]:
    """Megatron cuts only the first stage. The embedding's gradient is complete last."""
    (embedding, _), *layers = runs
    parts = DEFAULT_TASKS - 1
    part = Share.total((block.share, count / parts) for block, count in layers)
    pieces = max(1, round(sum(part) / max(DEFAULT_BUCKET_PARAMETERS, 1e6 * replicas.count)))
    layers_s = sum(count * block.times[Pass.BACKWARD].total_s for block, count in layers)
    layers_end = layers_s / (layers_s + embedding.times[Pass.BACKWARD].total_s or 1)
    each = _bucket(replicas, part, pieces=pieces)
    buckets = [each._replace(ready_share=layers_end * (n + 1) / parts) for n in range(parts)]
    return [*buckets, _bucket(replicas, embedding.share)], 1 + (parts * pieces if layers else 0)


def _chosen_buckets(replicas: Replicas, runs: Runs) -> tuple[list[Bucket], int]:
    tensors, ready_shares = _backward_order(runs)
    if not tensors:
        return [Bucket(0.0)], 1
    cuts = _cuts(replicas, tensors)
    buckets = [
        _bucket(replicas, replicas.share(tensors[start:end]), ready_shares[end - 1])
        for start, end in pairwise(cuts)
    ]
    step = math.ceil(len(buckets) / MAX_TASKS)
    merged = [buckets[start : start + step] for start in range(0, len(buckets), step)]
    return [
        Bucket(
            sum(b.seconds for b in some), some[-1].ready_share, sum(b.message_bytes for b in some)
        )
        for some in merged
    ], len(buckets)


def _backward_order(runs: Runs) -> tuple[list[Tensor], list[float]]:
    """The tensors as their gradients complete, and the share of the backward done by then."""
    tensors, done_s = [], [0.0]
    for block, count in reversed(runs):
        per_element_s = block.times[Pass.BACKWARD].total_s / (sum(block.share) or 1)
        for tensor in block.tensors[::-1] * count:
            tensors.append(tensor)
            done_s.append(done_s[-1] + tensor.elements * per_element_s)
    return tensors, [seconds / done_s[-1] for seconds in done_s[1:]]


def _cuts(replicas: Replicas, tensors: list[Tensor]) -> list[int]:
    """Where buckets start and end among the tensors, which are in backward order."""
    work, count = replicas.setup.work, len(tensors)
    if work.bucket_ends:
        return sorted({0, count, *(count - 1 - end for end in work.bucket_ends if end < count)})
    limit = (work.bucket_mib or math.inf) * MIB / replicas.setup.reduce_bytes
    cuts, filled = [0], 0.0
    for position, tensor in enumerate(tensors):
        if filled and filled + tensor.elements > limit:
            cuts.append(position)
            filled = 0.0
        filled += tensor.elements
    return [*cuts, count]
