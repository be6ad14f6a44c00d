"""From the text that the page sends to settings and results, within the page's limits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from pipesim.errors import InputError
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.formats.yaml_text import parse_yaml
from pipesim.measured import load_believing, read_believing
from pipesim.report.findings import Findings
from pipesim.resolve import simulate_scenario
from pipesim.schedule.catalog import AUTO
from pipesim.spec.job import Job
from pipesim.spec.scenario import Scenario
from pipesim.spec.settings import Settings, tidy_settings, with_changes

MAX_VISITS = 200_000  # stages × micro-batches over all schedules: a few seconds
SEARCH_WEIGHT = 10  # about how many times as long a visit takes under `auto`
SAMPLE_WEIGHT = 0.01  # and in each sample of jitter


class Request(BaseModel):
    """Scenarios travel as YAML, and changes as the words of --set."""

    scenario: str = ""
    changes: list[str] = []
    good: str = ""  # the last scenario that worked
    pasted: str = ""
    pinned: str = ""
    pinned_label: str = ""
    label: str = ""  # of the schedule on show
    to: str = ""  # the format of launch settings
    kept: list[str] = []  # the keys that a plan leaves as they are


def settings_of(text: str, assignments: Iterable[str] = ()) -> Settings:
    settings, changes = tidy_settings(parse_yaml(text).value or {}), parse_changes(assignments)
    if changes and "measured" in settings:
        return _without_empty(read_believing(settings, changes).settings)
    return _without_empty(with_changes(settings, changes))


def _without_empty(settings: Settings) -> Settings:
    """Clearing the last field of a section removes the section."""
    inner = {k: _without_empty(v) if isinstance(v, dict) else v for k, v in settings.items()}
    return {key: value for key, value in inner.items() if value != {}}


@lru_cache(maxsize=4)  # the present, the last good and the pinned scenario
def findings_of(text: str) -> Findings:
    scenario = scenario_of(text)
    return Findings(scenario, simulate_scenario(scenario))


def scenario_of(text: str) -> Scenario:
    scenario = load_believing(settings_of(text))
    visits = sum(map(_work, scenario.jobs))
    if visits > MAX_VISITS:
        raise InputError(
            f"is {visits / MAX_VISITS:.2g} times the work that this page takes, {MAX_VISITS:,} "
            "stages × micro-batches; use a smaller batch or fewer schedules, or `pipesim run`",
            key="training.global_batch" if scenario.model else "training.microbatches",
        )
    return scenario


def _work(job: Job) -> float:
    """In visits of a micro-batch to a stage."""
    visits = len(job.placement) * job.shape.microbatches * job.shape.splits
    samples = job.what_if.jitter.samples_for(visits) if job.what_if.jitter else 0
    return visits * ((SEARCH_WEIGHT if job.schedule == AUTO else 1) + samples * SAMPLE_WEIGHT)


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key that differs, with its old and its new value."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new and key != "version":
        yield key, old, new
