"""From a scenario that leaves its layout open to the fastest ways to run it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import product

from pipesim.errors import ScenarioError
from pipesim.formats.scenario_yaml import Changes, Source, read_draft
from pipesim.frameworks.framework import RECOMPUTE, SPLIT
from pipesim.resolve import simulate_job
from pipesim.schedule.catalog import AUTO, FAMILIES
from pipesim.search.estimate import MEMORY_DOUBT, Estimator
from pipesim.search.plans import Plan, Plans
from pipesim.search.ranking import MISS_DOUBT, Budget, Contender, Ranking, leaders_of
from pipesim.search.space import LAYOUT_KEYS, Space
from pipesim.search.sweep import name_of
from pipesim.sim.result import Result
from pipesim.spec import values
from pipesim.spec.job import Workload
from pipesim.spec.scenario import build_scenario
from pipesim.spec.settings import with_changes
from pipesim.spec.workload import divisors

DEFAULT_TOP, MAX_TOP = 5, 1000
DEFAULT_TOKENS = 1e12
WHOLE_FRONTIER_UP_TO = 64  # candidates; all of so few are simulated
FRONTIER_STEP, FRONTIER_GAP = 0.85, 0.98  # shares of the memory before: to aim at, and to list
FRONTIER_STEPS, FRONTIER_EFFORT = 4, 1e6
DEVICE_COUNTS_IN_TURN, DEVICE_GROWTH, MOST_DEVICES = 48, 1.25, 2**20
_GLANCE = Budget(tries=2, survey=0, refinement=0, proof=0)


def plan(
    source: Source,
    changes: Changes | None = None,
    *,
    top: int = DEFAULT_TOP,
    tokens: float = DEFAULT_TOKENS,
    any_framework: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Plans:
    """Search what the scenario leaves out, or gives as a list of candidates or as a bound.

    Returns the `top` fastest plans that fit, with days and device-hours for `tokens`. They are what
    the scenario's framework can launch, unless `any_framework`. Raises ScenarioError.
    """
    top, tokens = _checked(top, tokens)
    draft = read_draft(source, changes)
    with draft.placing_errors():
        space = Space({"name": name_of(draft)} | draft.settings, any_framework)
        if not space.layouts:
            raise space.obstacle()
        progress(0, 1)
        plans = _search(space, top, tokens)
        progress(1, 1)
        return plans


def _search(space: Space, top: int, tokens: float) -> Plans:
    considered = sum(len(space.options(layout)) for layout in space.layouts)
    is_tiny = considered <= WHOLE_FRONTIER_UP_TO and not _has_splits_to_search(space)
    places, estimator = max(top, considered * is_tiny), Estimator(space)
    ranking = Ranking(estimator, min(places, DEFAULT_TOP))
    if places > DEFAULT_TOP:  # a long list must not thin out the effort spent on its head
        ranking.explore(_budget(DEFAULT_TOP))
        ranking.top = places
    exact = ranking.run(_budget(places))
    exact &= all(contender.option.entry.name != AUTO for contender in ranking.contenders)
    if not ranking.contenders:
        raise space.obstacle()
    plan_of, leaders = cache(partial(_plan_of, space)), ranking.leaders()[:places]
    leaner = list(_leaner(estimator, leaders[0], plan_of)) if leaders else []
    # The search for leaner plans may come upon one that the first search passed over.
    found = _fastest_first(map(plan_of, leaders_of(leaders + leaner)))
    name, counts = str(space.settings["name"]), (considered, len(ranking.contenders), exact, tokens)
    if not found:
        closest = min(ranking.contenders, key=lambda each: each.search.best.fullness)
        return Plans(name, (), (), *counts, plan_of(closest), _smallest_devices(space))
    frontier = _frontier(map(plan_of, leaders + leaner), 1.0 if is_tiny else FRONTIER_GAP)
    return Plans(name, tuple(found[:top]), frontier, *counts)


def _budget(places: int) -> Budget:
    return Budget(tries=20 + 2 * places, survey=1e6, refinement=3e6, proof=8e6 + 1e5 * places)


def _checked(top: object, tokens: object) -> tuple[int, float]:
    key = "top"
    try:
        places = values.whole(top, 1, MAX_TOP)
        key = "tokens"
        return places, values.number(_expanded(tokens), 1, 1e18)
    except ValueError as error:
        raise ScenarioError(str(error), key=key) from None


def _expanded(tokens: object) -> object:
    """`15T` and `300B` as numbers."""
    text = str(tokens).strip().upper()
    exponent = {"K": 3, "M": 6, "B": 9, "G": 9, "T": 12}.get(text[-1:])
    digits = text[:-1].strip()
    return f"{digits}e{exponent}" if exponent and digits.replace(".", "", 1).isdecimal() else tokens


def _has_splits_to_search(space: Space) -> bool:
    jobs = (option.job for layout in space.layouts for option in space.options(layout))
    return any(job.schedule == AUTO or getattr(job.work, "balance", False) for job in jobs)


def _fastest_first(plans: Iterable[Plan]) -> list[Plan]:
    distinct = {repr(each.scenario): each for each in plans if each.result.fits}
    return sorted(distinct.values(), key=lambda each: (each.result.step_time_s, each.memory_bytes))


def _plan_of(space: Space, contender: Contender) -> Plan:
    trial, option = contender.search.best, contender.option
    work = trial.job.work
    assert isinstance(work, Workload)
    entry = {
        k: v
        for k, v in option.listing.settings.items()
        if k not in ("layers_per_stage", "recompute")
    }
    family = FAMILIES.get(option.entry.name or "")
    if option.entry.name == AUTO or (family and family.any_chunks):
        entry["chunks"] = option.entry.chunks
    split, recompute = work.layers_per_stage, work.recompute
    if isinstance(recompute, tuple):
        recompute = "none" if not any(recompute) else "full" if recompute == split else recompute
    chosen = dict(zip(LAYOUT_KEYS, contender.layout, strict=True))
    scenario = with_changes(
        space.settings, chosen | {SPLIT: split, RECOMPUTE: recompute, "schedules": [entry]}
    )
    (job,) = build_scenario(scenario).jobs
    if trial.result is None or job.schedule == AUTO:  # the search timed a stand-in for `auto`
        return Plan(scenario, simulate_job(job))
    return Plan(scenario, Result(job, trial.result.timeline))


def _leaner(
    estimator: Estimator, last: Contender, plan_of: Callable[[Contender], Plan]
) -> Iterator[Contender]:
    """The fastest that is not marginal, and then within less memory, a few times over."""
    effort = 0.0
    for _ in range(FRONTIER_STEPS):
        before = plan_of(last)
        share = FRONTIER_STEP * before.memory_bytes / before.capacity_bytes
        if before.result.marginal and (bars := before.result.costs.error_bars):
            share = 1 / bars.memory[1]
        ranking = Ranking(estimator, 1, share)
        ranking.survey(_GLANCE, MEMORY_DOUBT)
        if not ranking.leaders():
            return
        last = ranking.leaders()[0]
        last.search.confirm()
        yield last
        if (effort := effort + ranking.effort) > FRONTIER_EFFORT:
            return


def _frontier(plans: Iterable[Plan], share: float) -> tuple[Plan, ...]:
    """Fastest first, each in less than `share` of the memory of the one before."""
    frontier: list[Plan] = []
    for each in _fastest_first(plans):
        if not frontier or each.memory_bytes < share * frontier[-1].memory_bytes:
            frontier.append(each)
    return tuple(frontier)


def _smallest_devices(space: Space) -> int | None:
    """Tries each count that the sizes and the batch allow, in whole nodes; later only some."""
    cluster = space.cluster
    node = cluster.devices_per_node or cluster.accelerator.devices_per_node
    replica_sizes = {pp * tp * cp for pp, tp, cp in product(*space.sizes())}
    counts = {size * dp for size, dp in product(replica_sizes, divisors(space.batch))}
    tried, least = 0, max(cluster.devices + 1, Estimator(space).fewest_devices)
    for devices in sorted(n for n in counts if n <= node or n % node == 0):
        if not least <= devices <= MOST_DEVICES:
            continue
        larger = Space(
            with_changes(space.settings, {"cluster.devices": devices}), space.any_framework
        )
        ranking = Ranking(Estimator(larger), 1)
        ranking.survey(_GLANCE, MISS_DOUBT)
        if ranking.leaders():
            return devices
        if (tried := tried + 1) >= DEVICE_COUNTS_IN_TURN:
            least = int(devices * DEVICE_GROWTH)
    return None
