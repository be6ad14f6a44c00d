"""The cost of one block (a layer, the embedding or the head) for one micro-batch.

Blocks add up: a stage's times and held bytes are the sums over its blocks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipesim.cost.operators import FORWARD, INPUT, WEIGHT, Exchange, Redone, Tally, Tensor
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
    hidden_in_pair_s: tuple[float, float]  # of the forward's and the backward's expert traffic
    held_bytes: float
    kept_bytes: float
    scratch_bytes: tuple[float, ...]  # above what the block holds when the pass reaches it
    flops: float
    tensors: tuple[Tensor, ...]  # those that are trained
    matrices: frozenset[tuple[float, float]]
    share: Share
    frozen: Share
    partial_bytes: float  # gradients that tensor-parallel devices sum once a step
    exchanges: tuple[tuple[Exchange, ...], ...]


class _Work(NamedTuple):
    """A pass as the device would run it if the host were never late, and the host's own time."""

    time: PassTime
    launching_s: float


def make_block(tally: Tally, replicas: Replicas, redo: Redo = "none", offload: float = 0) -> Block:
    """`offload` is the share of what the block holds that waits in host memory."""
    setup, slices = tally.setup, tally.setup.work.interleave_num
    trained = tally.tuned + tally.tensors * tally.trains
    share, frozen = replicas.share(trained), replicas.share(tally.tensors * (not tally.trains))
    redone = _recomputation(tally, redo)
    held = tally.saved_bytes - redone.freed_bytes
    away = min(held, offload * held + tally.offloaded_bytes * (redo != "full"))
    passes, exchanges = [], []
    for phases in _PHASES_OF_PASS:
        again = redone if INPUT in phases else Redone()
        own = [e for e in tally.exchanges if e.phase in phases] + list(again.exchanges)
        own = [e._replace(repeats=e.repeats * slices) for e in own] if slices > 1 else own
        compute_s = slices * sum(tally.seconds[phase] for phase in phases)
        recompute_s = slices * again.seconds
        own += replicas.pass_exchanges(share, frozen, phases, compute_s + recompute_s)
        if away and phases != (WEIGHT,):
            copy_s = setup.network.host_copy_s(slices * away)  # beside a neighbouring block
            overlap = setup.framework.prefetch_overlap
            recompute_s += _exposed_s(copy_s, overlap, beside_s=compute_s + recompute_s)
        traffic = _traffic_s(setup, own, compute_s + recompute_s, len(phases) > 1)
        awaited = slices * (tally.awaited_launches * (FORWARD in phases) + again.awaited_launches)
        launches = slices * (sum(tally.launches[phase] for phase in phases) + again.launches)
        launches += sum(exchange.launches * exchange.repeats for exchange in own)
        time = PassTime(compute_s, recompute_s, *traffic, host_s=awaited * setup.launch_s)
        passes.append(_Work(time, launches * setup.launch_s))
        exchanges.append(tuple(own))
    forward, input_grad, weight_grad = tally.scratch_bytes
    partial = [tensor for tensor in trained if tensor.partial and setup.work.tp > 1]
    restored = tally.saved_bytes - held + 2 * away  # a neighbour's copy is under way too
    scratch = (forward + restored, restored + input_grad + weight_grad, restored + input_grad)
    return Block(
        times=tuple(map(_with_host, passes)),
        hidden_in_pair_s=_hidden_in_pair_s(tally, *passes[:2]),
        held_bytes=slices * (held - away),
        kept_bytes=slices * tally.kept_bytes,
        scratch_bytes=(*(slices * size for size in scratch), weight_grad),
        flops=slices * tally.flops,
        tensors=tuple(trained),
        matrices=frozenset(tally.matrices),
        share=share,
        frozen=frozen,
        partial_bytes=setup.gradient_bytes * replicas.own_elements(replicas.share(partial)),
        exchanges=tuple(exchanges),
    )


