"""Reads a stack of wrappers, with the context, as stages on a grid of devices."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from pipesim.errors import InputError
from pipesim.nn.cell import Cell, check_uncut, loss_of, require_cell
from pipesim.nn.layers.containers import Run
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.context import ParallelContext, current_context
from pipesim.nn.parallel.orders import (
    Order,
    early_loss,
    falls,
    ranks_of,
    schedule_of,
    stage_numbers,
)
from pipesim.nn.parallel.script import Recorded, Take, record, uses_of
from pipesim.nn.parameter import Parameter
from pipesim.nn.tape.graph import Read
from pipesim.runtime.batch import Batching
from pipesim.runtime.devices import Grid, Mesh
from pipesim.runtime.precision import Array
from pipesim.schedule.actions import Schedule
from pipesim.sim.timeline import Timeline
from pipesim.spec.scenario import MAX_STAGE_VISITS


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
    mesh: Mesh
    takes: Mapping[int, Take]  # of a `construct`, on the latest inputs

    @property
    def microbatches(self) -> int:
        return self.schedule.microbatches

    @property
    def loss(self) -> Cell | None:
        return next(iter(self.takes.values())).loss if self.takes else loss_of(self.core)

    def takes_on(self, newer: Stack) -> bool:
        """Run what the newer stack has recorded, if these devices have all that it uses."""
        old, new = ([cells[0] for cells in stack.stages if cells] for stack in (self, newer))
        if not self.takes or self.loss is not newer.loss or len(old) != len(new):
            return False
        pairs: Any = list(zip(old, new, strict=True))
        if is_known := all(theirs.uses.keys() <= ours.uses.keys() for ours, theirs in pairs):
            for ours, theirs in pairs:
                ours.parts = theirs.parts
        return is_known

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


def unwrapped(
    network: Any, context: ParallelContext | None
) -> tuple[Cell, tuple[BatchCutter, ...], ParallelContext]:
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
    pipelines = sum(wrapper.is_pipeline for wrapper in wrappers)
    if pipelines > 1:
        raise InputError("a PipelineCell cannot hold another; keep one", key="network")
    if context.pipeline_stages > 1 and not context.cuts_stages:
        problem = f"{context.parallel_mode} runs all stages on each device; use semi_auto_parallel"
        raise InputError(problem, key="parallel_mode")
    if not pipelines and context.pipeline_stages > 1:
        problem = f"is {context.pipeline_stages}, but the network has no PipelineCell; add one"
        raise InputError(problem, key="pipeline_stages")
    return core, tuple(wrappers), context


def read_stack(
    network: Any,
    context: ParallelContext | None = None,
    inputs: Sequence[Array] | None = None,
    trained: Collection[Parameter] = (),
) -> Stack:
    """Raises ValueError where MindSpore's compiler would refuse the stack.

    A `construct` is recorded on the inputs. Without them, its cells run as they were defined.
    """
    core, wrappers, context = unwrapped(network, context)
    pipeline = next((wrapper for wrapper in wrappers if wrapper.is_pipeline), None)
    outer = max((n + 1 for n, w in enumerate(wrappers) if w.makes_microbatches), default=0)
    microbatches = math.prod(wrapper.blocks for wrapper in wrappers[:outer])
    slices = math.prod(wrapper.blocks for wrapper in wrappers[outer:])
    staged = bool(pipeline) and context.cuts_stages
    labelled = list(_labelled(core, 0, staged))
    labels = [label for label, _ in labelled] or [0]
    _check_size(max(labels) + 1, microbatches)
    given = pipeline.schedule if pipeline else "1f1b"
    mesh, common = _mesh_of(core)
    takes = {}
    if inputs is not None and core.is_scripted:
        replicas = _grid(core, ranks_of(given, labels, context), mesh, context).dp
        batching = Batching(replicas, microbatches, slices, context.full_batch)
        takes = record(core, inputs, batching, trained, staged)
        visits = max((take.recording.visits or [0] for take in takes.values()), key=len)
        labels = visits if falls(visits) else sorted({*visits, *labels})
    schedule, name = schedule_of(given, labels, microbatches, context, mesh)
    stages: list[list[Cell]] = [list(common or ()) for _ in schedule.placement]
    if takes:
        stages = _recorded_stages(takes, bool(falls(labels)), schedule.placement, trained)
    else:
        for stage, (_, cell) in zip(
            stage_numbers(labels, schedule.placement), labelled, strict=False
        ):
            stages[stage].append(cell)
        if len(stages[-1]) == len(common or ()) and loss_of(core):
            raise early_loss(labels, schedule.placement)
    if schedule.splits > 1 and common is None:
        problem = "cuts sequences into pieces, which only nn.Transformer can join; use 1f1b"
        raise InputError(problem, key="schedule")
    grid = _grid(core, schedule.ranks, mesh, context)
    if grid.tp > 1 and context.parallel_mode == "data_parallel":
        problem = "data_parallel gives each device whole weights; use hybrid_parallel for tp"
        raise InputError(problem, key="parallel_mode")
    if takes and grid.dp != replicas:
        raise InputError(f"is needed to count the replicas; use {grid.pp}", key="pipeline_stages")
    timeline = given if isinstance(given, Timeline) else None
    by_stage = tuple(map(tuple, stages))
    return Stack(
        core, wrappers, context, grid, by_stage, schedule, name, timeline, slices, mesh, takes
    )


def _mesh_of(core: Cell) -> tuple[Mesh, Sequence[Cell] | None]:
    """That of its Transformer, with the cells that this needs on every stage."""
    host: Any = next((c for _, c in core.cells_and_names() if hasattr(c, "on_every_stage")), None)
    if host and core.is_scripted and (host.mesh != Mesh() or host.model.mtp_layers):
        problem = "cp, ep, pieces, vocab_parallel and mtp_layers need the Transformer itself"
        raise InputError(f"{problem} in a WithLossCell, with a CrossEntropyLoss", key="network")
    return (host.mesh, host.on_every_stage) if host and not core.is_scripted else (Mesh(), None)


def _recorded_stages(
    takes: Mapping[int, Take],
    by_rank: bool,
    placement: tuple[int, ...],
    trained: Collection[Parameter],
) -> list[list[Cell]]:
    parts = {
        row: take.parts(
            stage_numbers(take.recording.visits or [0], placement, by_rank), len(placement)
        )
        for row, take in takes.items()
    }
    uses = [
        [use for part in own for use in uses_of(part)] for own in zip(*parts.values(), strict=True)
    ]
    met = {use for own in uses for use in own}
    used = {
        p
        for use in met
        for p in ([use.parameter] if isinstance(use, Read) else use.cell.get_parameters())
    }
    uses[0] += [Read(parameter, None) for parameter in trained if parameter not in used]
    stages = [Recorded(own, stage == len(uses) - 1) for stage, own in enumerate(uses)]
    for number, stage in enumerate(stages):
        stage.parts = {row: own[number] for row, own in parts.items()}
    return [[stage] for stage in stages]


def _labelled(cell: Cell, label: int, staged: bool) -> Iterator[tuple[int, Cell]]:
    """The cells that cannot be cut, in order, each with its `pipeline_stage` or the last seen."""
    if staged and cell.pipeline_stage is not None:
        label = cell.pipeline_stage
    links, parts = cell.chain(), list[tuple[int, Cell]]()
    if cell.has_script or (links is None and cell.is_scripted):
        links, own = cell.cells(), [Read(p, cell.compute_dtype) for p in cell.get_parameters(False)]
        parts += [(label, Recorded(own, is_last=False))] * bool(own or not links)
    if links is None:
        check_uncut(cell, label, staged)
        yield label, cell
        return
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


def _grid(core: Cell, pp: int, mesh: Mesh, context: ParallelContext) -> Grid:
    sizes = sorted({cell.tp for _, cell in core.cells_and_names()} - {1}) or [1]
    if len(sizes) > 1:
        raise InputError(f"the cells have the sizes {sizes}; give them all the same", key="tp")
    replica = pp * sizes[0]
    devices = (
        context.device_num if context.device_num > 1 else replica * mesh.least_replicas(sizes[0])
    )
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
