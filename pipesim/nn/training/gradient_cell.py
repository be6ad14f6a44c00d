"""The cell that computes gradients on all devices: the base of the step cells."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from pipesim.nn import checks
from pipesim.nn.cell import Cell, require_cell
from pipesim.nn.optim.optimizers import Optimizer
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.context import ParallelContext
from pipesim.nn.parallel.planning import Gradients
from pipesim.nn.parallel.reducers import DistributedGradReducer, PipelineGradReducer
from pipesim.nn.parallel.runner import Runner
from pipesim.nn.parallel.script import Take
from pipesim.nn.parallel.stack import Stack, read_stack, unwrapped
from pipesim.nn.parameter import Parameter, ParameterTuple
from pipesim.nn.tensor import as_tensor
from pipesim.nn.training.records import keep_layout, keep_norms
from pipesim.runtime.execution import Execution
from pipesim.runtime.messages.transport import Transport
from pipesim.runtime.plan import StepRule
from pipesim.runtime.precision import float_dtype


class StepKeywords(TypedDict, total=False):
    """The keywords that all step cells take."""

    clip_norm: float | None  # the largest norm of all gradients together; inf only measures it
    gradient_dtype: DTypeLike | None  # in which micro-batches add up; default: the masters'
    reduce_dtype: DTypeLike | None  # in which replicas exchange gradients; default: the context's
    context: ParallelContext | None  # default: the one that is current at the first call
    transport: Transport | None


class GradientCell(Cell):
    """Computes gradients on the devices, which it sets up when it is first called."""

    optimizer: Optimizer | None = None
    execution: Execution | None = None  # what the latest call did
    calls = 0
    _runner: Runner | None = None

    def __init__(
        self, network: Cell | AutoParallel, parameters: Iterable[Parameter], options: StepKeywords
    ) -> None:
        super().__init__(auto_prefix=False)
        checks.mapping(options, type(self).__name__, StepKeywords.__annotations__, TypeError)
        self.network = network
        inner = network.network if isinstance(network, AutoParallel) else network
        self._cell = require_cell(inner, "network")  # an AutoParallel would hide its parameters
        self.weights = ParameterTuple(parameters)
        self.grad_reducer: DistributedGradReducer | PipelineGradReducer
        self.grad_reducer = DistributedGradReducer(self.weights)
        self.clip_norm = options.get("clip_norm")
        if self.clip_norm not in (None, math.inf):
            checks.number(self.clip_norm, "clip_norm", positive=True)
        self.context, self.transport = options.get("context"), options.get("transport")
        self.gradient_dtype, self.reduce_dtype = (
            None if dtype is None else float_dtype(dtype)
            for dtype in (options.get("gradient_dtype"), options.get("reduce_dtype"))
        )

    @property
    def stack(self) -> Stack:
        """The stages and devices: as they were set up, or else as they would be now."""
        return self._runner.stack if self._runner else read_stack(self.network, self.context)

    @property
    def is_set_up(self) -> bool:
        return self._runner is not None

    @property
    def runner(self) -> Runner:
        if self._runner is None or not self._runner.knows_names:
            self._runner = self._runner_of(self.stack)
        return self._runner

    def _runner_of(self, stack: Stack) -> Runner:
        reducer = self._replica_reducer
        gradients = Gradients(self.weights, reducer, self.gradient_dtype, self.reduce_dtype)
        runner = Runner(stack, gradients, self.optimizer, self.transport)
        keep_layout(runner)
        return runner

    def _record(self, inputs: tuple[Any, ...], takes_others: bool = False) -> list[Take]:
        """Run a `construct` on these inputs. The devices change only if it uses something new."""
        context = self._runner.stack.context if self._runner else self.context
        if not unwrapped(self.network, context)[0].is_scripted:
            return []
        stack = read_stack(self.network, context, list(map(np.asarray, inputs)), self.weights)
        if not takes_others and any(take.others for take in stack.takes.values()):
            raise TypeError(
                "the network must return one result; for more, use value_and_grad(has_aux=True)"
            )
        if stack.takes and not (self._runner and self._runner.stack.takes_on(stack)):
            self._runner = self._runner_of(stack)
        return [take for _, take in sorted(stack.takes.items())]

    @property
    def _replica_reducer(self) -> DistributedGradReducer:
        if isinstance(self.grad_reducer, DistributedGradReducer):
            return self.grad_reducer
        return DistributedGradReducer(self.weights)

    @property
    def _is_per_token(self) -> bool:
        """Then the loss is a mean over the whole batch already, and nothing divides it again."""
        return self.runner.plan.count_tokens is not None

    def evaluate(self, *inputs: Any) -> Any:
        """The forward passes alone, on the same devices."""
        self._record(inputs)
        self.execution = self.runner.evaluate(inputs)
        return as_tensor(self.execution.loss)

    def _replica_factor(self, stack: Stack) -> float:
        return self._replica_reducer.factor(stack.grid.dp // stack.mesh.cp, stack.context)

    def _train(self, inputs: tuple[Any, ...], rule: StepRule) -> Execution:
        if isinstance(self.grad_reducer, PipelineGradReducer):
            rule = replace(rule, factor=rule.factor / self.grad_reducer.scale_sense)
        if not self._is_per_token:
            rule = replace(rule, replica_factor=self._replica_factor(self.runner.stack))
        rule = replace(rule, measures_norm=rule.skips_overflow or self.clip_norm is not None)
        self.execution = None  # so that the last step's gradients are freed first
        self.execution = self.runner.train(inputs, rule)
        keep_norms(self.runner.stack, self.execution, self.calls)
        self.calls += 1
        return self.execution
