"""The cost of one block (a layer, the embedding or the head) for one micro-batch.

Blocks add up: a stage's times and held bytes are the sums over its blocks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pipesim.cost.operators import FORWARD, INPUT, WEIGHT, Exchange, Tally, Tensor
from pipesim.cost.replicas import Replicas, Share
from pipesim.cost.setup import Setup
from pipesim.cost.table import PassTime

Redo = Literal["none", "selective", "full"]
HOST_CORNER = 6  # how sharply a pass turns from device-bound to host-bound
_PHASES_OF_PASS = ((FORWARD,), (INPUT, WEIGHT), (INPUT,), (WEIGHT,))


@dataclass(frozen=True, eq=False)
class Block:
    """Tuples of four are indexed by `Pass`: F, B, I, W."""

    times: tuple[PassTime, ...]
    held_bytes: float
    kept_bytes: float
    scratch_bytes: tuple[float, ...]  # above what the block holds when the pass reaches it
    flops: float
    tensors: tuple[Tensor, ...]
    matrices: frozenset[tuple[float, float]]
    share: Share
    partial_bytes: float  # gradients that tensor-parallel devices sum once a step
    exchanges: tuple[tuple[Exchange, ...], ...]


def make_block(tally: Tally, replicas: Replicas, redo: Redo = "none", offload: float = 0) -> Block:
    """`offload` is the share of what the block holds that waits in host memory."""
    setup, slices = tally.setup, tally.setup.work.interleave_num
    redone_s, redone_launches, held, redone_exchanges = _recomputation(tally, redo)
    share, away = replicas.share(tally.tensors), offload * held
    times, exchanges = [], []
    for phases in _PHASES_OF_PASS:
        redoes = INPUT in phases
        own = [exchange for exchange in tally.exchanges if exchange.phase in phases]
        own = [e._replace(repeats=e.repeats * slices) for e in own + redone_exchanges * redoes]
        compute_s = slices * sum(tally.seconds[phase] for phase in phases)
        recompute_s = slices * redone_s * redoes
        own += replicas.pass_exchanges(share, phases, compute_s + recompute_s)
        if away and phases != (WEIGHT,):
            copy_s = setup.network.host_copy_s(slices * away)  # beside a neighbouring block
            overlap = setup.framework.prefetch_overlap
            recompute_s += _exposed_s(copy_s, overlap, beside_s=compute_s + recompute_s)
        launches = slices * (sum(tally.launches[p] for p in phases) + redone_launches * redoes)
        times.append(_pass_time(setup, compute_s, recompute_s, launches, own, len(phases) > 1))
        exchanges.append(tuple(own))
    forward, input_grad, weight_grad = tally.scratch_bytes
    partial = [tensor for tensor in tally.tensors if tensor.partial and setup.work.tp > 1]
    restored = tally.saved_bytes - held + 2 * away  # a neighbour's copy is under way too
    scratch = (forward + restored, restored + input_grad + weight_grad, restored + input_grad)
    return Block(
        times=tuple(times),
        held_bytes=slices * (held - away),
        kept_bytes=slices * tally.kept_bytes,
        scratch_bytes=(*(slices * size for size in scratch), weight_grad),
        flops=slices * tally.flops,
        tensors=tuple(tally.tensors),
        matrices=frozenset(tally.matrices),
        share=share,
        partial_bytes=setup.gradient_bytes * replicas.own_elements(replicas.share(partial)),
        exchanges=tuple(exchanges),
    )


def _recomputation(tally: Tally, redo: Redo) -> tuple[float, float, float, list[Exchange]]:
    """The seconds and launches that are repeated, the bytes still held, the traffic repeated."""
    if redo == "none":
        return 0.0, 0.0, tally.saved_bytes, []
    forward = [exchange for exchange in tally.exchanges if exchange.phase == FORWARD]
    seconds, launches = tally.seconds[FORWARD], tally.launches[FORWARD]
    block_input = tally.setup.own_hidden_bytes
    if redo == "full" and tally.setup.framework.recompute_stops_early and tally.tail_s:
        last_sum = tally.setup.work.tp > 1  # the last product's collective is skipped with it
        return seconds - tally.tail_s, launches, block_input, forward[: len(forward) - last_sum]
    if redo == "full":
        return seconds, launches, block_input, forward
    if tally.setup.framework.selective_recompute == "operators":
        gathers = [exchange for exchange in forward if exchange.collective == "all_gather"]
        return seconds - tally.stored_s, launches, block_input + tally.stored_bytes, gathers
    ring = [exchange for exchange in forward if exchange.cause == "context"]
    return tally.core_s, tally.core_launches, tally.saved_bytes - tally.core_bytes, ring


def _exposed_s(traffic_s: float, overlap: float, beside_s: float) -> float:
    """`overlap` of the traffic hides, as far as the compute beside it lasts."""
    return traffic_s - overlap * min(traffic_s, beside_s)


def _pass_time(
    setup: Setup,
    compute_s: float,
    recompute_s: float,
    launches: float,
    exchanges: list[Exchange],
    whole_backward: bool,
) -> PassTime:
    exposed = dict.fromkeys(("tensor", "context", "expert", "data"), 0.0)
    for exchange in exchanges:
        seconds = setup.network.seconds(exchange.collective, exchange.payload_bytes, exchange.group)
        if whole_backward or not exchange.needs_whole_backward:
            seconds = _exposed_s(seconds, exchange.overlap, exchange.beside_s)
        exposed[exchange.cause] += exchange.repeats * seconds
        launches += exchange.repeats
    # One slice's traffic runs beside another's compute; the first and the last have no partner.
    slices, waiting_s = setup.work.interleave_num, exposed["tensor"] + exposed["expert"]
    if slices > 1 and waiting_s:
        hidden_s = min(waiting_s, compute_s + recompute_s) * setup.framework.prefetch_overlap
        for cause in ("tensor", "expert"):
            exposed[cause] *= 1 - hidden_s / waiting_s * (slices - 1) / slices
    # The host queues kernels ahead of the device, so its time shows only where it is the longer.
    device_s = compute_s + recompute_s + sum(exposed.values())
    host_s = launches * setup.framework.launch_us * 1e-6
    shorter_s, longer_s = sorted((device_s, host_s))
    corner = (1 + (shorter_s / longer_s) ** HOST_CORNER) ** (1 / HOST_CORNER) if longer_s else 1
    starved_s = longer_s * corner - device_s
    return PassTime(compute_s + max(0.0, starved_s), recompute_s, *exposed.values())
