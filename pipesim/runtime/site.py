"""What a block may know of the device that it runs on, and of the pass at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipesim.runtime.batch import Cut
from pipesim.runtime.blocks import Block
from pipesim.runtime.devices import Device, Mesh
from pipesim.runtime.messages.lockstep import Group
from pipesim.runtime.plan import Plan
from pipesim.runtime.weights import Home

Join = Callable[[Sequence[Device]], Group]


@dataclass(frozen=True)
class Groups:
    """The devices that share a weight. `shard` × `across_shards` = `replicas`."""

    tensor: Group = field(default_factory=Group)
    replicas: Group = field(default_factory=Group)
    shard: Group = field(default_factory=Group)
    across_shards: Group = field(default_factory=Group)

    @classmethod
    def of(cls, device: Device, plan: Plan, join: Join, home: Home = None) -> Groups:
        numbering = plan.numbering(home)
        replica, slot, tensor = numbering.of(device)
        replicas = [numbering.at(device, r, slot, tensor) for r in range(numbering.replicas)]
        size = plan.sharding_of(home).size
        within = replica % size
        return cls(
            tensor=join([numbering.at(device, replica, slot, t) for t in range(numbering.tp)]),
            replicas=join(replicas),
            shard=join(replicas[replica - within :][:size]),
            across_shards=join(replicas[within::size]),
        )


@dataclass
class Site:
    """By default, that of a lone device outside any step."""

    mesh: Mesh = field(default_factory=Mesh)
    cuts_sequence: bool = False  # among context-parallel devices, or into pieces
    groups: Groups = field(default_factory=Groups)
    expert_groups: Groups = field(default_factory=Groups)
    experts: Group = field(default_factory=Group)  # which between them hold each expert once
    context: Group = field(default_factory=Group)  # which between them hold each token once
    pipeline: Group = field(default_factory=Group)  # one device of each rank
    world: Group = field(default_factory=Group)
    vocabulary: tuple[Block, Block] | None = None  # the rank's share of embedding and head

    cut: Cut | None = None  # the part of the batch at hand
    seed: float = 0.0  # the gradient of a loss term that is a mean over that part
    carried: dict[object, Any] = field(default_factory=dict)  # between the pieces of a sequence

    @classmethod
    def of(cls, device: Device, plan: Plan, join: Join) -> Site:
        cp, folded = plan.mesh.cp, plan.numbering(home=0)
        replica, _, tensor = folded.of(device)
        first_peer = device.replica - device.replica % cp
        return cls(
            plan.mesh,
            plan.batching.token_blocks > 1,
            Groups.of(device, plan, join),
            Groups.of(device, plan, join, home=0),
            experts=join([folded.at(device, replica, s, tensor) for s in range(folded.slots)]),
            context=join([device._replace(replica=first_peer + peer) for peer in range(cp)]),
            pipeline=join([device.on_rank(rank) for rank in range(plan.grid.pp)])
            if plan.mesh.vocabulary
            else Group(),
            world=Group(plan.devices, plan.grid.number_of(device), record=join([device]).record),
        )

    def groups_of(self, home: Home) -> Groups:
        return self.expert_groups if isinstance(home, int) else self.groups