def _recomputation(tally: Tally, redo: Redo) -> Redone:
    setup = tally.setup
    if redo == "none" and "core_attn" not in setup.work.recompute_modules:
        return _within_saved(tally, tally.redone)
    forward = tuple(exchange for exchange in tally.exchanges if exchange.phase == FORWARD)
    seconds, freed = tally.seconds[FORWARD], tally.saved_bytes - setup.own_hidden_bytes
    whole = Redone(seconds, tally.launches[FORWARD], tally.awaited_launches, forward, freed)
    if redo == "full" and setup.framework.recompute_stops_early and tally.tail_s:
        last_sum = setup.work.tp > 1  # the last product's collective is skipped with it
        kept = forward[: len(forward) - last_sum]
        return whole._replace(seconds=seconds - tally.tail_s, exchanges=kept)
    if redo == "full":
        return whole
    if redo == "selective" and setup.framework.selective_recompute == "operators":
        return whole._replace(
            seconds=seconds - tally.stored_s,
            exchanges=tuple(e for e in forward if e.collective == "all_gather"),
            freed_bytes=freed - tally.stored_bytes,
        )
    ring = tuple(exchange for exchange in forward if exchange.cause == "context")
    core = Redone(tally.core_s, tally.core_launches, 0, ring, tally.core_bytes)
    return _within_saved(tally, tally.redone.plus(core) if tally.core_s else tally.redone)


def _within_saved(tally: Tally, redone: Redone) -> Redone:
    """A frozen matrix saves no input, so there may be less to free."""
    return redone._replace(freed_bytes=min(redone.freed_bytes, tally.saved_bytes))


def _exposed_s(traffic_s: float, overlap: float, beside_s: float) -> float:
    """`overlap` of the traffic hides, as far as the compute beside it lasts."""
    return traffic_s - overlap * min(traffic_s, beside_s)


def _traffic_s(
    setup: Setup, exchanges: list[Exchange], compute_s: float, whole_backward: bool
) -> tuple[float, float, float, float]:
    """What the pass waits for, by cause."""
    exposed = dict.fromkeys(("tensor", "context", "expert", "data"), 0.0)
    for exchange in exchanges:
        seconds = exchange.seconds or setup.network.seconds(
            exchange.collective, exchange.payload_bytes, exchange.group
        )
        if whole_backward or not exchange.needs_whole_backward:
            seconds = _exposed_s(seconds, exchange.overlap, exchange.beside_s)
        exposed[exchange.cause] += exchange.repeats * seconds
    # One slice's traffic runs beside another's compute; the first and the last have no partner.
    slices, waiting_s = setup.work.interleave_num, exposed["tensor"] + exposed["expert"]
    if slices > 1 and waiting_s:
        hidden_s = min(waiting_s, compute_s) * setup.framework.prefetch_overlap
        for cause in ("tensor", "expert"):
            exposed[cause] *= 1 - hidden_s / waiting_s * (slices - 1) / slices
    return exposed["tensor"], exposed["context"], exposed["expert"], exposed["data"]


def _with_host(work: _Work) -> PassTime:
    device_s = work.time.total_s
    starved_s = _longer_s(device_s, work.launching_s) - device_s
    return work.time._replace(host_s=work.time.host_s + max(0.0, starved_s))


def _longer_s(device_s: float, host_s: float) -> float:
    """The host queues kernels ahead of the device, so its time shows only where it is longer."""
    shorter_s, longer_s = sorted((device_s, host_s))
    return longer_s and longer_s * (1 + (shorter_s / longer_s) ** HOST_CORNER) ** (1 / HOST_CORNER)


def _hidden_in_pair_s(tally: Tally, forward: _Work, backward: _Work) -> tuple[float, float]:
    """A forward and a backward run layer against layer, in three windows.

    Both dispatches lie beside the two passes' experts and the wait for their token counts, and
    each combine beside the rest of the other pass. No traffic hides in time that launching needs.
    """
    one, other = forward.time, backward.time
    if not (traffic_s := one.expert_s + other.expert_s):
        return 0.0, 0.0
    slices = tally.setup.work.interleave_num
    routed_s = slices * tally.routed_s[FORWARD], slices * sum(tally.routed_s[INPUT:])
    dispatch_share = min(1.0, 2 * (sum(routed_s) + one.host_s + other.host_s) / traffic_s)
    hidden = [
        own.expert_s / 2 * dispatch_share
        + min(own.expert_s / 2, beside.compute_s + beside.recompute_s - beside_routed_s)
        for own, beside, beside_routed_s in ((one, other, routed_s[1]), (other, one, routed_s[0]))
    ]
    apart_s = _with_host(forward).total_s + _with_host(backward).total_s
    most_s = tally.setup.framework.pair_overlap * sum(hidden)
    device_s = one.total_s + other.total_s - most_s
    saved_s = apart_s - _longer_s(device_s, forward.launching_s + backward.launching_s)
    scale = min(max(saved_s, 0.0), most_s) / sum(hidden)
    return scale * hidden[0], scale * hidden[1]
