"""Finds the fastest points of a space, best first, and proves them so where that is affordable.

A queue holds ever finer opinions: of a group of layouts, of one layout, and of one schedule on it.
Whatever reaches its front is refined, or else simulated with a first split. The leaders then get
better splits and SimPy. Last, all that no bound has ruled out is settled, if it is little.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from pipesim.balance.search import ROUNDS, SplitSearch
from pipesim.search.estimate import Estimator, Opinion
from pipesim.search.space import Layout, Option

ESTIMATE_DOUBT = 1.01  # an estimate this far behind the last place is still worth a simulation
SPLIT_DOUBT = 1.02  # and a first split this far behind is still worth improving
MISS_DOUBT = 1.05  # as is an estimate this far over the memory, while nothing fits
MAX_SURVEY_EFFORT = 2e7  # where single candidates are huge, fewer are tried
_FIRST_GAIN = 0.5  # a second size of micro-batch is expected to halve the time at best
_PRICE_EFFORT = 5000
_Group = tuple[int, int, int]  # ep, tp and cp, whose layouts share the prices of their passes
_Rough = tuple[float, float, Option]  # with its fullness and its estimate


class Budget(NamedTuple):
    """In the effort of `SplitSearch`, of which a laptop does some 3 million a second."""

    tries: int  # points to simulate, and more while they took less than `survey`
    survey: float
    refinement: float
    proof: float


@dataclass(eq=False)
class Contender:
    layout: Layout
    option: Option
    search: SplitSearch
    bound_s: float

    @property
    def time_s(self) -> float:
        return self.search.best.time_s


@dataclass(order=True)
class _Entry:
    opinion: Opinion
    number: int
    step: Callable[[], None] = field(compare=False)
    effort: float = field(compare=False)  # of simulating all that it stands for


def leaders_of(contenders: Iterable[Contender]) -> list[Contender]:
    """What fits, fastest first, with one of each set of rivals."""
    fitting = (c for c in contenders if c.search.best.fits)
    best: dict[object, Contender] = {}
    for contender in sorted(fitting, key=lambda c: (c.time_s, c.search.best.fullness)):
        best.setdefault((contender.layout, contender.option.rivals), contender)
    return list(best.values())


class Ranking:
    def __init__(self, estimator: Estimator, top: int, memory_share: float = 1.0) -> None:
        self._estimator, self._space = estimator, estimator.space
        self.top, self._memory_share = top, memory_share
        self._queue: list[_Entry] = []
        self._numbers = count()
        self._efforts: dict[int, int] = {}
        self._is_proving = False
        self.contenders: list[Contender] = []
        self._unopened: dict[_Group, dict[int, list[Layout]]] = defaultdict(dict)
        for layout in self._space.layouts:
            opinion = estimator.unpriced(layout, memory_share)
            if opinion.fullness > 1:
                self._push_layout(layout, opinion)
            else:
                batches = self._unopened[layout.ep, layout.tp, layout.cp]
                batches.setdefault(layout.micro_batch, []).append(layout)
        self._followers = _followers(self._unopened)
        self._announce(None, 0.0)

    @property
    def effort(self) -> float:
        return sum(contender.search.effort for contender in self.contenders)

    def leaders(self) -> list[Contender]:
        return leaders_of(self.contenders)

    def _cutoff_s(self) -> float:
        leaders = self.leaders()
        return leaders[self.top - 1].time_s if len(leaders) >= self.top else math.inf

    def run(self, budget: Budget) -> bool:
        """True if the first `top` of `leaders` are proven the fastest. SimPy has timed them."""
        self.explore(budget)
        is_proven = self._prove(budget.proof)
        self._confirm()
        return is_proven

    def explore(self, budget: Budget) -> None:
        """Unlike `run`, it discards nothing, so `top` may be raised afterwards."""
        self.survey(budget)
        self._refine(budget.refinement)
        self._confirm()

    def survey(self, budget: Budget, most_fullness: float = math.inf) -> None:
        cutoff_s, is_spent = math.inf, False
        while self._queue and not is_spent:
            fullness, estimate_s, _ = self._queue[0].opinion
            if fullness > most_fullness or estimate_s > cutoff_s * ESTIMATE_DOUBT:
                return
            if fullness > 1 and (math.isfinite(cutoff_s) or self._missed_enough(fullness)):
                return
            simulated = len(self.contenders)
            heapq.heappop(self._queue).step()
            if len(self.contenders) > simulated:
                cutoff_s = self._cutoff_s()
                patience = 1 if math.isfinite(cutoff_s) else 4
                is_spent = (
                    len(self.contenders) >= patience * budget.tries
                    and self.effort >= patience * budget.survey
                ) or self.effort > patience * MAX_SURVEY_EFFORT

    def _missed_enough(self, fullness: float) -> bool:
        """Whether what is left is expected to miss clearly, or by more than what was simulated."""
        nearest = min((c.search.best.fullness for c in self.contenders), default=math.inf)
        return fullness > MISS_DOUBT * (1 if len(self.contenders) >= 2 else max(nearest, 1))

    def _refine(self, effort: float) -> None:
        """In turns that grow longer and include fewer, so that the best gets the most."""
        stop = self.effort + effort
        for rounds, places in ((3, 3 * self.top), (6, self.top), (ROUNDS, 1)):
            limit_s = self._cutoff_s() * SPLIT_DOUBT**2
            close = [c for c in self.leaders()[:places] if c.time_s <= limit_s]
            for contender in close:
                contender.search.improve(rounds, min(effort / 3 / len(close), stop - self.effort))

    def _confirm(self) -> None:
        """SimPy may add time for shared ports, and so let the next one in."""
        while waiting := [c for c in self.leaders()[: self.top] if not c.search.best.result]:
            waiting[0].search.confirm()

    def _prove(self, effort: float) -> bool:
        """Simulate and settle what no bound rules out, unless that would take too long."""
        stop, self._is_proving = self._all_effort() + effort, True
        cutoff_s = self._cutoff_s()
        while undecided := [e for e in self._queue if e.opinion.bound_s < cutoff_s]:
            if self._all_effort() + sum(entry.effort for entry in undecided) > stop:
                return False
            self._queue = []
            for entry in sorted(undecided):
                entry.step()
            self._confirm()
            cutoff_s = self._cutoff_s()
        is_proven = True
        for contender in sorted(self.contenders, key=lambda contender: contender.time_s):
            search, left = contender.search, stop - self._all_effort()
            is_hopeful = contender.time_s <= cutoff_s * SPLIT_DOUBT**3
            if contender.bound_s >= cutoff_s or not (is_proven or is_hopeful):
                continue
            if left <= 0:
                return False
            if is_hopeful or not search.settle(0, cutoff_s):
                search.improve(ROUNDS, left / 4)
                is_proven &= search.settle(left / 2, cutoff_s)
            self._confirm()
            cutoff_s = self._cutoff_s()
        return is_proven

    def _all_effort(self) -> float:
        return self.effort + _PRICE_EFFORT * self._estimator.probes.count

    def _push(self, opinion: Opinion, step: Callable[[], None], effort: float) -> None:
        heapq.heappush(self._queue, _Entry(opinion, next(self._numbers), step, effort))

    def _push_layout(self, layout: Layout, opinion: Opinion) -> None:
        effort = self._effort(layout)
        self._push(opinion, partial(self._open_layout, layout, opinion.bound_s), effort)

    def _announce(self, group: _Group | None, work_s: float) -> None:
        """Groups that cut each layer into more pieces are expected to take no less work."""
        for follower in self._followers[group]:
            if follower in self._unopened:
                effort = _PRICE_EFFORT * len(self._unopened[follower])
                self._push(Opinion(1, work_s, 0), partial(self._open_group, follower), effort)

    def _open_group(self, group: _Group) -> None:
        if batches := self._unopened.pop(group, None):
            self._open_batch([batches[size] for size in sorted(batches)], math.inf)

    def _open_batch(self, by_batch: list[list[Layout]], previous_s: float) -> None:
        """Price the smallest micro-batch left. The next is expected to gain as this one did."""
        (first, *_), rest = by_batch[0], by_batch[1:]
        opinions = [self._estimator.of_layout(layout, self._memory_share) for layout in by_batch[0]]
        for layout, opinion in zip(by_batch[0], opinions, strict=True):
            self._push_layout(layout, opinion)
        self._announce((first.ep, first.tp, first.cp), self._estimator.work_s(first))
        fullness, best_s, _ = min(opinions)
        if rest:
            gain = min(best_s / previous_s, 1) if math.isfinite(previous_s) else _FIRST_GAIN
            step = partial(self._open_batch, rest, best_s)
            self._push(Opinion(fullness, best_s * gain, 0), step, _PRICE_EFFORT * len(rest))

    def _open_layout(self, layout: Layout, bound_s: float) -> None:
        fullness, estimates_s = self._estimator.roughly(layout, self._memory_share)
        options = self._space.options(layout)
        order = np.lexsort((estimates_s, fullness))[::-1].tolist()
        rough = list(zip(fullness.tolist(), estimates_s.tolist(), options, strict=True))
        self._push_options(
            layout, [rough[number] for number in order], bound_s, self._effort(layout)
        )

    def _push_options(
        self, layout: Layout, rest: list[_Rough], bound_s: float, effort: int
    ) -> None:
        """One entry stands for all of a layout's options, the best of which is last in `rest`."""

        def open_best() -> None:
            option = rest.pop()[2]
            finer = self._estimator.of_option(layout, option, self._memory_share)
            opinion, own = Opinion(*finer, bound_s), SplitSearch.first_effort(option.job)
            self._push(opinion, partial(self._simulate, layout, option, opinion), own)
            self._push_options(layout, rest, bound_s, effort - own)

        if rest:
            self._push(Opinion(*rest[-1][:2], bound_s), open_best, effort)

    def _effort(self, layout: Layout) -> int:
        options = self._space.options(layout)
        if id(options) not in self._efforts:  # layouts of one shape share their list
            self._efforts[id(options)] = sum(SplitSearch.first_effort(o.job) for o in options)
        return self._efforts[id(options)]

    def _simulate(self, layout: Layout, option: Option, opinion: Opinion) -> None:
        if job := self._space.job(layout, option):
            search = SplitSearch(job, self._memory_share, option.uniform)
            self.contenders.append(Contender(layout, option, search, opinion.bound_s))
            is_poor_guess = search.best.time_s >= opinion.estimate_s * SPLIT_DOUBT
            if is_poor_guess and not self._is_proving:
                search.improve(2)


def _followers(groups: Iterable[_Group]) -> dict[_Group | None, list[_Group]]:
    """A tree: a group leads to its next cp, and that of the least cp also to its next tp."""
    followers: dict[_Group | None, list[_Group]] = defaultdict(list)
    last_of: dict[tuple[int, ...], _Group] = {}
    for group in sorted(groups):
        is_least_cp = group[:2] not in last_of
        followers[last_of.get(group[:1] if is_least_cp else group[:2])].append(group)
        last_of[group[:2]] = group
        if is_least_cp:
            last_of[group[:1]] = group
    return followers
