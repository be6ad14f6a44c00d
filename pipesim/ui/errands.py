"""Slow work: advice, verification and planning.

Each runs in a process of its own, so that it cannot slow the next change, and so that cancelling
it is ending that process.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Generator
from itertools import zip_longest
from multiprocessing.connection import Connection
from typing import Any

from pipesim.errors import InputError
from pipesim.files import sealed
from pipesim.formats.assignments import as_assignments
from pipesim.formats.scenario_yaml import dump_scenario
from pipesim.report import words
from pipesim.search.space import SEARCHED_KEYS
from pipesim.search.workers import end_with_parent
from pipesim.spec.settings import value_at
from pipesim.ui.page import render
from pipesim.ui.requests import Request, findings_of, settings_of

Message = dict[str, Any]
Progress = Callable[[int, int], None]
HEARTBEAT_S = 0.1  # a server learns that the page has gone only by writing to it


def _advice(request: Request, progress: Progress) -> str:
    findings = findings_of(request.good)
    items = [
        (sentence, options, advice and as_assignments(advice.changes), advice and advice.new_label)
        for (sentence, options), advice in zip_longest(words.suggestions(findings), findings.advice)
    ]
    return render("advice.html", items=items)


def _verify(request: Request, progress: Progress) -> str:
    findings = findings_of(request.good).verified()
    return render(
        "verified.html",
        is_bad=bool(findings.wrong),
        sentences=[words.verdict(findings)] if findings.wrong else list(words.gradients(findings)),
        verifications=findings.verifications,
        chosen=None,
    )


def _plan(request: Request, progress: Progress) -> str:
    from pipesim.report.plan import table
    from pipesim.report.plan import words as plan_words
    from pipesim.search.planner import plan

    settings = settings_of(request.scenario)
    opened = dict.fromkeys(
        key
        for key in SEARCHED_KEYS
        if key not in request.kept and not _lists_candidates(key, value_at(settings, key))
    )
    plans = plan(settings, opened, progress=progress)
    return render(
        "plans.html",
        is_bad=not plans.plans,
        verdict=plan_words.verdict(plans),
        rows=table.plan_table(plans, plans.shown),
        sentences=[
            *table.shared_choices(plans.shown),
            *plan_words.observations(plans),
            *words.warnings([each.result for each in plans.shown]),
        ],
        scenarios=[dump_scenario(each.scenario) for each in plans.plans],
    )


def _lists_candidates(key: str, value: object) -> bool:
    """Sizes may be lists or bounds for a plan; the other keys' lists are values for each stage."""
    is_size = key.rpartition(".")[2] in ("pp", "tp", "cp", "ep", "etp", "zero", "micro_batch")
    return is_size and isinstance(value, list | dict)


ERRANDS: dict[str, Callable[[Request, Progress], str]] = {
    "advice": _advice,
    "verify": _verify,
    "plan": _plan,
}


def run(name: str, request: Request) -> Generator[Message, None, None]:
    """Messages of progress, and last one with `html`. Closing the iterator ends the work."""
    context = multiprocessing.get_context("spawn")  # forking a server's threads is unsafe
    inbox, outbox = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(name, request, outbox))
    process.start()
    outbox.close()
    try:
        message: Message = {}
        while "html" not in message:
            yield (message := inbox.recv() if inbox.poll(HEARTBEAT_S) else {})
    except EOFError:
        problem = f"The {name} ended early, perhaps for lack of memory; see the terminal."
        yield {"html": render("problem.html", problem=problem)}
    finally:
        process.kill()
        process.join()
        inbox.close()


def _work(name: str, request: Request, outbox: Connection) -> None:
    end_with_parent()
    if hasattr(os, "nice"):
        os.nice(5)
    try:
        with sealed():
            html = ERRANDS[name](
                request, lambda done, total: outbox.send({"share": done / max(1, total)})
            )
    except InputError as error:
        html = render("problem.html", problem=str(error))
    outbox.send({"html": html})
