"""V-Min and V-Half (Qi et al., arXiv:2405.15362): ZB-V with a third or half of 1F1B's memory.

Time is cut into slots of one pass. Each micro-batch takes the same slots, six later than the one
before, and empty slots take weight gradients. Passes of the warm-up and the cool-down then move
to earlier empty slots, wherever the peak of memory does not rise.
"""

from __future__ import annotations

import numpy as np

from pipesim.schedule.actions import Ints, Pass, Schedule, passes
from pipesim.schedule.shape import Shape
from pipesim.schedule.v_shaped import numbered

# A rank's passes in the order of a micro-batch's trip, through its stages a and b.
_FA, _FB, _IB, _IA, _WB, _WA, _EMPTY = range(7)
_PERIOD = 6
_KINDS = np.repeat([Pass.FORWARD, Pass.INPUT_GRAD, Pass.WEIGHT_GRAD], 2)
_IS_B = np.array([0, 1, 1, 0, 1, 0])
_HELD = np.array([1, 1, -1, -1, 0, 0, 0])
_PENDING = np.array([0, 0, 1, 1, -1, -1, -1])  # an empty slot takes a weight gradient, if any waits


def v_min(shape: Shape) -> Schedule:
    p, r = shape.ranks, np.arange(shape.ranks)
    gap = 2 * (p % 3 == 0)  # or two passes would share a slot
    return _lay_out(shape, np.stack([r, 2 * p - 1 - r, 2 * p + gap + r, 4 * p + gap - 1 - r], 1))


def v_half(shape: Shape) -> Schedule:
    p, r = shape.ranks, np.arange(shape.ranks)
    gap = 3 * (p % 2 == 0)
    slots = [2 * r, 3 * p - 2 - r, 3 * p + gap - 1 + 2 * r, 6 * p + gap - 2 - r]
    return _lay_out(shape, np.stack(slots, axis=1))


def _lay_out(shape: Shape, first_slots: Ints) -> Schedule:
    """A long schedule is a short one with more periods in its middle."""
    count = min(shape.microbatches, 2 * shape.ranks + 4)
    grid = np.full((shape.ranks, first_slots.max() + _PERIOD * (count + 2)), _EMPTY)
    for row, slots in zip(grid, first_slots, strict=True):
        row[slots + _PERIOD * np.arange(count)[:, None]] = range(4)
    grid = _squeezed(_moved_earlier(_with_weights(grid), warm_up=True))
    grid = _squeezed(_with_weights(_moved_earlier(_without_weights(grid), warm_up=False)))
    grid = _with_weights(_without_weights(grid), b_first=True)
    if more := shape.microbatches - count:
        before, period, after = np.split(grid, np.flatnonzero(grid[0] == _FA)[[-4, -3]], axis=1)
        grid = np.hstack([before, np.tile(period, 1 + more), after])
    rows = []
    for rank, row in enumerate(grid):
        steps = row[row != _EMPTY]
        stages = np.array([rank, shape.stages - 1 - rank])
        rows.append(numbered(passes(_KINDS[steps], stages[_IS_B[steps]], 0), *stages))
    return Schedule.of(rows)


def _without_weights(grid: Ints) -> Ints:
    return np.where(np.isin(grid, (_WA, _WB)), _EMPTY, grid)


def _pending(changes: Ints) -> Ints:
    """The running sum along the last axis, which stops at nothing."""
    total = changes.cumsum(axis=-1)
    return np.asarray(total - np.minimum(np.minimum.accumulate(total, axis=-1), 0))


def _with_weights(grid: Ints, b_first: bool = False) -> Ints:
    """Fill the empty slots. Unless `b_first`, whose weight gradient each is stays open."""
    grid = np.pad(grid, ((0, 0), (0, 2 * len(grid) + 4)), constant_values=_EMPTY)
    for weight, inputs in ((_WB, [_IB]), (_WA, [_IA])) if b_first else ((_WB, [_IB, _IA]),):
        pending = _pending(1 * np.isin(grid, inputs) - (grid == _EMPTY))
        grid[np.diff(pending, prepend=0) < 0] = weight
    return grid


def _peak(row: Ints, fills_gaps: bool) -> int:
    changes = _PENDING[row] if fills_gaps else _PENDING[row] * (row != _EMPTY)
    return int((_HELD[row].cumsum(axis=-1) + _pending(changes)).max())


def _in_order(grid: Ints) -> list[tuple[int, int, int]]:
    slot, rank = np.nonzero(grid.T != _EMPTY)
    return list(zip(slot.tolist(), rank.tolist(), grid[rank, slot].tolist(), strict=True))


class _Slots:
    """The slots given so far, from which follows the earliest that each next pass may take."""

    def __init__(self, ranks: int) -> None:
        self.taken: list[list[list[int]]] = [[[] for _ in range(_WA)] for _ in range(ranks)]

    def earliest(self, rank: int, step: int) -> int:
        own = self.taken[rank]
        count, sender = len(own[step]), rank + (-1 if step in (_FA, _IB) else 1)
        if step == _WB:
            inputs = sorted(own[_IB] + own[_IA])
        elif 0 <= sender < len(self.taken):
            inputs = self.taken[sender][step]
        else:  # the trip starts or turns here
            inputs = own[step - 1] if step != _FA else []
        return 1 + max([-1, *inputs[count : count + 1], *own[step][-1:]])


def _squeezed(grid: Ints) -> Ints:
    """The same rows, with each pass as early as its input allows."""
    slots, squeezed, free = _Slots(len(grid)), np.full_like(grid, _EMPTY), [0] * len(grid)
    for _, rank, step in _in_order(grid):
        slot = max(free[rank], slots.earliest(rank, step))
        slots.taken[rank][step].append(slot)
        squeezed[rank, slot], free[rank] = step, slot + 1
    return squeezed


def _moved_earlier(grid: Ints, warm_up: bool) -> Ints:
    """The steady phase, from the first micro-batch's return to the last one's entry, stays.

    Without `warm_up` only the cool-down moves, and the weight gradients are placed afterwards.
    """
    slots, limit = _Slots(len(grid)), _peak(grid, fills_gaps=not warm_up)
    returned, last = np.flatnonzero(grid[0] == _IA)[0], np.count_nonzero(grid[0] == _FA) - 1
    cooling = False
    for slot, rank, step in _in_order(grid):
        row = grid[rank]
        moves = cooling or (warm_up and slot < returned)
        cooling |= slot >= returned and step == _FA and len(slots.taken[rank][_FA]) == last
        earliest = slots.earliest(rank, step) if moves else slot
        for gap in (earliest + np.flatnonzero(row[earliest:slot] == _EMPTY)).tolist():
            row[gap], row[slot] = step, _EMPTY
            if _peak(row, fills_gaps=not warm_up) <= limit:
                slot = gap
                break
            row[gap], row[slot] = _EMPTY, step
        slots.taken[rank][step].append(slot)
    return grid
