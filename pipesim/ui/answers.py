"""The answers that are quick enough to give at every change."""

from __future__ import annotations

import shlex
from contextlib import suppress
from typing import Any

from pipesim.errors import InputError
from pipesim.formats.assignments import as_assignments, flow_yaml, set_options
from pipesim.formats.exports import export
from pipesim.formats.scenario_yaml import dump_scenario
from pipesim.report import words
from pipesim.report.findings import Findings
from pipesim.report.run.files import page_values
from pipesim.report.run.table import result_columns
from pipesim.report.table import column
from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.spec.settings import Settings, schedule_entries, value_at
from pipesim.ui import fields
from pipesim.ui.page import render
from pipesim.ui.pasting import pasted
from pipesim.ui.requests import Request, differences, findings_of, scenario_of, settings_of
from pipesim.ui.start import Start

Answer = dict[str, Any]


def step(request: Request, start: Start) -> Answer:
    """The changed scenario and its result; or its fault, and the last result that was good."""
    text, notes, error = request.scenario or dump_scenario(start.settings), None, None
    settings, is_taken = start.settings, False
    findings: Findings | None
    try:
        settings = settings_of(text)
        settings = settings_of(text, request.changes)
        if request.pasted:
            settings, notes = _pasted(request.pasted, settings)
        text, is_taken = dump_scenario(settings), True
        findings, good = findings_of(text), text
    except InputError as fault:
        error, good = _fault(fault, settings, is_taken), request.good
        findings = _if_good(good)
    return {
        "scenario": text,
        "good": good,
        "notes": notes,
        "error": error,
        "written": fields.written(settings),
        "entries": fields.entries(settings, findings.scenario if findings else None),
        "defaults": fields.defaults(findings.scenario) if findings else {},
        "html": _result(findings, good, request, start) if findings else "",
    }


def _pasted(text: str, settings: Settings) -> tuple[Settings, list[str]]:
    try:
        return pasted(text, settings)
    except InputError as error:
        error.file = None
        raise InputError(str(error), key="pasted") from None


def _if_good(text: str) -> Findings | None:
    with suppress(InputError):
        return findings_of(text) if text else None
    return None


def _fault(error: InputError, settings: Settings, is_taken: bool) -> Answer:
    """`is_taken` says whether the change became part of the scenario."""
    key = (error.key or "").removeprefix("--set ")
    is_optional = key not in fields.FIRST and value_at(settings, key) is not None
    return {
        "key": key,
        "problem": error.problem,
        "taken": is_taken,
        "removable": is_taken and is_optional,
    }


def _result(findings: Findings, text: str, request: Request, start: Start) -> str:
    settings = settings_of(text)
    changes = {key: new for key, _, new in differences(start.saved, settings)}
    return render(
        "result.html",
        **page_values(findings),
        scenario=text,
        command=f"pipesim run {shlex.quote(start.name)} {set_options(changes)}".strip(),
        splits=[_split(findings, number) for number in range(len(findings.results))],
        pinned=_pinned(findings, settings, request),
    )


def _split(findings: Findings, number: int) -> Answer | None:
    """What the page needs to move the layers of one schedule."""
    scenario, result = findings.scenario, findings.results[number]
    asked, work = scenario.jobs[number].work, result.workload
    if not isinstance(asked, Workload) or not work or len(work.layers_per_stage) < 2:
        return None
    first: dict[str, Any] = {}
    if not isinstance(listed := scenario.settings.get("schedules"), list):
        first["schedules"] = schedule_entries(listed) or fields.default_schedules(scenario)
    if asked.recompute == "auto":  # which `balanced` implies, and a list of counts does not
        first[f"schedules.{number}.recompute"] = "auto"
    return {
        "key": f"schedules.{number}.layers_per_stage",
        "first": as_assignments(first),
        "counts": work.layers_per_stage,
        "ranks": result.job.placement,
    }


def _pinned(findings: Findings, settings: Settings, request: Request) -> Answer | None:
    if not (earlier := _if_good(request.pinned)):
        return None
    old = next((r for r in earlier.results if r.label == request.pinned_label), earlier.best)
    labels = [f"pinned: {old.label}", *(result.label for result in findings.results)]
    results = [old, *findings.results]
    changed = differences(settings_of(request.pinned), settings)
    return {
        "scenario": request.pinned,
        "table": column("Schedule", labels, str, numeric=False)
        + result_columns(results)
        + column(
            "Throughput", [None, *(_speed(r) / _speed(old) - 1 for r in results[1:])], _signed
        ),
        "changes": [f"{key}: {_short(was)} → {_short(now)}" for key, was, now in changed],
    }


def _speed(result: Result) -> float:
    return result.tokens_per_s or result.job.shape.microbatches / result.step_time_s


def _signed(share: float) -> str:
    return f"{share:+.1%}".replace("-", "−")


def _short(value: Any, limit: int = 120) -> str:
    text = "default" if value is None else flow_yaml(value)
    return text if len(text) <= limit else f"{text[:limit]}…"


def launch(request: Request) -> Answer:
    try:
        exported = export(scenario_of(request.good), request.to, request.label, "schedule.csv")
    except InputError as error:
        return {"html": render("problem.html", problem=words.sentence(error.problem))}
    return {"html": render("launch.html", exported=exported)}
