"""From a scenario that leaves its layout or its cluster open to the best ways to run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pipesim.errors import ScenarioError
from pipesim.formats.scenario_yaml import Changes, Source
from pipesim.measured import read_believing
from pipesim.search.clusters import PRICE, cluster_settings
from pipesim.search.direct import direct_plans
from pipesim.search.layouts import DEFAULT_TOP, LayoutSearch
from pipesim.search.plans import Goal, Plan, Plans
from pipesim.search.space import Space
from pipesim.search.sweep import name_of
from pipesim.spec import values
from pipesim.spec.measured import Measured
from pipesim.spec.settings import Settings, with_changes

MAX_TOP = 1000
DEFAULT_TOKENS = 1e12
LOOK_DOUBT = 1.05  # a full search beats a first look by less than this
Progress = Callable[[int, int], None]


def plan(
    source: Source,
    changes: Changes | None = None,
    *,
    top: int = DEFAULT_TOP,
    tokens: float = DEFAULT_TOKENS,
    any_framework: bool = False,
    fill_memory: bool = False,
    minimize: str = "time",
    deadline_days: float | None = None,
    progress: Progress = lambda done, total: None,
) -> Plans:
    """Search what the scenario leaves out, or gives as a list of candidates or as a bound."""
    top, goal = _checked(top, tokens, minimize, deadline_days)
    draft = read_believing(source, changes)
    with draft.placing_errors():
        # A plan is not the measured job, and keeps only the correction to its memory.
        run = Measured.parse(draft.settings.get("measured", {}), "measured")
        kept = run.model_dump(include={"unexplained_gib", "memory_scale"}, exclude_none=True)
        settings = with_changes(draft.settings, {"measured": kept or None})
        settings = {"name": name_of(draft)} | settings
        if "costs" in settings:
            return direct_plans(settings, top, goal, any_framework)
        searches = _searches(settings, any_framework, fill_memory)
        if goal.minimize == "cost" and searches[0].terms.price_per_hour is None:
            raise ScenarioError("missing; --minimize cost needs it, for example 2.5", key=PRICE)
        searched = _search(searches, top, goal, progress)
        return _summary(str(settings["name"]), searches, searched, top, goal)


def _searches(settings: Settings, any_framework: bool, fill_memory: bool) -> list[LayoutSearch]:
    """Of the clusters on which there is a layout."""
    spaces = [Space(each, any_framework) for each in cluster_settings(settings)]
    if searches := [LayoutSearch(space, fill_memory) for space in spaces if space.layouts]:
        return searches
    raise spaces[0].obstacle()


def _search(
    searches: list[LayoutSearch], top: int, goal: Goal, progress: Progress
) -> list[LayoutSearch]:
    """Look at every cluster, and then search those in full that may still be the best."""
    count, searched = len(searches), list[LayoutSearch]()
    for done, search in enumerate(searches if count > 1 else ()):
        progress(done, count + 1)
        search.look()
    progress(count - (count == 1), count + 1)

    def hope(search: LayoutSearch) -> tuple[float, ...]:
        if not search.plans:
            return (2, -search.space.cluster.devices)
        return goal.rank(search.plans[0], 1 if search in searched else LOOK_DOUBT)

    while (search := min(searches, key=hope)) not in searched:
        search.run(top)
        searched.append(search)
    progress(count + 1, count + 1)
    return [search, *(other for other in searched if other is not search)]


def _summary(
    name: str, searches: list[LayoutSearch], searched: list[LayoutSearch], top: int, goal: Goal
) -> Plans:
    best = searched[0]
    considered = sum(search.space.size for search in searches)
    simulated = sum(search.simulated for search in searches)
    found = Plans(name, (), (), considered, simulated, all(s.exact for s in searches), goal)
    if not best.plans:
        return replace(found, closest=best.closest(), smallest_devices=best.smallest_devices())
    bounds = {search: search.lower_bound_s(search is best) for search in searches if search.plans}

    def bounded(search: LayoutSearch, places: slice) -> list[Plan]:
        return [replace(each, lower_bound_s=bounds[search]) for each in search.plans[places]]

    firsts = sorted((bounded(search, slice(1))[0] for search in bounds), key=goal.rank)
    empty = (search.space.cluster for search in searches if not search.plans)
    found = replace(
        found,
        lower_bound_s=min(bounds.values()),
        clusters=tuple(firsts) * (len(searches) > 1),
        too_small=tuple(f"{each.devices:,} × {each.accelerator.name}" for each in empty),
    )
    if not (in_time := list(filter(goal.is_in_time, firsts))):
        return replace(found, closest=firsts[0])
    others = list(filter(goal.is_in_time, bounded(best, slice(1, None))))
    listed = sorted((in_time + others)[:top], key=goal.rank)
    return replace(found, plans=tuple(listed), frontier=best.frontier, fuller=best.fuller())


def _checked(top: object, tokens: object, minimize: object, days: object) -> tuple[int, Goal]:
    key = "top"
    try:
        places = values.whole(top, 1, MAX_TOP)
        key = "tokens"
        budget = values.number(_expanded(tokens), 1, 1e18)
        key = "minimize"
        aim = values.choice(minimize, ("time", "cost"))
        key = "deadline_days"
        deadline = None if days is None else values.number(days, above_low=True)
        return places, Goal(budget, aim, deadline)
    except ValueError as error:
        raise ScenarioError(str(error), key=key) from None


def _expanded(tokens: object) -> object:
    """`15T` and `300B` as numbers."""
    text = str(tokens).strip().upper()
    exponent = {"K": 3, "M": 6, "B": 9, "G": 9, "T": 12}.get(text[-1:])
    digits = text[:-1].strip()
    return f"{digits}e{exponent}" if exponent and digits.replace(".", "", 1).isdecimal() else tokens
