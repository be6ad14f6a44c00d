"""Puts a stack on its devices, and keeps them and the user's objects in agreement.

After an update the devices hold the only current values. A `Parameter`, and the optimizer's
`state`, then read from them on demand; what the user sets is handed out before the next step.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipesim.graph.tasks import Task
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell, check_inputs
from pipesim.nn.optim.optimizers import Optimizer, State
from pipesim.nn.parallel.planning import (
    Gradients,
    Survey,
    make_plan,
    training_order,
)
from pipesim.nn.parallel.stack import Stack
from pipesim.nn.parameter import Parameter
from pipesim.runtime.devices import assemble
from pipesim.runtime.execution import Execution
from pipesim.runtime.executor import execute, inference_order
from pipesim.runtime.holding import Holding
from pipesim.runtime.messages.transport import InProcessTransport, Transport
from pipesim.runtime.plan import StepRule
from pipesim.runtime.precision import Array
from pipesim.runtime.weights import Weight


class _DeviceBuilder(Builder):
    def __init__(self, holding: Holding, survey: Survey, stage: int) -> None:
        super().__init__(survey.dropouts[: survey.dropouts_before[stage]])
        self.holding, self.specs, self.group = holding, survey.specs, holding.groups.tensor
        self.site = holding.site

    def weight(self, parameter: Parameter, layer: Cell) -> Weight:
        holding, spec = self.holding, self.specs[parameter]
        weight = holding.plan.weight(spec, holding.device)
        return holding.weights.setdefault(spec.name, weight)


class Runner:
    def __init__(
        self,
        stack: Stack,
        gradients: Gradients = Gradients(),  # noqa: B008
        optimizer: Optimizer | None = None,
        transport: Transport | None = None,
    ) -> None:
        survey = Survey(stack, gradients)
        self.stack, self.optimizer, self.specs = stack, optimizer, survey.specs
        self.plan = make_plan(stack, survey, gradients)
        self.transport = transport or InProcessTransport()
        self.trained = tuple(gradients.parameters)
        self.holdings = {d: Holding(d, self.plan) for d in self.transport.local_devices(stack.grid)}
        stages_of: dict[int, list[int]] = {}
        for stage, ranks in enumerate(stack.schedule.holders):
            for rank in ranks:
                stages_of.setdefault(rank, []).append(stage)
        self.dropouts = set(survey.dropouts)
        self._layers: list[tuple[Cell, Cell]] = []
        for device, holding in self.holdings.items():
            for stage in stages_of.get(device.rank, ()):
                builder = _DeviceBuilder(holding, survey, stage)
                holding.stages[stage] = builder.chain(*stack.stages[stage])
                self._layers += builder.copies
        by_name: dict[str, list[Weight]] = {name: [] for name in survey.users}
        for holding in self.holdings.values():
            for name, weight in holding.weights.items():
                by_name[name].append(weight)
        self.copies = {parameter: by_name[spec.name] for parameter, spec in survey.specs.items()}
        self._versions: dict[Parameter, int] = {}
        self._state: ChainMap[str, State] | None = None
        self._unbroadcast: list[str] = []

    @property
    def knows_names(self) -> bool:
        """False once an outer cell has renamed a parameter, or its shape has changed."""
        return all((p.name, p.shape) == (s.name, s.shape) for p, s in self.specs.items())

    @cached_property
    def order(self) -> tuple[Task, ...]:
        return training_order(self.stack, self.plan)

    def train(self, inputs: Sequence[Any], rule: StepRule) -> Execution:
        execution = self._execute(self.order, inputs, rule, broadcast_result=True)
        if rule.update and not (rule.skips_overflow and execution.overflow):
            self.publish()
        return execution

    def evaluate(self, inputs: Sequence[Any]) -> Execution:
        broadcast = self.stack.context.pipeline_result_broadcast
        return self._execute(inference_order(self.plan), inputs, None, broadcast)

    def _execute(
        self,
        order: tuple[Task, ...],
        inputs: Sequence[Any],
        rule: StepRule | None,
        broadcast_result: bool,
    ) -> Execution:
        check_inputs(self.stack.core, len(inputs))
        self.refresh()
        reports = execute(
            self.plan,
            order,
            self.holdings,
            self.transport,
            [np.asarray(given) for given in inputs],
            rule,
            broadcast_weights=self._unbroadcast if self.stack.context.parameter_broadcast else (),
            broadcast_result=broadcast_result,
        )
        self._unbroadcast = []
        for dropout in self.dropouts:
            dropout.calls += dropout.training
        grid = self.stack.grid
        viewer = grid.devices[self.stack.context.global_rank].on_rank(self.plan.placement[-1])
        names = tuple(parameter.name for parameter in self.trained) if rule else ()
        return Execution(grid, order, names, viewer, reports)

    def refresh(self) -> None:
        """Hand out whatever the devices have not seen."""
        for layer, bound in self._layers:  # such as `training`
            settings = vars(layer).items()
            vars(bound).update(s for s in settings if not isinstance(s[1], (Cell, Parameter)))
        for parameter, copies in self.copies.items():
            if self._versions.get(parameter) == parameter.version:
                continue
            if parameter not in self._versions:
                self._unbroadcast.append(parameter.name)
            if copies:
                value = parameter.peek()
                for weight in copies:
                    weight.load(value)
            self._versions[parameter] = parameter.version
        if self.optimizer:
            self._refresh_state(self.optimizer)

    def _refresh_state(self, optimizer: Optimizer) -> None:
        optimizer.follow_names()
        known = self._state if optimizer.state is self._state else None
        if known is not None and not known.maps[0]:
            return
        for parameter in self.trained:
            if known is not None and parameter.name not in known.maps[0]:
                continue
            given = optimizer.state.get(parameter.name) if self.copies[parameter] else None
            for weight in self.copies[parameter]:
                weight.state = optimizer.initial_state(weight.master)
                for key, zeros in weight.state.items() if given else ():
                    zeros[...] = (given or {})[key][weight.owned]
        held = _HeldState({p.name: self.copies[p] for p in self.trained if self.copies[p]})
        optimizer.state = self._state = ChainMap({}, held)  # type: ignore[arg-type]

    def publish(self) -> None:
        """Make the devices' master weights the values of the parameters."""
        for parameter in self.trained:
            parameter.read_from(partial(_masters, parameter.name, self.copies[parameter]))
            self._versions[parameter] = parameter.version


def _masters(name: str, copies: Sequence[Weight]) -> Array:
    return assemble(name, (weight.piece(weight.master) for weight in copies))


class _HeldState(Mapping[str, State]):
    """The optimizer's state as whole arrays, put together when asked for."""

    def __init__(self, copies: Mapping[str, Sequence[Weight]]) -> None:
        self._copies = copies

    def __getitem__(self, name: str) -> State:
        copies = self._copies[name]
        return {k: assemble(name, (w.piece(w.state[k]) for w in copies)) for k in copies[0].state}

    def __iter__(self) -> Iterator[str]:
        return iter(self._copies)

    def __len__(self) -> int:
        return len(self._copies)
