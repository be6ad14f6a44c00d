"""Reads a stack of wrappers, with the context, as stages on a grid of devices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.cell import Cell, loss_of, require_cell
from pipesim.nn.layers.containers import Run
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.context import ParallelContext, current_context
from pipesim.runtime.devices import Grid
from pipesim.schedule.actions import Schedule
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.schedule.shape import Shape
from pipesim.sim.timeline import Timeline
from pipesim.spec.scenario import MAX_STAGE_VISITS

Order = str | Schedule | Timeline


class BatchCutter(Cell):
    """A wrapper that runs `network` on each of `blocks` parts of the batch."""

    network: Cell
    blocks: int
    makes_microbatches = False
    is_pipeline = False
    schedule: Order | None = None


@dataclass(frozen=True, eq=False)
class Stack:
    core: Cell  # what the wrappers go round
    wrappers: tuple[BatchCutter, ...]  # outermost first
    context: ParallelContext
    grid: Grid
    stages: tuple[tuple[Cell, ...], ...]
    schedule: Schedule
    schedule_name: str | None
    timeline: Timeline | None
    slices: int

    @property
    def microbatches(self) -> int:
        return self.schedule.microbatches

    @property
    def loss(self) -> Cell | None:
        return loss_of(self.core)

    @property
    def backbone(self) -> Cell:
        return getattr(self.core, "backbone_network", self.core)

    def stage_of(self, cell: Cell) -> int:
        """The stage on which the cell starts."""
        while id(cell) not in self._stage_by_id and (links := cell.chain()):
            cell = links[0]
        return self._stage_by_id[id(cell)]

    @cached_property
    def _stage_by_id(self) -> dict[int, int]:
        return {
            id(inner): stage
            for stage, cells in reversed(list(enumerate(self.stages)))
            for cell in cells
            for _, inner in cell.cells_and_names()
        }


def read_stack(network: Any, context: ParallelContext | None = None) -> Stack:
    """Raises ValueError where MindSpore's compiler would refuse the stack."""
    wrappers: list[BatchCutter] = []
    while isinstance(network, (BatchCutter, AutoParallel)):
        if isinstance(network, AutoParallel):
            context = context or network.context
        else:
            wrappers.append(network)
        network = network.network
    core, context = require_cell(network, "network"), context or current_context()
    if context.auto_pipeline:
        raise InputError("needs a cluster; hand the stack to nn.describe", key="auto_pipeline")
    pipelines = [wrapper for wrapper in wrappers if wrapper.is_pipeline]
    if len(pipelines) > 1:
        raise InputError("a PipelineCell cannot hold another; keep one", key="network")
    if not pipelines and context.pipeline_stages > 1:
        problem = f"is {context.pipeline_stages}, but the network has no PipelineCell; add one"
        raise InputError(problem, key="pipeline_stages")

    outer = max((n + 1 for n, w in enumerate(wrappers) if w.makes_microbatches), default=0)
    microbatches = math.prod(wrapper.blocks for wrapper in wrappers[:outer])
    labelled = list(_labelled(core, 0, staged=bool(pipelines)))
    labels = [label for label, _ in labelled] or [0]
    _check_size(max(labels) + 1, microbatches)
    given = pipelines[0].schedule if pipelines else "1f1b"
    schedule, name = _schedule(given, labels, microbatches, context)
    stages: list[list[Cell]] = [[] for _ in schedule.placement]
    for stage, (_, cell) in zip(_stage_numbers(labels, schedule.placement), labelled, strict=False):
        stages[stage].append(cell)
    if not stages[-1] and loss_of(core):
        raise _early_loss(labels, schedule.placement)
    return Stack(
        core,
        tuple(wrappers),
        context,
        _grid(core, schedule.ranks, context),
        tuple(map(tuple, stages)),
        schedule,
        name,
        timeline=given if isinstance(given, Timeline) else None,
        slices=math.prod(wrapper.blocks for wrapper in wrappers[outer:]),
    )


