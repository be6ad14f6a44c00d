"""The fastest ways to run a scenario on one cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import product

from pipesim.balance.search import FULL, ROOMY, Limit
from pipesim.errors import InputError
from pipesim.resolve import simulate_job
from pipesim.schedule.catalog import AUTO
from pipesim.search.bounds import Bounds
from pipesim.search.clusters import DEVICES, terms_of
from pipesim.search.estimate import MEMORY_DOUBT, Estimator
from pipesim.search.plans import Plan
from pipesim.search.ranking import MISS_DOUBT, Budget, Contender, Ranking, leaders_of
from pipesim.search.space import Layout, Space
from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.spec.scenario import build_scenario
from pipesim.spec.settings import with_changes
from pipesim.spec.workload import divisors

DEFAULT_TOP = 5
WHOLE_FRONTIER_UP_TO = 64  # candidates; all of so few are simulated
FRONTIER_STEP, FRONTIER_GAP = 0.85, 0.98  # shares of the memory before: to aim at, and to list
FRONTIER_STEPS, FRONTIER_EFFORT = 4, 1e6
DEVICE_COUNTS_IN_TURN, DEVICE_GROWTH, MOST_DEVICES = 48, 1.25, 2**20
_GLANCE, _LOOK = Budget(tries=2), Budget(tries=4, refinement=3e5)


class LayoutSearch:
    """It leaves room for the error of the memory prediction, unless nothing fits that way."""

    def __init__(self, space: Space, fill_memory: bool) -> None:
        self.space, self.terms = space, terms_of(space.document)
        self._bounds = Bounds(Estimator(space))
        self._limits = (FULL,) if fill_memory else (ROOMY, FULL)
        self.limit = self._limits[0]
        self._plan_of = cache(self._as_plan)
        self._contenders: list[Contender] = []
        self.plans: list[Plan] = []
        self.frontier: tuple[Plan, ...] = ()
        self.exact = False

    @property
    def simulated(self) -> int:
        return len(self._contenders)

    def look(self) -> None:
        """One good plan, quickly."""
        for limit in self._limits:
            if leader := self._leader(limit, _LOOK):
                self.limit, self.plans = limit, [self._plan_of(leader)]
                return

    def run(self, top: int) -> None:
        places = max(top, self.space.size * self._is_tiny)
        for limit in self._limits:
            self.limit = limit
            substance = {} if self._is_tiny else {"substance": self.space.substance}
            ranking = Ranking(self._bounds, min(places, DEFAULT_TOP), self.limit, **substance)  # type: ignore[arg-type]
            if places > DEFAULT_TOP:  # a long list must not thin out the effort spent on its head
                ranking.explore(_budget(DEFAULT_TOP))
                ranking.top = places
            self.exact = ranking.run(_budget(places))
            self._contenders = ranking.contenders
            if leaders := ranking.leaders()[:places]:
                break
        self.exact &= all(contender.option.entry.name != AUTO for contender in self._contenders)
        leaner = list(self._leaner(leaders[0])) if leaders else []
        # The search for leaner plans may come upon one that the first search passed over.
        self.plans = _fastest_first(map(self._plan_of, leaders_of(leaders + leaner)))[:top]
        gap = 1.0 if self._is_tiny else FRONTIER_GAP
        self.frontier = _frontier(map(self._plan_of, leaders + leaner), gap)

    def lower_bound_s(self, sharpens: bool) -> float:
        """Of every layout, schedule and split under the memory limit that the plans keep."""
        best_s = self.plans[0].result.step_time_s
        return best_s if self.exact else self._bounds.of_space(self.limit, best_s, sharpens)

    def fuller(self) -> Plan | None:
        """A faster plan that leaves no room."""
        if self.limit == FULL or not (leader := self._leader(FULL, _LOOK)):
            return None
        plan = self._plan_of(leader)
        is_faster = plan.result.step_time_s < self.plans[0].result.step_time_s
        return plan if is_faster and plan.result.marginal else None

    def closest(self) -> Plan:
        """Where nothing fits."""
        if not self._contenders:  # the parameters alone rule out every layout
            least_fullness = self._bounds.estimator.least_fullness
            leanest = sorted(self.space.layouts, key=least_fullness)[:WHOLE_FRONTIER_UP_TO]
            ranking = Ranking(self._bounds, 1, FULL, layouts=leanest)
            ranking.survey(_GLANCE)
            self._contenders = ranking.contenders
        if not self._contenders:
            raise self.space.obstacle()
        return self._plan_of(min(self._contenders, key=lambda each: each.search.best.fullness))

    @cached_property
    def _is_tiny(self) -> bool:
        space = self.space
        jobs = (option.job for layout in space.layouts for option in space.options(layout))
        is_open = (job.schedule == AUTO or getattr(job.work, "balance", False) for job in jobs)
        return space.size <= WHOLE_FRONTIER_UP_TO and not any(is_open)

    def _leader(self, limit: Limit, budget: Budget) -> Contender | None:
        ranking = Ranking(self._bounds, 1, limit, self.space.substance)
        ranking.explore(budget, MEMORY_DOUBT)
        return next(iter(ranking.leaders()), None)

    def _leaner(self, last: Contender) -> Iterator[Contender]:
        """The fastest within less memory, a few times over."""
        effort = 0
        for _ in range(FRONTIER_STEPS):
            before = self._plan_of(last)
            limit = Limit(FRONTIER_STEP * before.memory_bytes / before.capacity_bytes)
            if before.result.marginal:
                limit = ROOMY
            if effort > FRONTIER_EFFORT or not (leader := self._leader(limit, _GLANCE)):
                return
            effort += leader.search.effort
            yield (last := leader)

    def _as_plan(self, contender: Contender) -> Plan:
        trial = contender.search.best
        assert isinstance(trial.job.work, Workload)
        scenario = self.space.scenario(contender.layout, contender.option, trial.job.work)
        (job,) = build_scenario(scenario).jobs
        if trial.result is None or job.schedule == AUTO:  # the search timed a stand-in for `auto`
            return Plan(scenario, simulate_job(job), self.terms)
        return Plan(scenario, Result(job, trial.result.timeline), self.terms)

    def smallest_devices(self) -> int | None:
        """Tries each count that the sizes and the batch allow, in whole nodes; later only some."""
        space = self.space
        node = space.cluster.devices_per_node or space.cluster.accelerator.devices_per_node
        replica_sizes = {pp * tp * cp for pp, tp, cp in product(*space.sizes())}
        counts = {size * dp for size, dp in product(replica_sizes, divisors(space.batch))}
        tried, least = 0, max(space.cluster.devices + 1, self._bounds.estimator.fewest_devices)
        for devices in sorted(n for n in counts if n <= node or n % node == 0):
            if not least <= devices <= MOST_DEVICES:
                continue
            if _fits(Space(with_changes(space.settings, {DEVICES: devices}), space.any_framework)):
                return devices
            if (tried := tried + 1) >= DEVICE_COUNTS_IN_TURN:
                least = int(devices * DEVICE_GROWTH)
        return None


def _fits(space: Space) -> bool:
    """Only the leanest are priced: the least micro-batch, the most sharding and the largest cp."""
    estimator = Estimator(space)
    leanest: dict[tuple[int, ...], list[Layout]] = {}
    try:
        for cut, batches in sorted(
            (pair for pair in space.cuts() if estimator.least_fullness(pair[0]) <= 1),
            key=lambda pair: (estimator.least_fullness(pair[0]), pair[0].etp, -pair[0].cp),
        ):
            family = cut.pp, cut.tp, cut.zero
            if family not in leanest and (own := space.layouts_of(cut, batches[:1])):
                leanest[family] = own
    except InputError:
        return False
    layouts = [layout for own in leanest.values() for layout in own]
    ranking = Ranking(Bounds(estimator, is_loose=True), 1, FULL, layouts=layouts)
    ranking.survey(_GLANCE, MISS_DOUBT)
    for search in (contender.search for contender in ranking.contenders):
        if search.best.fullness < MISS_DOUBT and not ranking.leaders():
            search.settle(_LOOK.refinement)  # another split may just fit
    return bool(ranking.leaders())


def _budget(places: int) -> Budget:
    return Budget(tries=20 + 2 * places, survey=1e6, refinement=3e6, proof=8e6 + 1e5 * places)


def _fastest_first(plans: Iterable[Plan]) -> list[Plan]:
    distinct = {repr(each.scenario): each for each in plans if each.result.fits}
    return sorted(distinct.values(), key=lambda each: (each.result.step_time_s, each.memory_bytes))


def _frontier(plans: Iterable[Plan], share: float) -> tuple[Plan, ...]:
    """Fastest first, each in less than `share` of the memory of the one before."""
    frontier: list[Plan] = []
    for each in _fastest_first(plans):
        if not frontier or each.memory_bytes < share * frontier[-1].memory_bytes:
            frontier.append(each)
    return tuple(frontier)
