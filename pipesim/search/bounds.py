"""Step times that nothing in a group of layouts, or in one layout, can be below.

Only these rule a candidate out for certain. Each holds for every schedule and every split.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from itertools import count

import numpy as np

from pipesim.balance.forecast import ROUNDING
from pipesim.balance.search import Limit
from pipesim.search.estimate import Estimator
from pipesim.search.probes import KEEP, Part
from pipesim.search.space import Layout

MOST_PROBES = 120  # that may be priced only to raise the bound of a whole space
_PRICES = np.append(0, np.geomspace(1e-3, 1e2, 41))[:, None, None]  # of all memory, in steps


class Bounds:
    """If `is_loose`, groups are not priced, since only memory is asked about."""

    def __init__(self, estimator: Estimator, is_loose: bool = False) -> None:
        self.estimator, self.space, self._probes = estimator, estimator.space, estimator.probes
        what_if = self.space.document.what_if
        is_plain = not (what_if.seq_lens or what_if.documents)
        is_plain &= not any(rank.accelerator for rank in what_if.ranks)
        self._scale = is_plain * (1 - ROUNDING) / max([1, *(rank.speed for rank in what_if.ranks)])
        self.of_group = (lambda group: 0.0) if is_loose else cache(self._of_group)

    def _of_group(self, group: Layout) -> float:
        """Its work with all the batch in one pass, which is never slower than in parts."""
        batch = self.space.batch * self.space.document.parallel.interleave_num
        whole = self._probes.parts(group._replace(micro_batch=batch)).whole
        sequences = self.space.batch / batch * group.tp * group.cp / self.space.cluster.devices
        return self._scale * sequences * float(_least_s(whole, self._pairs))

    @cached_property
    def _pairs(self) -> float:
        if not self.space.model.experts:  # a pair hides nothing else
            return 0.0
        return max(self.estimator.outlines(one).most.pairs for one in self.space.shapes)

    def of_layout(self, layout: Layout) -> float:
        """Its work spread perfectly, or the way of one micro-batch there and back."""
        whole = self._probes.parts(layout).whole
        splits, pairs, pieces = self.estimator.outlines(layout).most
        bound_s = self.space.microbatches(layout) * _least_s(whole, pairs) / layout.pp
        if self.space.document.training.sync_optimizer:
            bound_s = max(bound_s, _round_trip_s(whole, splits, pairs) / pieces)
        return self._scale * float(bound_s)

    def within(self, layout: Layout, limit: Limit) -> float:
        """With the optimizer, and the recomputation that memory forces.

        A layer holds a micro-batch until it has been to the head and back, so the bytes held times
        those seconds, summed over a step, are at most the room times the step. All layers also hold
        one micro-batch at once. Each limit gives a Lagrangian bound for any price of memory.
        """
        state, each = self._probes.state(layout), self.estimator.outlines(layout)
        room_bytes = layout.pp * (state.limit_bytes(limit) - state.least_bytes)
        if room_bytes <= 0:
            return math.inf if self._scale else 0.0
        parts, (splits, pairs, pieces) = self._probes.parts(layout), each.most
        by_mode = np.array([self._probes.parts(layout, mode).kinds for mode in (KEEP, *each.modes)])
        kinds = Part(*np.moveaxis(by_mode[:, list(parts.kind_of_layer)], -1, 0))
        seconds, shares = _least_s(kinds, pairs), kinds.held_bytes / room_bytes
        if shares.min(axis=0).sum() > 1:
            return math.inf if self._scale else 0.0
        trips_s = _round_trip_s(kinds, splits, pairs).min(axis=0)
        lives_s = trips_s[::-1].cumsum()[::-1] / pieces
        ends_s = _least_s(parts.embedding, pairs) + _least_s(parts.head, pairs)
        pp, prices, whole_s = layout.pp, _PRICES[:, 0, 0], seconds[0].sum()
        over_time = (seconds + pp * _PRICES * lives_s * shares).min(axis=1).sum(axis=1)
        at_once = (seconds + whole_s * _PRICES * shares).min(axis=1).sum(axis=1) - whole_s * prices
        microbatches, update_s = self.space.microbatches(layout), state.least_update_s
        passes_s = max(((over_time + ends_s) / (1 + prices)).max(), at_once.max() + ends_s)
        return max(
            self._scale * float(microbatches * passes_s / pp + update_s), self.of_layout(layout)
        )

    def of_space(self, limit: Limit, known_s: float, sharpens: bool) -> float:
        """Sharpens the lowest bound in turn, until it is a layout's best or the work is spent."""
        numbers = count()
        queue: list[tuple[float, int, Callable[[], None] | None]] = [(known_s, -1, None)]

        def push(bound_s: float, sharpen: Callable[[], None] | None) -> None:
            heapq.heappush(queue, (bound_s, next(numbers), sharpen))

        def open_batch(layouts: list[Layout]) -> None:
            for layout in layouts:
                push(self.of_layout(layout), partial(finish, layout))

        def finish(layout: Layout) -> None:
            push(self.within(layout, limit), None)

        for group, batches in by_group(self.possible(limit)).items():
            for layouts in batches:
                push(self.of_group(group), partial(open_batch, layouts))
        stop = self._probes.count + MOST_PROBES * sharpens
        while (sharpen := queue[0][2]) and self._probes.count < stop:
            heapq.heappop(queue)
            sharpen()
        return queue[0][0]

    def possible(self, limit: Limit) -> list[Layout]:
        least_fullness = self.estimator.least_fullness
        return [layout for layout in self.space.layouts if least_fullness(layout) <= limit.share]


def by_group(layouts: Iterable[Layout]) -> dict[Layout, list[list[Layout]]]:
    """And within a group by micro-batch, the smallest first."""
    found: dict[object, dict[int, list[Layout]]] = defaultdict(lambda: defaultdict(list))
    for layout in layouts:
        found[layout[1:5], layout.dispatcher][layout.micro_batch].append(layout)
    batches = ([sizes[size] for size in sorted(sizes)] for sizes in found.values())
    return {each[0][0].group: each for each in batches}


def _least_s(part: Part, pairs: float) -> np.ndarray:
    backward_s = np.minimum(part.backward_s, part.input_s + part.weight_s)
    return np.asarray(part.forward_s + backward_s - pairs * part.hidden_s)


def _round_trip_s(part: Part, splits: float, pairs: float) -> np.ndarray:
    backward_s = np.minimum(part.backward_s, part.input_s) if splits else part.backward_s
    return np.asarray(np.maximum(part.forward_s + backward_s - pairs * part.hidden_s, 0))
