"""From the stages that cells are labelled with, and the context, to a schedule."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.parallel.context import ParallelContext
from pipesim.runtime.devices import Mesh
from pipesim.schedule.actions import Schedule
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.schedule.shape import Shape
from pipesim.sim.timeline import Timeline

Order = str | Schedule | Timeline


def falls(labels: Sequence[int]) -> int:
    return sum(after < before for before, after in pairwise(labels))


def schedule_of(
    given: Order | None, labels: list[int], microbatches: int, context: ParallelContext, mesh: Mesh
) -> tuple[Schedule, str | None]:
    stated = context.pipeline_stages if context.pipeline_stages > 1 else None
    if isinstance(given, (Schedule, Timeline)):
        schedule = given.graph.schedule if isinstance(given, Timeline) else given
        if schedule.microbatches != microbatches:
            count = schedule.microbatches
            problem = f"the schedule has {count} micro-batches, not {microbatches}; use {count}"
            raise InputError(problem, key="micro_size")
        if stated not in (None, schedule.ranks):
            problem = f"is {stated}, but the schedule has {schedule.ranks} ranks; use that"
            raise InputError(problem, key="pipeline_stages")
        return schedule, None
    if given is None:
        ranks, chunks = stated or max(labels) + 1, falls(labels) + 1
        _check_as_mindspore(labels, ranks, microbatches)
        name = context.schedule_name(chunks)
        chunks = chunks if FAMILIES[name].any_chunks else FAMILIES[name].chunks
    else:
        name = checks.choice(
            given.lower() if isinstance(given, str) else given, "schedule", FAMILIES
        )
        ranks, chunks = _ranks_and_chunks(name, labels, stated)
    family = FAMILIES[name]
    splits = family.splits and (len(mesh.pieces) or family.splits)
    shape = Shape(
        ranks,
        chunks,
        microbatches,
        framework="mindspore",
        splits=splits or 1,
        vocab_parallel=mesh.vocabulary,
    )
    if obstacle := family.obstacle(shape):
        raise InputError(obstacle, key="schedule")
    return generate(name, shape), name


def ranks_of(given: Order | None, labels: list[int], context: ParallelContext) -> int:
    if isinstance(given, (Schedule, Timeline)):
        return (given.graph.schedule if isinstance(given, Timeline) else given).ranks
    family = FAMILIES.get(str(given).lower())
    chunks = family.chunks if family and not falls(labels) else 1
    return (
        context.pipeline_stages
        if context.pipeline_stages > 1
        else max(1, (max(labels) + 1) // chunks)
    )


def _check_as_mindspore(labels: list[int], ranks: int, microbatches: int) -> None:
    if max(labels) >= ranks:
        problem = f"is {ranks}, but a cell is on stage {max(labels)}; use stages 0 to {ranks - 1}"
        raise InputError(problem, key="pipeline_stages")
    if len(used := set(labels)) < ranks:
        unused = next(stage for stage in range(ranks) if stage not in used)
        problem = f"no cell is on stage {unused} of {ranks}; put one on each stage"
        raise InputError(problem, key="stage_config")
    if microbatches < ranks:
        problem = f"{microbatches} micro-batches are fewer than the {ranks} stages"
        fix = f"use at least {ranks}, or pass schedule='1f1b' to run them all the same"
        raise InputError(f"{problem}; {fix}", key="micro_size")


def _ranks_and_chunks(name: str, labels: list[int], stated: int | None) -> tuple[int, int]:
    family = FAMILIES[name]
    if falls(labels):
        return stated or max(labels) + 1, falls(labels) + 1 if family.any_chunks else family.chunks
    stages = max(labels) + 1
    ranks = stated or max(1, stages // family.chunks)
    chunks = stages // ranks if family.any_chunks else family.chunks
    if ranks * chunks != stages:
        wanted = ranks * max(chunks, 1)
        problem = f"{name} on {ranks} ranks takes {wanted} stages, and the cells are on {stages}"
        raise InputError(f"{problem}; number them 0 to {wanted - 1}", key="schedule")
    return ranks, chunks


def stage_numbers(
    labels: list[int], placement: tuple[int, ...], by_rank: bool = False
) -> list[int]:
    """Labels that never fall number the stages. Others name ranks, as MindSpore's do."""
    if not (by_rank or falls(labels)) and max(labels) < len(placement):
        return labels
    stage, numbers = 0, []
    for label in labels:
        if label not in placement[stage:]:
            visits = [label for label, _ in groupby(labels)]
            problem = f"the cells go through {visits}, but the schedule's ranks are {placement}"
            fix = f"follow those, or number the stages 0 to {len(placement) - 1}"
            raise InputError(f"{problem}; {fix}", key="stage_config")
        stage = placement.index(label, stage)
        numbers.append(stage)
    return numbers


def early_loss(labels: list[int], placement: tuple[int, ...]) -> InputError:
    """Only the last stage is given the labels."""
    visits = [label for label, _ in groupby(labels)]
    last = placement[-1] if falls(labels) else len(placement) - 1
    problem = f"the cells go through the stages {visits}, and the loss must be on stage {last}"
    hint = " (a cell that is called twice takes its stage along)" if falls(labels) else ""
    return InputError(f"{problem}{hint}; put it there", key="stage_config")
