"""Making the copies of a parameter equal, after they were initialised or loaded apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.checkpoint.placement import Network, stack_of, unwrap
from pipesim.nn.parallel.context import using
from pipesim.nn.parallel.layout import Layout
from pipesim.nn.parallel.runner import Runner
from pipesim.nn.training.gradient_cell import GradientCell
from pipesim.runtime.devices import Device
from pipesim.runtime.messages.transport import Collective


def sync_pipeline_shared_parameters(net: Network) -> None:
    """Overwrite later stages' copies of each tied weight with that of the first that uses it."""
    if (runner := _runner(net)) is None:
        return
    for name in (spec.name for spec in runner.specs.values() if not spec.is_spread):
        ranks = runner.plan.holders(name)
        for device in (device for device in runner.plan.grid.devices if device.rank == ranks[0]):
            _broadcast(runner, name, [device._replace(rank=rank) for rank in ranks])
    runner.publish()


def parameter_broadcast(
    net: Network,
    layout: Mapping[str, Layout] | None = None,
    cur_rank: int = 0,
    initial_rank: int = 0,
) -> None:
    """Within each stage, the devices that hold the same slice all take that of the lowest.

    One call acts for all devices of the process. The stack knows its own layouts, so `layout`
    only says which parameters to broadcast; by default, all.
    """
    stack = stack_of(net)
    per_stage = stack.grid.dp * stack.grid.tp
    if checks.whole(cur_rank, "cur_rank", low=0) != stack.context.global_rank:
        problem = f"must be the caller's global_rank; use {stack.context.global_rank}"
        raise InputError(problem, key="cur_rank")
    if checks.whole(initial_rank, "initial_rank", 0, len(stack.grid.devices) - 1) % per_stage:
        problem = f"must be the first of a stage; use {initial_rank - initial_rank % per_stage}"
        raise InputError(problem, key="initial_rank")
    if layout is not None:
        checks.mapping(layout, "layout", stack.core.parameters_dict())
    if (runner := _runner(net)) is None:
        return
    for spec in (copies[0].spec for copies in runner.copies.values() if copies):
        if spec.layerwise or (layout is not None and spec.name not in layout):
            continue
        holders: dict[object, list[Device]] = {}
        for device in stack.grid.devices:
            owned = runner.plan.weight(spec, device).owned
            holders.setdefault((device.rank, *(part.start for part in owned)), []).append(device)
        for group in holders.values():
            _broadcast(runner, spec.name, group)
    runner.publish()


def _runner(net: Network) -> Runner | None:
    """Only a step cell keeps copies on devices. In any other cell a parameter has one value."""
    cell, context = unwrap(net)
    if not isinstance(cell, GradientCell):
        return None
    with using(context):
        cell.runner.refresh()
    return cell.runner


def _broadcast(runner: Runner, name: str, group: Sequence[Device]) -> None:
    local = [runner.holdings[device].weights for device in group if device in runner.holdings]
    copies = [weights[name] for weights in local if name in weights]
    if copies and len(group) > 1:
        call = Collective("broadcast", tuple(group), "initial")
        values = runner.transport.collective(call, [weight.master for weight in copies])
        for weight, value in zip(copies, values, strict=True):
            weight.store(value)