def _labelled(cell: Cell, label: int, staged: bool) -> Iterator[tuple[int, Cell]]:
    """The cells that cannot be cut, in order, each with its `pipeline_stage` or the last seen."""
    if staged and cell.pipeline_stage is not None:
        label = cell.pipeline_stage
    links = cell.chain()
    if links is None:
        for path, inner in cell.cells_and_names() if staged else ():
            if inner.pipeline_stage not in (None, label):
                raise InputError(
                    f"{path} is on stage {inner.pipeline_stage}, but its {type(cell).__name__} is "
                    f"on stage {label} and cannot be cut; place that as a whole",
                    key="pipeline_stage",
                )
        yield label, cell
        return
    parts: list[tuple[int, Cell]] = []
    for link in links:
        parts += _labelled(link, parts[-1][0] if parts else label, staged)
    if not cell.recomputed:
        yield from parts
        return
    for part_label, run in groupby(parts, key=lambda part: part[0]):
        yield part_label, Run(inner for _, inner in run).recompute()


def _check_size(stages: int, microbatches: int) -> None:
    if stages * microbatches > MAX_STAGE_VISITS:
        problem = f"{microbatches:,} micro-batches × {stages:,} stages is over {MAX_STAGE_VISITS:,}"
        raise InputError(f"{problem}; use fewer of either", key="micro_size")


def _falls(labels: Sequence[int]) -> int:
    return sum(after < before for before, after in pairwise(labels))


def _schedule(
    given: Order | None, labels: list[int], microbatches: int, context: ParallelContext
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
        ranks, chunks = stated or max(labels) + 1, _falls(labels) + 1
        _check_as_mindspore(labels, ranks, microbatches)
        name = context.schedule_name(chunks)
    else:
        name = checks.choice(
            given.lower() if isinstance(given, str) else given, "schedule", FAMILIES
        )
        ranks, chunks = _ranks_and_chunks(name, labels, stated)
    return generate(name, Shape(ranks, chunks, microbatches, framework="mindspore")), name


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
    if _falls(labels):
        return stated or max(labels) + 1, _falls(labels) + 1 if family.any_chunks else family.chunks
    stages = max(labels) + 1
    ranks = stated or max(1, stages // family.chunks)
    chunks = stages // ranks if family.any_chunks else family.chunks
    if ranks * chunks != stages:
        wanted = ranks * max(chunks, 1)
        problem = f"{name} on {ranks} ranks takes {wanted} stages, and the cells are on {stages}"
        raise InputError(f"{problem}; number them 0 to {wanted - 1}", key="schedule")
    return ranks, chunks


def _stage_numbers(labels: list[int], placement: tuple[int, ...]) -> list[int]:
    """Labels that never fall number the stages. Others name ranks, as MindSpore's do."""
    if not _falls(labels) and max(labels) < len(placement):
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


def _early_loss(labels: list[int], placement: tuple[int, ...]) -> InputError:
    """Only the last stage is given the labels."""
    visits = [label for label, _ in groupby(labels)]
    last = placement[-1] if _falls(labels) else len(placement) - 1
    problem = f"the cells go through the stages {visits}, and the loss must be on stage {last}"
    hint = " (a cell that is called twice takes its stage along)" if _falls(labels) else ""
    return InputError(f"{problem}{hint}; put it there", key="stage_config")


def _grid(core: Cell, pp: int, context: ParallelContext) -> Grid:
    sizes = sorted({cell.tp for _, cell in core.cells_and_names()} - {1}) or [1]
    if len(sizes) > 1:
        raise InputError(f"the cells have the sizes {sizes}; give them all the same", key="tp")
    replica = pp * sizes[0]
    devices = context.device_num if context.device_num > 1 else replica
    if devices % replica:
        problem = f"{devices} is not a multiple of pp × tp = {pp} × {sizes[0]}"
        raise InputError(f"{problem}; use {devices + -devices % replica}", key="device_num")
    if context.global_rank >= devices:
        problem = f"{context.global_rank} is not among the {devices} devices; use 0"
        raise InputError(problem, key="global_rank")
    grid = Grid(pp, devices // replica, sizes[0])
    _check_dataset_strategy(context, grid.dp)
    return grid


def _check_dataset_strategy(context: ParallelContext, dp: int) -> None:
    strategy = context.dataset_strategy
    if isinstance(strategy, tuple) and strategy[0][0] not in (1, dp):
        problem = f"cuts the rows {strategy[0][0]} ways, but there are {dp} replicas"
        raise InputError(f"{problem}; use {dp} or 1", key="dataset_strategy")
