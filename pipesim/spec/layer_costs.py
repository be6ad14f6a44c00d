"""Measured times of stages, spread over their layers so that another split can be priced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from pipesim.errors import ScenarioError
from pipesim.spec.document import DirectCosts
from pipesim.spec.model_keys import MAX_LAYERS

PASSES = ("forward", "backward_input", "backward_weight")


@dataclass(frozen=True, eq=False)
class LayerCosts:
    given: DirectCosts
    seconds: NDArray[np.float64]  # by layer and pass
    ends_s: NDArray[np.float64]  # by pass: what stays on the first stage, and on the last

    @classmethod
    def of(cls, given: DirectCosts) -> LayerCosts:
        """What an end takes beyond its neighbour's rate is the embedding's, or the head's."""
        times = [np.atleast_1d(getattr(given, name)) for name in PASSES]
        entries = len(times[0])
        counts = np.array(
            given.layers if isinstance(given.layers, tuple) else [given.layers] * entries
        )
        if {len(counts), *map(len, times)} != {entries} or not counts[1:-1].all():
            problem = f"needs a count above 0 for each of the {entries} times of every pass"
            raise ScenarioError(f"{problem}; use {[8] * entries}", key="costs.layers")
        if not 0 < counts.sum() <= MAX_LAYERS:
            raise ScenarioError(f"must add up to between 1 and {MAX_LAYERS}", key="costs.layers")
        seconds = np.stack(times, axis=1).astype(np.float64)
        if entries > 1 and not seconds[0, 1] and seconds[1, 1]:  # torch's first stage has only W
            seconds[0, 1:] = seconds[0, 2] * seconds[1, 1:] / seconds[1, 1:].sum()
        rates, ends_s = seconds / np.maximum(counts, 1)[:, None], np.zeros((2, len(PASSES)))
        for end, neighbour in ((0, 1), (-1, -2)) if entries > 1 else ():
            if counts[end] != 1 and counts[neighbour]:  # a single layer's time is its own
                rates[end] = np.minimum(rates[end], rates[neighbour])
                ends_s[end] = seconds[end] - counts[end] * rates[end]
        return cls(given, rates.repeat(counts, axis=0), ends_s)

    def split(self, counts: Sequence[int]) -> DirectCosts:
        before_s = np.concatenate([np.zeros((1, len(PASSES))), self.seconds.cumsum(axis=0)])
        stages_s = np.diff(before_s[[0, *accumulate(counts)]], axis=0)
        stages_s[0] += self.ends_s[0]
        stages_s[-1] += self.ends_s[-1]
        transfer = self.given.transfer
        if isinstance(transfer, tuple) and len(transfer) != len(counts) - 1:
            transfer = max(transfer, default=0.0)
        times = dict(zip(PASSES, map(tuple, stages_s.T.tolist()), strict=True))
        return self.given.model_copy(update=times | {"layers": tuple(counts), "transfer": transfer})
