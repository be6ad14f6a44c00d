"""Time and memory of many splits at once, from what simulating a few has shown.

Each simulation adds its critical chain and the moment of each rank's memory peak. Both come in
two forms: a *certain* one, which is a lower bound and may rule a split out, and a *likely* one,
which also has the parts that are not linear in the layers and only chooses what to try next.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from pipesim.balance.paths import Chain, rank_chains
from pipesim.balance.rates import FIXED, Rates
from pipesim.graph.tasks import TaskGraph
from pipesim.schedule.actions import (
    HELD_CHANGE,
    KEPT_CHANGE,
    KIND,
    MICROBATCH,
    PAIRED,
    PIECE,
    STAGE,
    Ints,
    Pass,
)
from pipesim.sim.durations import Floats
from pipesim.sim.memory import RankMemory
from pipesim.spec.document import Recompute

Form = Literal["certain", "likely"]
ROUNDING = 1e-9  # sums in another order differ by less than this share


class Outlook(NamedTuple):
    chains_s: Floats  # by split and chain
    fullness: Floats  # by split and rank: 1 is the limit


class Forecast:
    """With `auto`, a rank's *level* is how many layers it recomputes, earliest stages first.

    With `uniform` too, there is one level for all ranks, and it counts layers of each stage.
    """

    def __init__(
        self, graph: TaskGraph, rates: Rates, recompute: Recompute, uniform: bool, limits: Floats
    ) -> None:
        self.rates = rates
        self.limits_bytes = limits
        self._recompute, self._uniform = recompute, uniform
        self._rank_of = np.array(graph.schedule.placement)
        self._on_rank = np.eye(len(limits))[self._rank_of]
        self._earlier_on_rank = np.triu(self._on_rank @ self._on_rank.T, 1)
        self._holder = np.eye(len(limits))[rates.holdings[1]]
        own = rank_chains(graph, rates)
        self.chains: dict[Form, Floats] = {"certain": own, "likely": own}
        static = rates.static_bytes[None]
        self.peaks: dict[Form, Floats] = {"certain": static, "likely": static}
        self._moments: set[bytes] = set()

    def learn_chain(self, chain: Chain) -> None:
        if len(self.chains["likely"]) == len(self.limits_bytes):  # the ranks' own close alike
            self.chains["likely"] = self.chains["likely"] + chain.closing
        self.chains["certain"] = np.concatenate([self.chains["certain"], chain.certain[None]])
        self.chains["likely"] = np.concatenate([self.chains["likely"], chain.likely[None]])

    def learn_peaks(self, memories: tuple[RankMemory, ...], contents: Floats) -> None:
        moments = np.array([memory.during.argmax() for memory in memories])
        if moments.tobytes() in self._moments:
            return
        self._moments.add(moments.tobytes())
        peak = self.rates.static_bytes + self._held_at(memories, moments)
        stage_of, rank_of = self.rates.holdings
        linear = (peak * contents[stage_of]).sum(axis=1) @ self._holder
        missed = [memory.peak_bytes for memory in memories] - linear
        likely = peak.copy()
        likely[:, FIXED] += (missed / self._holder.sum(axis=0))[rank_of]
        self.peaks["certain"] = np.concatenate([self.peaks["certain"], peak[None]])
        self.peaks["likely"] = np.concatenate([self.peaks["likely"], likely[None]])

    def _held_at(self, memories: tuple[RankMemory, ...], moments: Ints) -> Floats:
        rates, ranks = self.rates, np.arange(len(memories))
        (stage_of, rank_of), (stages, _, variants) = rates.holdings, rates.held_bytes.shape
        holding_of = np.zeros((stages, len(ranks)), np.int64)
        holding_of[stage_of, rank_of] = np.arange(len(stage_of))
        # In a pair that runs layer by layer, only what was held before it is certain.
        in_pair = np.array([m.spared[at] > 0 for m, at in zip(memories, moments, strict=True)])
        is_second = [not m.row[at, PAIRED] for m, at in zip(memories, moments, strict=True)]
        moments = moments - (in_pair & is_second)
        done = np.concatenate([m.row[:at] for m, at in zip(memories, moments, strict=True)])
        slot = holding_of[done[:, STAGE], np.repeat(ranks, moments)] * variants
        slot += rates.variants(done[:, MICROBATCH], done[:, PIECE])
        sizes = np.zeros_like(rates.static_bytes)
        for change, each in ((HELD_CHANGE, rates.held_bytes), (KEPT_CHANGE, rates.kept_bytes)):
            counts = np.bincount(slot, change[done[:, KIND]], len(stage_of) * variants)
            sizes += (counts.reshape(-1, 1, variants) * each[stage_of]).sum(axis=2)
        now = np.array([m.row[at] for m, at in zip(memories, moments, strict=True)])
        stage, kind = now[:, STAGE], now[:, KIND]
        variant, holding = (
            rates.variants(now[:, MICROBATCH], now[:, PIECE]),
            holding_of[stage, ranks],
        )
        sizes[holding] += (
            rates.held_bytes[stage, :, variant] * ((kind == Pass.FORWARD) & ~in_pair)[:, None]
        )
        sizes[holding] += rates.scratch_bytes[stage, :, variant, kind]
        return sizes

    def outlook(self, splits: Ints, form: Form) -> Outlook:
        contents = self.rates.contents(splits, self.recomputed(splits, self.levels(splits, form)))
        chains = self.chains[form]
        chains_s = contents.reshape(len(splits), -1) @ chains.reshape(len(chains), -1).T
        return Outlook(chains_s, self.fullness(contents, form))

    def fullness(self, contents: Floats, form: Form) -> Floats:
        held = contents.transpose(1, 0, 2)
        held = held if len(held) == len(self._holder) else held[self.rates.holdings[0]]
        by_holding = held @ self.peaks[form].transpose(1, 2, 0)
        by_rank = self._holder.T @ by_holding.reshape(len(held), -1)
        peak_bytes = by_rank.reshape(len(by_rank), len(contents), -1).max(axis=2).T
        fullness: Floats = peak_bytes / self.limits_bytes
        return fullness

    def memory_constraints(self) -> Floats:
        """A certain fullness for each rank at each known moment, by stage and content."""
        (stage_of, rank_of), peaks = self.rates.holdings, self.peaks["certain"]
        rows = np.zeros((len(peaks), len(self.limits_bytes), *self.rates.sync_s.shape))
        rows[:, rank_of, stage_of] = peaks / self.limits_bytes[rank_of, None]
        return rows.reshape(-1, *rows.shape[2:])

    def top_levels(self, splits: Ints) -> Ints:
        """The levels at which nothing more can be recomputed."""
        if self._recompute != "auto":
            return np.zeros((len(splits), len(self.limits_bytes)), np.int64)
        if self._uniform:
            return np.repeat(splits.max(axis=1)[:, None], len(self.limits_bytes), axis=1)
        on_ranks: Ints = (splits @ self._on_rank).astype(np.int64)
        return on_ranks

    def levels(self, splits: Ints, form: Form) -> Ints:
        """The least that fits, by bisection; the most there is where nothing does."""
        high = self.top_levels(splits)
        low = middle = np.zeros_like(high)  # 0 is tried first, since it often fits
        while (low < high).any():
            contents = self.rates.contents(splits, self.recomputed(splits, middle))
            fits = ~self.raised(self.fullness(contents, form) > 1 + ROUNDING)
            low, high = (
                np.where(fits, low, np.minimum(middle + 1, high)),
                np.where(fits, middle, high),
            )
            middle = (low + high) // 2
        return low

    def raised(self, too_full: np.ndarray) -> np.ndarray:
        """Whose level has to rise, given which ranks do not fit."""
        return np.asarray(too_full.any(axis=1, keepdims=True)) if self._uniform else too_full

    def recomputed(self, splits: Ints, levels: Ints) -> Ints:
        if isinstance(self._recompute, tuple):
            return np.minimum(splits, self._recompute)
        if not levels.any():
            return np.zeros_like(splits)
        wanted = levels[:, self._rank_of]
        if not self._uniform:
            wanted = wanted - (splits @ self._earlier_on_rank).astype(np.int64)
        counts: Ints = np.minimum(np.maximum(wanted, 0), splits)
        return counts
