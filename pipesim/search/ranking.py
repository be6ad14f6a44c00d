"""Finds the fastest points of a space, best first, and proves them so where that is affordable.

A queue holds ever finer opinions: of a group of layouts, of one layout, and of one option on it.
Whatever reaches its front is refined, or else simulated with a first split. The leaders then get
better splits and SimPy. Last, all that no bound has ruled out is settled, if it is little.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from pipesim.balance.search import ROUNDS, Limit, SplitSearch
from pipesim.search.bounds import Bounds, by_group
from pipesim.search.options import Option
from pipesim.search.space import Layout

ESTIMATE_DOUBT = 1.01  # an estimate this far behind its place is still worth a simulation
SPLIT_DOUBT = 1.02  # and a first split this far behind is still worth improving
MISS_DOUBT = 1.05  # as is an estimate this far over the memory, while nothing fits
MAX_SURVEY_EFFORT = 2e7  # where single candidates are huge, fewer are tried
_PRICE_EFFORT = 5000
_Rough = tuple[float, float, Option]  # with its fullness and its estimate
Substance = Callable[[Layout, Option | None], object]


class Opinion(NamedTuple):
    """Sorts what is expected to fit by its time, and the rest after it by how full it is."""

    fullness: float  # 1 for whatever is expected to fit
    estimate_s: float
    bound_s: float  # infinite if it certainly does not fit


class Budget(NamedTuple):
    """In the effort of `SplitSearch`, of which a laptop does some 3 million a second."""

    tries: int  # points to simulate, and more while they took less than `survey`
    survey: float = 0
    refinement: float = 0
    proof: float = 0


@dataclass(eq=False)
class Contender:
    layout: Layout
    option: Option
    search: SplitSearch
    bound_s: float
    substance: object

    @property
    def time_s(self) -> float:
        return self.search.best.time_s


class _Entry(NamedTuple):
    opinion: Opinion
    number: int  # unique, so that what follows is never compared
    step: Callable[[], None]
    effort: float  # of simulating all that it stands for
    substance: object  # None if it stands for several


def leaders_of(contenders: Iterable[Contender]) -> list[Contender]:
    """What fits, fastest first, with one of each substance."""
    fitting = (c for c in contenders if c.search.best.fits)
    best: dict[object, Contender] = {}
    for contender in sorted(fitting, key=lambda c: (c.time_s, c.search.best.fullness)):
        best.setdefault(contender.substance, contender)
    return list(best.values())


class Ranking:
    """Of the `top` fastest that differ in `substance`, among `layouts` or else the space's."""

    def __init__(
        self,
        bounds: Bounds,
        top: int,
        limit: Limit,
        substance: Substance = lambda layout, option: option and (layout, option),
        layouts: Sequence[Layout] | None = None,
    ) -> None:
        self._bounds, self._estimator, self._space = bounds, bounds.estimator, bounds.space
        self.top, self.limit, self._substance = top, limit, substance
        self.contenders: list[Contender] = []
        self._queue: list[_Entry] = []
        self._outrun: list[_Entry] = []  # by another of their substance
        self._numbers = count()
        self._efforts: dict[int, int] = {}
        self._is_proving = False
        self._cutoff_s, self._fastest_s = math.inf, dict[object, float]()
        possible = bounds.possible(limit) if layouts is None else layouts
        for group, batches in by_group(possible).items():
            bound_s = bounds.of_group(group)
            self._push_batches(batches, Opinion(1, bound_s, bound_s))

    @property
    def effort(self) -> float:
        return sum(contender.search.effort for contender in self.contenders)

    def leaders(self) -> list[Contender]:
        return leaders_of(self.contenders)

    def _take_stock(self) -> None:
        leaders = self.leaders()
        self._fastest_s = {leader.substance: leader.time_s for leader in leaders}
        self._cutoff_s = leaders[self.top - 1].time_s if len(leaders) >= self.top else math.inf

    def _to_beat_s(self, substance: object) -> float:
        return min(self._cutoff_s, self._fastest_s.get(substance, math.inf))

    def run(self, budget: Budget) -> bool:
        """True if the first `top` of `leaders` are proven the fastest. SimPy has timed them."""
        self.explore(budget)
        is_proven = self._prove(budget.proof)
        self._confirm()
        return is_proven

    def explore(self, budget: Budget, most_fullness: float = math.inf) -> None:
        """Unlike `run`, it discards nothing, so `top` may be raised afterwards."""
        self.survey(budget, most_fullness)
        self._refine(budget.refinement)
        self._confirm()

    def survey(self, budget: Budget, most_fullness: float = math.inf) -> None:
        """Called again with a larger budget, it goes on as if it had not stopped."""
        self._take_stock()
        is_spent = self._is_spent(budget)
        while self._queue and not is_spent:
            fullness, estimate_s, _ = self._queue[0].opinion
            if fullness > most_fullness or estimate_s > self._cutoff_s * ESTIMATE_DOUBT:
                return
            if fullness > 1 and (math.isfinite(self._cutoff_s) or self._missed_enough(fullness)):
                return
            entry, simulated = heapq.heappop(self._queue), len(self.contenders)
            if estimate_s > self._to_beat_s(entry.substance) * ESTIMATE_DOUBT:
                self._outrun.append(entry)
                continue
            entry.step()
            if len(self.contenders) > simulated:
                self._take_stock()
                is_spent = self._is_spent(budget)

    def _is_spent(self, budget: Budget) -> bool:
        patience = 1 if math.isfinite(self._cutoff_s) else 4
        is_enough = len(self.contenders) >= patience * budget.tries
        most = budget.survey if is_enough else MAX_SURVEY_EFFORT
        return bool(self.contenders) and self.effort >= patience * most

    def _missed_enough(self, fullness: float) -> bool:
        """Whether what is left is expected to miss clearly, or by more than what was simulated."""
        nearest = min((c.search.best.fullness for c in self.contenders), default=math.inf)
        return fullness > MISS_DOUBT * (1 if len(self.contenders) >= 2 else max(nearest, 1))

    def _refine(self, effort: float) -> None:
        """In turns that grow longer and include fewer, so that the best gets the most."""
        stop = self.effort + effort
        for rounds, fastest, places in (
            (3, 2 * self.top, self.top),
            (6, 3, self.top),
            (ROUNDS, 1, 1),
        ):
            self._take_stock()
            ranked = sorted(self.contenders, key=lambda contender: contender.time_s)
            close = [c for c in ranked if c.time_s < self._to_beat_s(c.substance) * SPLIT_DOUBT**2]
            chosen = dict.fromkeys(close[:fastest] + self.leaders()[:places])
            for contender in chosen:
                contender.search.improve(rounds, min(effort / 3 / len(chosen), stop - self.effort))

    def _confirm(self) -> None:
        """SimPy may add time for shared ports, and so let the next one in."""
        while waiting := [c for c in self.leaders()[: self.top] if not c.search.best.result]:
            waiting[0].search.confirm()
        self._take_stock()

    def _prove(self, effort: float) -> bool:
        """Simulate and settle what no bound rules out, unless that would take too long."""
        stop, self._is_proving = self._all_effort() + effort, True
        self._queue += self._outrun
        while undecided := [
            e for e in self._queue if e.opinion.bound_s < self._to_beat_s(e.substance)
        ]:
            if self._all_effort() + sum(entry.effort for entry in undecided) > stop:
                return False
            self._queue = []
            for entry in sorted(undecided):
                entry.step()
            self._confirm()
        is_proven = True
        for contender in sorted(self.contenders, key=lambda contender: contender.time_s):
            search, left = contender.search, stop - self._all_effort()
            to_beat_s = self._to_beat_s(contender.substance)
            is_hopeful = contender.time_s <= to_beat_s * SPLIT_DOUBT**3
            if contender.bound_s >= to_beat_s or not (is_proven or is_hopeful):
                continue
            if left <= 0:
                return False
            before = search.best
            if is_hopeful or not search.settle(0, to_beat_s):
                search.improve(ROUNDS, left / 4)
                is_proven &= search.settle(left / 2, to_beat_s)
            if search.best is not before:
                self._confirm()
        return is_proven

    def _all_effort(self) -> float:
        return self.effort + _PRICE_EFFORT * self._estimator.probes.count

    def _push(
        self, opinion: Opinion, step: Callable[[], None], effort: float, substance: object = None
    ) -> None:
        heapq.heappush(self._queue, _Entry(opinion, next(self._numbers), step, effort, substance))

    def _push_batches(self, batches: list[list[Layout]], opinion: Opinion) -> None:
        step = partial(self._open_batch, batches, opinion.bound_s)
        self._push(opinion, step, _PRICE_EFFORT * len(batches))

    def _open_batch(self, batches: list[list[Layout]], group_s: float) -> None:
        """Price the smallest micro-batch left. Larger ones can gain only in their passes."""
        opinions = [
            Opinion(*self._estimator.of_layout(layout, self.limit), self._bounds.of_layout(layout))
            for layout in batches[0]
        ]
        for layout, opinion in zip(batches[0], opinions, strict=True):
            step = partial(self._open_layout, layout, opinion.bound_s)
            self._push(opinion, step, self._effort(layout), self._substance(layout, None))
        if batches[1:]:
            fullness, best_s, _ = min(opinions)
            work_s = min(opinion.bound_s for opinion in opinions)
            gain = min(group_s / work_s, 1) if group_s else 0.9
            self._push_batches(batches[1:], Opinion(fullness, best_s * gain, group_s))

    def _open_layout(self, layout: Layout, bound_s: float) -> None:
        if self._is_proving:
            bound_s = self._bounds.within(layout, self.limit)
        fullness, estimates_s = self._estimator.roughly(layout, self.limit)
        options = self._space.options(layout)
        order = np.lexsort((estimates_s, fullness))[::-1].tolist()
        rough = list(zip(fullness.tolist(), estimates_s.tolist(), options, strict=True))
        rest = [rough[number] for number in order]
        self._push_options(
            layout, rest, bound_s, self._effort(layout), self._substance(layout, None)
        )

    def _push_options(
        self, layout: Layout, rest: list[_Rough], bound_s: float, effort: int, substance: object
    ) -> None:
        """One entry stands for all of a layout's options, the best of which is last in `rest`."""

        def open_best() -> None:
            option = rest.pop()[2]
            opinion = Opinion(*self._estimator.of_option(layout, option, self.limit), bound_s)
            step, own = partial(self._simulate, layout, option, opinion), self._first_effort(option)
            self._push(opinion, step, own, self._substance(layout, option))
            self._push_options(layout, rest, bound_s, effort - own, substance)

        if rest:
            self._push(Opinion(*rest[-1][:2], bound_s), open_best, effort, substance)

    @staticmethod
    def _first_effort(option: Option) -> int:
        return SplitSearch.first_effort(option.job)

    def _effort(self, layout: Layout) -> int:
        options = self._space.options(layout)
        if id(options) not in self._efforts:  # layouts of one shape share their list
            self._efforts[id(options)] = sum(map(self._first_effort, options))
        return self._efforts[id(options)]

    def _simulate(self, layout: Layout, option: Option, opinion: Opinion) -> None:
        if job := self._space.job(layout, option):
            search, substance = (
                SplitSearch(job, self.limit, option.uniform),
                self._substance(layout, option),
            )
            self.contenders.append(Contender(layout, option, search, opinion.bound_s, substance))
            is_poor_guess = search.best.time_s >= opinion.estimate_s * SPLIT_DOUBT
            if is_poor_guess and not self._is_proving:
                search.improve(2)
