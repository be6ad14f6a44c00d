"""The cell that computes gradients on all devices: the base of the step cells."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypedDict

from numpy.typing import DTypeLike

from pipesim.nn import checks
from pipesim.nn.cell import Cell, require_cell
from pipesim.nn.optim.optimizers import Optimizer
from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.context import ParallelContext
from pipesim.nn.parallel.planning import Gradients
from pipesim.nn.parallel.reducers import DistributedGradReducer, PipelineGradReducer
from pipesim.nn.parallel.runner import Runner
from pipesim.nn.parallel.stack import Stack, read_stack
from pipesim.nn.parameter import Parameter
from pipesim.nn.tensor import as_tensor
from pipesim.runtime.execution import Execution
from pipesim.runtime.plan import StepRule
from pipesim.runtime.precision import float_dtype
from pipesim.runtime.transport import Transport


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
    _runner: Runner | None = None

    def __init__(
        self, network: Cell | AutoParallel, parameters: Iterable[Parameter], options: StepKeywords
    ) -> None:
        super().__init__(auto_prefix=False)
        checks.mapping(options, type(self).__name__, StepKeywords.__annotations__, TypeError)
        self.network = network
        inner = network.network if isinstance(network, AutoParallel) else network
        self._cell = require_cell(inner, "network")  # an AutoParallel would hide its parameters
        self.weights = tuple(parameters)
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
            reducer = self._replica_reducer
            gradients = Gradients(self.weights, reducer, self.gradient_dtype, self.reduce_dtype)
            self._runner = Runner(self.stack, gradients, self.optimizer, self.transport)
        return self._runner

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
        self.execution = self.runner.evaluate(inputs)
        return as_tensor(self.execution.loss)

    def _replica_factor(self, stack: Stack) -> float:
        return self._replica_reducer.factor(stack.grid.dp, stack.context)

    def _train(self, inputs: tuple[Any, ...], rule: StepRule) -> Execution:
        if isinstance(self.grad_reducer, PipelineGradReducer):
            rule = replace(rule, factor=rule.factor / self.grad_reducer.scale_sense)
        if not self._is_per_token:
            rule = replace(rule, replica_factor=self._replica_factor(self.runner.stack))
        rule = replace(rule, measures_norm=rule.skips_overflow or self.clip_norm is not None)
        self.execution = None  # so that the last step's gradients are freed first
        self.execution = self.runner.train(inputs, rule)
        return self.execution
