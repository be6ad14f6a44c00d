"""`pipesim schedules`: the named schedules, each with a small timeline."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipesim.cli.console import JsonOption, print_json
from pipesim.errors import InputError
from pipesim.frameworks import FRAMEWORKS
from pipesim.schedule.catalog import AUTO, FAMILIES
from pipesim.spec import values

if TYPE_CHECKING:
    from pipesim.sim.timeline import Timeline

LISTING_VERSION = 1
_AUTO_SUMMARY = "built for your costs and memory; shown with the activations of 1F1B"
_LEGEND = """\
{pp} ranks, {microbatches} micro-batches. A character is half a rank's forward, or a piece if less.
F forward, B backward, I and W its input and weight gradients, . idle. Lower case is a second stage.
Memory is the peak of activations, in micro-batches of a rank's whole share."""


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Default: all of them.")
    ] = None,
    pp: Annotated[int, typer.Option(metavar="N", min=1, max=32, help="Ranks to draw.")] = 4,
    microbatches: Annotated[
        int, typer.Option(metavar="N", min=1, max=128, help="Micro-batches to draw.")
    ] = 8,
    as_json: JsonOption = False,
) -> None:
    """List the named schedules, each with a small timeline."""
    known = [*FAMILIES, AUTO]
    try:
        chosen = [values.choice(name, known) for name in names or known]
    except ValueError as error:
        raise InputError(str(error)) from None
    listing = []
    for name in chosen:
        try:
            listing.append(_describe(name, pp, microbatches))
        except InputError as error:
            if names:
                raise InputError(error.problem) from None
            print(f"{name} is left out: {error.problem}", file=sys.stderr)
    if as_json:
        print_json({"version": LISTING_VERSION, "schedules": listing})
        return
    print(_LEGEND.format(pp=pp, microbatches=microbatches))
    for entry in listing:
        print(f"\n{entry['name']}: {entry['summary']}")
        print(
            f"  idle {entry['bubble_fraction']:.1%}, memory {entry['peak_activations']:g}; "
            f"built into {', '.join(entry['built_into']) or 'no framework'}"
        )
        for rank, line in enumerate(entry["timeline"]):
            print(f"  {rank:>2} {line}")
        for warning in entry["warnings"]:
            print(f"  {warning}")


def _describe(name: str, ranks: int, microbatches: int) -> dict[str, Any]:
    from pipesim.api import simulate

    built_into = list({each.family: 0 for each in FRAMEWORKS.values() if name in each.built_in})
    family = FAMILIES.get(name)
    unit = max(2, family.chunks * family.splits) if family else 2
    scenario = {
        "parallel": {"pp": ranks},
        "training": {"microbatches": microbatches, "framework": (built_into or ["torch"])[0]},
        "costs": dict.fromkeys(("forward", "backward_input", "backward_weight"), unit),
        "schedules": [{"name": name, "max_in_flight": ranks if name == AUTO else None}],
    }
    (result,) = simulate(scenario, engine="fast").results
    chunks, splits = result.job.shape.chunks, result.job.shape.splits
    peak = max(rank.peak_in_flight for rank in result.memory)
    return {
        "name": name,
        "summary": FAMILIES[name].summary if name in FAMILIES else _AUTO_SUMMARY,
        "chunks": chunks,
        "built_into": built_into,
        "bubble_fraction": result.bubble_fraction,
        "peak_activations": peak / chunks / splits,
        "timeline": [_draw(result.timeline, rank) for rank in range(ranks)],
        "warnings": list(result.warnings),
    }


def _draw(timeline: Timeline, rank: int) -> str:
    """One character a second."""
    graph = timeline.graph
    line = ["."] * round(timeline.step_time_s)
    for task, action in zip(graph.passes_of(rank), graph.schedule.actions(rank), strict=True):
        letter, first_way = action.kind.letter, graph.schedule.placement[action.stage] == rank
        is_first = first_way and action.stage < graph.schedule.ranks
        for second in range(round(timeline.start[task]), round(timeline.end[task])):
            line[second] = letter if is_first else letter.lower()
    return "".join(line)
