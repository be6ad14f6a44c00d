"""Memory of one rank through a step: a running sum along its row, which needs no times."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipesim.cost.table import Bytes, Costs, RankCost
from pipesim.schedule.actions import (
    HELD_CHANGE,
    IN_FLIGHT_CHANGE,
    KEPT_CHANGE,
    KIND,
    MICROBATCH,
    PAIRED,
    PIECE,
    STAGE,
    Ints,
    Pass,
    Schedule,
)
from pipesim.sim.durations import Floats


@dataclass(frozen=True, eq=False)
class RankMemory:
    """The arrays have one entry per action of the rank's row, and leave out the static parts."""

    cost: RankCost
    row: Ints
    during: Floats  # bytes at the highest point of the action
    after: Floats
    parts_at_peak: Bytes
    spared: Floats  # by the other pass of its pair

    @cached_property
    def static_bytes(self) -> float:
        return sum(self.cost.static_bytes.values())

    @property
    def peak_in_flight(self) -> int:
        return int(IN_FLIGHT_CHANGE[self.row[:, KIND]].cumsum().max())

    @property
    def peak_parts(self) -> dict[str, float]:
        """What the rank holds at its peak, which is in a pass or in the optimizer step."""
        in_update = Bytes(workspace=self.cost.update_scratch_bytes)
        return {**self.cost.static_bytes, **max(self.parts_at_peak, in_update, key=sum)._asdict()}

    @property
    def peak_bytes(self) -> float:
        return sum(self.peak_parts.values())

    @property
    def device_bytes(self) -> float:
        return self.cost.device_bytes(self.peak_bytes)

    @property
    def device_parts(self) -> dict[str, float]:
        """They sum to `device_bytes`, also where a real run needed less than was predicted."""
        scale = min(1.0, 1 + self.cost.fragmentation)
        parts = {part: scale * size for part, size in self.peak_parts.items()}
        return parts | {"overhead": self.device_bytes - scale * self.peak_bytes}

    @property
    def fits(self) -> bool | None:
        capacity = self.cost.capacity_bytes
        return None if capacity is None else self.device_bytes <= capacity


def rank_memories(schedule: Schedule, costs: Costs) -> tuple[RankMemory, ...]:
    change, rise = (table.reshape(-1, len(Bytes._fields)) for table in pass_bytes(costs))
    change_total, rise_total = change.sum(axis=1), rise.sum(axis=1)
    in_pair = costs.table(lambda cost: cost.freed_in_pair).ravel()
    variant_of = costs.variants_of(schedule.microbatches)
    memories = []
    for row, cost in zip(schedule.rows, costs.ranks, strict=True):
        variant = variant_of[row[:, MICROBATCH]] + row[:, PIECE]
        slot = (variant * len(costs.stages) + row[:, STAGE]) * len(Pass) + row[:, KIND]
        after = change_total[slot].cumsum()
        during = np.concatenate([[0.0], after[:-1]]) + rise_total[slot]
        spared = _spared_in_pairs(row, in_pair[slot // len(Pass)]) if in_pair.any() else 0 * during
        during -= spared
        peak = int(during.argmax())
        parts = np.maximum(change[slot[:peak]].sum(axis=0) + rise[slot[peak]], 0.0)
        parts[0] -= spared[peak]
        memories.append(RankMemory(cost, row, during, after, Bytes(*parts.tolist()), spared))
    return tuple(memories)


def _spared_in_pairs(row: Ints, freed: Floats) -> Floats:
    """A pair runs layer by layer, so its backward frees activations as its forward makes them."""
    first = np.flatnonzero(row[:-1, PAIRED] & (row[1:, KIND] == Pass.BACKWARD))
    spared = np.zeros(len(row))
    spared[first] = spared[first + 1] = np.minimum(freed[first], freed[first + 1])
    return spared


def bytes_change(held: Floats, kept: Floats) -> Floats:
    """By pass, and then as the arguments: the bytes that it leaves behind, or frees."""
    return np.multiply.outer(HELD_CHANGE, held) + np.multiply.outer(KEPT_CHANGE, kept)


def pass_bytes(costs: Costs) -> tuple[Floats, Floats]:
    """By variant, stage, pass and part: the lasting change, and the rise at the pass's peak."""
    held, kept = costs.table(lambda cost: cost.held), costs.table(lambda cost: cost.kept_for_weight)
    change, rise = np.moveaxis(bytes_change(held, kept), 0, 2), costs.table(lambda c: c.scratch)
    rise[:, :, Pass.FORWARD] += held
    ends_higher = change.sum(axis=3) > rise.sum(axis=3)  # an input gradient that recomputes
    rise[ends_higher] = change[ends_higher]
    return change, rise
