"""Chooses one of a scenario's schedules, simulates it, and hands the result to a writer."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from pipesim.errors import InputError, shown, suggest
from pipesim.formats.exported import Exported
from pipesim.resolve import simulate_scenario
from pipesim.spec import values
from pipesim.spec.scenario import Scenario

FORMATS = {  # each writer is loaded when asked for, so that other commands start quickly
    "torch-csv": "torch_csv:export_schedule",
    "megatron": "megatron.export:export_megatron",
    "mindformers": "mindformers.export:export_mindformers",
    "torchtitan": "torchtitan.export:export_torchtitan",
    "torchtitan-config": "torchtitan.recipe_export:export_recipe",
    "chrome-trace": "chrome_trace:export_chrome_trace",
    "graphml": "graphml:export_graphml",
}
LAUNCH_FORMATS = ("megatron", "mindformers", "torchtitan", "torchtitan-config")


def export(
    scenario: Scenario, to: str, label: str | None, csv_name: str, script: Path | None = None
) -> Exported:
    """Without a label: of the schedules that the format can hold, the fastest that fits."""
    try:
        write = resolve_name(f"pipesim.formats.{FORMATS[values.choice(to, FORMATS)]}")
    except ValueError as error:
        raise InputError(str(error), key="--to") from None
    if script:
        if write.__name__ != "export_megatron":
            raise InputError("goes only with --to megatron; remove it", key="--changes")
        changes = resolve_name("pipesim.formats.megatron_changes:export_changes")
        write = partial(changes, script=script)
    results = simulate_scenario(scenario if label is None else _only(scenario, label))
    refusals = []
    for result in sorted(results, key=lambda result: (result.fits is False, result.step_time_s)):
        try:
            written = write(result, csv_name) if "torchtitan" in to.lower() else write(result)
        except InputError as refusal:
            refusals.append(refusal)
            continue
        exported = Exported(written) if isinstance(written, str) else written
        exported = replace(exported, label=result.label, not_modelled=list(scenario.not_modelled))
        if len(results) == 1:
            return exported
        choice = f"exported {result.label}; --schedule chooses among {', '.join(_labels(scenario))}"
        return replace(exported, warnings=[choice, *exported.warnings])
    raise InputError.of(refusals[0], file=scenario.file)


def _labels(scenario: Scenario) -> list[str]:
    return [job.label for job in scenario.jobs]


def _only(scenario: Scenario, label: str) -> Scenario:
    jobs = [job for job in scenario.jobs if job.label == label]
    jobs = jobs or [job for job in scenario.jobs if job.label.lower() == label.lower()]
    if not jobs:
        problem = f"no schedule is labelled {shown(label)}; {suggest(label, _labels(scenario))}"
        raise InputError(problem, key="--schedule", file=scenario.file)
    return replace(scenario, jobs=(jobs[0],))
