"""How tokens reach their experts and come back: the copies on a device, and the traffic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from pipesim.cost.network import Collective, Group
from pipesim.cost.operators import FORWARD, INPUT, Exchange, Tally
from pipesim.cost.setup import Setup
from pipesim.model.parts import MoeSpec

COPY_KERNELS = 4
DEEPEP_NODE = 8  # devices; it knows no larger NVLink domain
_MIRRORED: dict[Collective, Collective] = {
    "all_gather": "reduce_scatter",
    "all_to_all": "all_to_all",
}


class Load(NamedTuple):
    """Of the busiest device, in bytes at the experts' width."""

    own: float  # its tokens, once each
    share: float  # what it receives, over the even share
    senders: int  # expert-tensor peers whose tokens differ, so that each needs the others'
    routed: float  # the input of its experts


class Dispatch(NamedTuple):
    """One way. The combine mirrors it, and the backward has both again."""

    copied_bytes: float  # read and written in sorting tokens by expert
    exchanges: list[Exchange]


def add_dispatch(tally: Tally, part: MoeSpec, load: Load) -> None:
    setup, framework = tally.setup, tally.setup.framework
    copied_bytes, there = DISPATCHERS[setup.work.dispatcher](setup, part, load)
    moved = 2 * copied_bytes * framework.copy_traffic
    sorts = setup.work.dispatcher in ("alltoall", "allgather")
    launches = framework.dispatch_launches + sorts * framework.sorting_launches
    tally.spend(FORWARD, setup.kernels.stream_s(moved, COPY_KERNELS), launches)
    tally.spend(INPUT, setup.kernels.stream_s(moved, COPY_KERNELS), launches)
    tally.need_scratch(FORWARD, load.routed)
    there = [exchange for exchange in there if exchange.group.size > 1]
    both = there + [e._replace(collective=_MIRRORED[e.collective]) for e in reversed(there)]
    tally.exchanges += both + [exchange._replace(phase=INPUT) for exchange in both]
    if (copies := setup.work.expert_tp // load.senders) > 1:  # each has a part of every output
        peers = setup.network.group(copies, 1)
        for phase in (FORWARD, INPUT):
            tally.exchanges.append(Exchange("tensor", phase, "all_reduce", load.own, peers))


def _all_to_all(setup: Setup, part: MoeSpec, load: Load) -> Dispatch:
    """Each token is copied for each of its experts, and the arrivals are sorted again."""
    work, group, sent = setup.work, setup.network.group, load.routed / load.senders
    sorts_again = part.experts > work.ep and work.ep * load.senders > 1
    exchanges = [
        Exchange("expert", FORWARD, "all_to_all", sent, group(work.ep, work.expert_tp)),
        Exchange("tensor", FORWARD, "all_gather", load.routed, group(load.senders, 1)),
    ]
    return Dispatch(load.own + sent + 2 * load.routed * sorts_again, exchanges)


def _all_gather(setup: Setup, part: MoeSpec, load: Load) -> Dispatch:
    """Every device gets all tokens of its group, and picks those of its experts."""
    group = _folded_group(setup, load)
    gathered = load.own * group.size
    exchange = Exchange("expert", FORWARD, "all_gather", gathered, group)
    return Dispatch(gathered + load.routed, [exchange])


def _deepep(setup: Setup, part: MoeSpec, load: Load) -> Dispatch:
    size, per_node = _folded_group(setup, load)
    per_node = per_node if per_node <= DEEPEP_NODE else math.gcd(per_node, DEEPEP_NODE)
    exchange = _once_per_node(setup, part, load, Group(size, per_node))
    return Dispatch(exchange.payload_bytes + load.routed, [exchange])


def _hybridep(setup: Setup, part: MoeSpec, load: Load) -> Dispatch:
    """It writes the arrivals in the order of the experts."""
    return Dispatch(load.routed, [_once_per_node(setup, part, load, _folded_group(setup, load))])


DISPATCHERS: dict[str, Callable[[Setup, MoeSpec, Load], Dispatch]] = {
    "alltoall": _all_to_all,
    "allgather": _all_gather,
    "deepep": _deepep,
    "hybridep": _hybridep,
}


def _folded_group(setup: Setup, load: Load) -> Group:
    return setup.network.group(setup.work.ep * load.senders, setup.work.expert_tp // load.senders)


def _once_per_node(setup: Setup, part: MoeSpec, load: Load, group: Group) -> Exchange:
    def copies(places: int) -> float:
        holders = min(places, setup.work.ep)  # beyond these, places hold slices of one expert
        if setup.framework.balances_in_turn and setup.work.expert_imbalance == 1:
            reached = places_reached_in_turn(holders, part.experts, part.top_k)
        else:
            reached = places_reached(
                holders, part.experts, part.top_k, part.groups, part.top_groups
            )
        return load.own * load.share * reached * places / holders

    to_nodes, to_devices = copies(group.size // group.per_node), copies(group.size)
    seconds = setup.network.two_hops_s(to_nodes, to_devices, group)
    return Exchange("expert", FORWARD, "all_to_all", to_devices, group, seconds=seconds)


def places_reached_in_turn(places: int, experts: int, top_k: int) -> float:
    """When each token takes the next `top_k` experts, which lie side by side."""
    per_place = max(1, experts // places)
    return min(places, 1 + (top_k - math.gcd(top_k, per_place)) / per_place)


@cache
def places_reached(places: int, experts: int, top_k: int, groups: int, top_groups: int) -> float:
    """How many of `places` equal shares of the experts a token needs, under uniform routing.

    The token picks `top_groups` of the groups, and `top_k` of their experts.
    """
    eligible, per_place = experts * top_groups // groups, max(1, groups // places)
    hit = 0.0
    for chosen in range(1, min(per_place, top_groups) + 1):  # of the groups in one place
        ways = math.comb(per_place, chosen) * math.comb(groups - per_place, top_groups - chosen)
        here = experts / places * chosen / per_place
        misses = (max(0.0, 1 - here / (eligible - pick)) for pick in range(min(top_k, eligible)))
        hit += ways / math.comb(groups, top_groups) * (1 - math.prod(misses))
    return places * hit
