"""From a stack to what the devices need: a description of each weight, a plan, and an order."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from pipesim.cost.direct import price_direct
from pipesim.cost.table import Bucket as BucketCost
from pipesim.cost.table import StageSync
from pipesim.errors import InputError
from pipesim.graph.lower import lower
from pipesim.graph.tasks import StepOptions, Task
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.layers.losses import Loss
from pipesim.nn.parallel.reducers import DistributedGradReducer
from pipesim.nn.parallel.stack import Stack
from pipesim.nn.parameter import Parameter
from pipesim.runtime.devices import Device
from pipesim.runtime.plan import Plan
from pipesim.runtime.precision import Dtype, wide_dtype
from pipesim.runtime.weights import ALL_RANKS, Sharding, Weight, WeightSpec
from pipesim.runtime.worker import HANDLERS
from pipesim.schedule.shape import Shape
from pipesim.sim.timeline import Timeline, time_graph
from pipesim.spec.document import DirectCosts


@dataclass(frozen=True)
class Gradients:
    """Which gradients a step computes, and how they are kept and reduced."""

    parameters: Collection[Parameter] = ()
    reducer: DistributedGradReducer | None = None
    dtype: Dtype | None = None  # by default that of the master weights
    reduce_dtype: Dtype | None = None


class Survey(Builder):
    """Builds every stage once without values, to learn how each parameter is used."""

    def __init__(self, stack: Stack, gradients: Gradients) -> None:
        super().__init__()
        self.dropouts_before: list[int] = []  # by stage
        self.specs: dict[Parameter, WeightSpec] = {}
        self.users: dict[str, tuple[int, ...]] = {}
        self._grid, self._dtype, self.site.mesh = stack.grid, gradients.dtype, stack.mesh
        self._trained = set(gradients.parameters)
        for self._stage, cells in enumerate(stack.stages):
            self.dropouts_before.append(len(self.dropouts))
            self.chain(*cells)
        if unused := [p.name for p in gradients.parameters if p not in self.specs]:
            problem = f"the network does not use {', '.join(unused[:3])}; pass its own"
            raise InputError(f"{problem} trainable_params()", key="params")

    def weight(self, parameter: Parameter, layer: Cell) -> Weight:
        if parameter not in self.specs and parameter.name in self.users:
            problem = "names two parameters; put the cells in one container, such as a CellList"
            raise InputError(problem, key=parameter.name)
        spec = self._spec(parameter, layer)
        first = self.specs.setdefault(parameter, spec)
        if (first.split_axis, first.partial) != (spec.split_axis, spec.partial):
            problem = "is used both inside and outside tensor parallelism; untie it, or use tp=1"
            raise InputError(problem, key=parameter.name)
        self.users[parameter.name] = (*self.users.get(parameter.name, ()), self._stage)
        return Weight.alone(first)

    def _spec(self, parameter: Parameter, layer: Cell) -> WeightSpec:
        trainable = parameter in self._trained
        tp = self.site.mesh.numbering(self._grid, isinstance(self.home, int)).tp
        is_split = (tp > 1 or self.home == ALL_RANKS) and self.in_split_region
        split_axis = parameter.split_axis if is_split else None
        shares_work = tp > 1 and (self.in_split_region or layer.sequence_parallel)
        return WeightSpec(
            parameter.name,
            parameter.shape,
            parameter.dtype,
            compute_dtype=layer.compute_dtype or parameter.dtype,
            gradient_dtype=self._dtype or wide_dtype(parameter.dtype),
            trainable=trainable,
            split_axis=split_axis,
            partial=shares_work and split_axis is None,
            layerwise=parameter.layerwise_parallel,
            shardable=trainable
            and parameter.parallel_optimizer
            and not parameter.layerwise_parallel,
            home=self.home,
        )


def make_plan(stack: Stack, survey: Survey, gradients: Gradients) -> Plan:
    context, loss = stack.context, stack.loss
    group = context.shard_group(stack.grid.dp) if context.zero else 1
    per_token = isinstance(loss, Loss) and loss.reduction == "token_mean"
    plan = Plan(
        stack.grid,
        stack.schedule,
        stack.slices,
        context.full_batch,
        Sharding(context.zero, group, context.parallel_optimizer_threshold * 1024),
        survey.users,
        buckets=(),
        reduce_dtype=None if context.force_fp32_communication else gradients.reduce_dtype,
        reduces_in_fp32=context.reduces_in_fp32,
        sums_in_fp32=context.force_fp32_communication,
        count_tokens=loss.count if isinstance(loss, Loss) and per_token else None,
        count_terms=loss.count if isinstance(loss, Loss) and loss.reduction == "mean" else None,
        mesh=stack.mesh,
    )
    reducer = gradients.reducer or DistributedGradReducer(gradients.parameters)
    stages = _messages_by_stage(plan, survey.specs)
    return replace(plan, buckets=tuple(tuple(reducer.buckets(sizes, context)) for sizes in stages))


def _messages_by_stage(plan: Plan, specs: Mapping[Parameter, WeightSpec]) -> list[dict[str, int]]:
    """The bytes of each gradient. A tied weight goes with a rank's first stage that uses it."""
    stages: list[dict[str, int]] = [{} for _ in plan.placement]
    for spec in (spec for spec in specs.values() if spec.trainable):
        elements = math.prod(plan.weight(spec, Device()).shape)
        size_bytes = elements * plan.message_dtype(spec.gradient_dtype).itemsize
        for stage in {plan.placement[s]: s for s in reversed(plan.users[spec.name])}.values():
            stages[stage][spec.name] = size_bytes
    return stages


def training_order(stack: Stack, plan: Plan) -> tuple[Task, ...]:
    """The tasks that have a handler, by their simulated start."""
    timeline = stack.timeline or _equal_stages_timeline(stack, plan)
    tasks = timeline.graph.tasks(timeline.execution_order())
    return tuple(task for task in tasks if task.kind in HANDLERS)


def _equal_stages_timeline(stack: Stack, plan: Plan) -> Timeline:
    ends = {plan.placement[0], plan.placement[-1]}
    has_replicas = plan.grid.dp > 1
    options = StepOptions(
        free_transfers=True,
        buckets=tuple(has_replicas * len(buckets) for buckets in plan.buckets),
        overlap_reduce=True,
        gather="after_update" if has_replicas and plan.sharding.level in (1, 2) else "none",
        tied_embeddings=any(ends <= set(plan.holders(name)) for name in plan.users),
    )
    given = DirectCosts.parse({"forward": 1, "backward_input": 1, "backward_weight": 1})
    syncs = tuple(StageSync((BucketCost(0.0),) * count) for count in options.buckets)
    costs = replace(price_direct(given, plan.placement, Shape(plan.grid.pp, 1, 1)), syncs=syncs)
    costs = replace(costs, variants=costs.variants * stack.schedule.splits)
    return time_graph(lower(stack.schedule, options), costs, "fast")
