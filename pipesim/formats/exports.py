"""Chooses one of a scenario's schedules, simulates it, and hands the result to a writer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pipesim.errors import InputError, shown, suggest
from pipesim.formats.exported import Exported
from pipesim.resolve import simulate_scenario
from pipesim.sim.result import Result
from pipesim.spec import values
from pipesim.spec.scenario import Scenario

FORMATS = ("torch-csv", "megatron", "mindformers", "torchtitan", "chrome-trace", "graphml")


def export(scenario: Scenario, to: str, label: str | None, csv_name: str) -> Exported:
    """Without a label: of the schedules that the format can hold, the fastest that fits."""
    try:
        write = _writer(values.choice(to, FORMATS), csv_name)
    except ValueError as error:
        raise InputError(str(error), key="--to") from None
    results = simulate_scenario(scenario if label is None else _only(scenario, label))
    refusals = []
    for result in sorted(results, key=lambda result: (result.fits is False, result.step_time_s)):
        try:
            exported = replace(write(result), label=result.label)
        except InputError as refusal:
            refusals.append(refusal)
            continue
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


def _writer(to: str, csv_name: str) -> Callable[[Result], Exported]:
    if to == "megatron":
        from pipesim.formats.megatron.export import export_megatron

        return export_megatron
    if to == "mindformers":
        from pipesim.formats.mindformers.export import export_mindformers

        return export_mindformers
    if to == "torchtitan":
        from pipesim.formats.torchtitan.export import export_torchtitan

        return lambda result: export_torchtitan(result, csv_name)
    if to == "torch-csv":
        from pipesim.formats.torch_csv import export_torch_csv, torch_csv_warnings

        return lambda result: Exported(export_torch_csv(result), torch_csv_warnings(result))
    if to == "chrome-trace":
        from pipesim.formats.chrome_trace import export_chrome_trace

        return lambda result: Exported(export_chrome_trace(result))
    from pipesim.formats.graphml import export_graphml

    return lambda result: Exported(export_graphml(result))
