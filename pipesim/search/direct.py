"""Plans for a job that is known only by its measured costs: ranks, schedule and split."""

from __future__ import annotations

from itertools import product

from pipesim.errors import InputError, ScenarioError
from pipesim.frameworks import framework_of, obstacles
from pipesim.frameworks.framework import PP, SCHEDULE, SPLIT, Framework
from pipesim.resolve import simulate_job
from pipesim.schedule.catalog import FAMILIES
from pipesim.search.axes import Axis, listed
from pipesim.search.plans import Goal, Plan, Plans
from pipesim.spec.document import MAX_RANKS, Document
from pipesim.spec.scenario import build_scenario
from pipesim.spec.settings import Settings, value_at, with_changes
from pipesim.spec.workload import required

USUAL_CHUNKS = (2, 3, 4)


def direct_plans(settings: Settings, top: int, goal: Goal, any_framework: bool) -> Plans:
    """Every candidate is simulated. Costs say nothing of memory, so all of them fit."""
    if goal.minimize == "cost" or goal.deadline_days:
        problem = "a cost or a deadline needs a model and a cluster; give those in place of costs"
        raise ScenarioError(problem, key="costs")
    ranks = Axis.read(required(value_at(settings, PP), PP, 4), PP, high=MAX_RANKS)
    document = Document.parse(with_changes(settings, {PP: 1, SCHEDULE: None}))
    assert document.costs
    is_listed = SCHEDULE in settings
    framework = Framework() if any_framework else framework_of(document.training.framework)
    entries = listed(settings[SCHEDULE], SCHEDULE) if is_listed else _entries(framework)
    split = value_at(settings, SPLIT) or ("balanced" if document.costs.layers else None)
    found, errors = [], []
    for pp, entry in product(ranks.among(range(1, (document.costs.layer_count or 1) + 1)), entries):
        scenario = with_changes(settings, {PP: pp, SPLIT: split, SCHEDULE: [entry]})
        try:
            result = simulate_job(build_scenario(scenario).jobs[0])
        except InputError as error:
            errors.append(error)
            continue
        if is_listed or any_framework or not obstacles(result.job):
            found.append(Plan(with_changes(scenario, {SPLIT: result.layers_per_stage}), result))
    if not found:
        raise errors[0] if errors else ScenarioError("none would launch; list one", key=SCHEDULE)
    found.sort(key=lambda plan: (float(f"{plan.result.step_time_s:.9g}"), plan.result.memory_use))
    return Plans(str(settings["name"]), tuple(found[:top]), (), len(found), len(found), False, goal)


def _entries(framework: Framework) -> list[Settings]:
    return [
        {"name": name, "chunks": chunks}
        for name in framework.schedules
        if not FAMILIES[name].splits  # a piece's cost was not measured
        for chunks in (USUAL_CHUNKS if FAMILIES[name].any_chunks else [FAMILIES[name].chunks])
    ]
