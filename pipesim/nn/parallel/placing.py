"""Where a plan puts each parameter, as a strategy."""

from __future__ import annotations

from collections.abc import Iterable

from pipesim.nn.parallel.layout import Layout
from pipesim.nn.parallel.strategy import Placement, Strategy
from pipesim.runtime.devices import Device
from pipesim.runtime.plan import Plan
from pipesim.runtime.weights import Weight, WeightSpec


def strategy_of_plan(plan: Plan, specs: Iterable[WeightSpec]) -> Strategy:
    places = (
        Placement(spec.name, rank, _layout(spec, rank, plan), spec.shape)
        for spec in specs
        for rank in plan.holders(spec.name)
    )
    return Strategy(tuple(sorted(places, key=lambda place: place.stage)))


def _layout(spec: WeightSpec, rank: int, plan: Plan) -> Layout:
    """A `Layout` has equal blocks, so a tensor that tp cuts unevenly is listed as whole."""
    _, dp, tp = plan.grid
    axes: list[tuple[str, ...]] = [() for _ in spec.shape]
    if spec.split_axis is None or spec.shape[spec.split_axis] % tp == 0:
        if spec.split_axis is not None:
            axes[spec.split_axis] += ("tp",)
        if Weight(spec, Device(), tp, plan.sharding).sharded:
            axes[0] += ("zero",)
    ranks = list(range(rank * dp * tp, (rank + 1) * dp * tp))
    shards = plan.sharding.size
    layout = Layout((dp // shards, shards, tp), ("dp", "zero", "tp"), ranks)
    return layout(*(names if len(names) > 1 else (*names, "None")[0] for names in axes))
