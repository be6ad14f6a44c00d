"""The strategy of a wrapper stack: where its devices keep each parameter. Allocates nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pipesim import files
from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.cell import Cell, require_cell
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.context import ParallelContext, current_context, using
from pipesim.nn.parallel.layout import Layout
from pipesim.nn.parallel.placing import strategy_of_plan
from pipesim.nn.parallel.planning import Gradients, Survey, make_plan
from pipesim.nn.parallel.stack import BatchCutter, Stack, read_stack
from pipesim.nn.parallel.strategy import AnyPath, Strategy, strategy_of_layouts
from pipesim.nn.training.gradient_cell import GradientCell

Network = Cell | AutoParallel


def unwrap(net: Network) -> tuple[Cell, ParallelContext]:
    """The outermost cell, and the context that it runs under."""
    if isinstance(net, AutoParallel):
        return require_cell(net.network, "net"), net.context
    return require_cell(net, "net"), current_context()


def stack_of(net: Network) -> Stack:
    cell, context = unwrap(net)
    if not isinstance(cell, (GradientCell, BatchCutter)):  # the network alone is one stage
        context = replace(context, pipeline_stages=1, pipeline_segments=1, auto_pipeline=False)
    with using(context):
        return cell.stack if isinstance(cell, GradientCell) else read_stack(cell)


def strategy_of(net: Network) -> Strategy:
    cell, stack = unwrap(net)[0], stack_of(net)
    gradients = Gradients(cell.weights if isinstance(cell, GradientCell) else ())
    survey = Survey(stack, gradients)
    return strategy_of_plan(make_plan(stack, survey, gradients), survey.specs.values())


def save_strategy(
    source: Network | Mapping[str, Layout], file: AnyPath, stage: int | None = None
) -> None:
    """Write the strategy of a stack, or of layouts by parameter name; with `stage`, that one's."""
    number = 0 if stage is None else checks.whole(stage, "stage", low=0)
    if isinstance(source, Mapping):
        places = strategy_of_layouts(source, number).placements
    else:
        places = tuple(p for p in strategy_of(source).placements if stage in (None, p.stage))
    if not places:
        raise InputError("there is no parameter to list; choose another", key="stage")
    files.write_text(Path(file), Strategy(places).to_json())
