"""The wrappers that attach a loss and cut the batch. They describe; `stack` reads them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from pipesim.nn import checks
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell, require_cell
from pipesim.nn.functional.shapes import chunk
from pipesim.nn.parallel.orders import Order
from pipesim.nn.parallel.runner import Runner
from pipesim.nn.parallel.stack import BatchCutter, read_stack
from pipesim.nn.tape.recording import Recording
from pipesim.nn.tensor import RECORDING, as_tensor
from pipesim.runtime.blocks import Block
from pipesim.runtime.execution import Execution


class WithLossCell(Cell):
    """Maps (data, label) to `loss_fn(backbone(data), label)`."""

    def __init__(self, backbone: Cell, loss_fn: Cell) -> None:
        super().__init__(auto_prefix=False)
        self._backbone = require_cell(backbone, "backbone")
        self._loss_fn = require_cell(loss_fn, "loss_fn")
        loss_fn.is_loss = True

    @property
    def backbone_network(self) -> Cell:
        return self._backbone

    def construct(self, data: Any, label: Any, *others: Any) -> Any:
        return self._loss_fn(self._backbone(data), label, *others)

    def chain(self) -> Sequence[Cell]:
        return [self._backbone, self._loss_fn]


class NestedWrapperError(TypeError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} must go round the whole network, as in {name}(WithLossCell(...))")


class _Summing(BatchCutter):
    """Called by itself, it runs the forward passes alone and returns the sum of the outputs."""

    execution: Execution | None = None

    def __init__(self, network: Cell, blocks: int, name: str) -> None:
        super().__init__(auto_prefix=False)
        self.network = network
        self.blocks = checks.whole(1 if blocks is True else blocks, name)

    def construct(self, *inputs: Any) -> Any:
        if recording := RECORDING.get():
            return self._inside_recording(recording, inputs)
        stack = read_stack(self, inputs=list(map(np.asarray, inputs)))
        self.execution = Runner(stack).evaluate(inputs)
        return as_tensor(self.execution.loss)

    def _inside_recording(self, recording: Recording, inputs: tuple[Any, ...]) -> Any:
        if recording.wrappers is None:
            raise NestedWrapperError(type(self).__name__)
        return recording.call_pipeline(self, inputs)

    def build(self, builder: Builder) -> Block:
        raise NestedWrapperError(type(self).__name__)


class GradAccumulationCell(_Summing):
    """Cuts the batch into `micro_size` micro-batches, and runs one after another."""

    makes_microbatches = True

    def __init__(self, network: Cell, micro_size: int) -> None:
        super().__init__(require_cell(network, "network"), micro_size, "micro_size")

    @property
    def micro_size(self) -> int:
        return self.blocks


class PipelineCell(GradAccumulationCell):
    """Cuts the batch into `micro_size` micro-batches, and the network into stages.

    `stage_config` maps dotted paths below `network` to stages. `schedule` is a name, a `Schedule`,
    or a simulated `Timeline`, whose order is then followed. By default the context chooses.
    """

    is_pipeline = True

    def __init__(
        self,
        network: Cell,
        micro_size: int,
        stage_config: Mapping[str, int] | None = None,
        *,
        schedule: Order | None = None,
    ) -> None:
        super().__init__(network, micro_size)
        self.schedule = schedule
        self.stage_config = stage_config
        cells = {path: cell for path, cell in network.cells_and_names() if path}
        given = {} if stage_config is None else dict(stage_config.items())
        if unknown := [name for name in given if name not in cells]:
            raise KeyError(
                f"stage_config names {', '.join(map(repr, unknown))}, which the network does not "
                f"have; its cells are {', '.join(cells)}"
            )
        for name, stage in given.items():
            checks.whole(stage, f"stage_config[{name!r}]", low=0)
        for name, stage in given.items():
            cells[name].pipeline_stage = stage


class MicroBatchInterleaved(_Summing):
    """Cuts each micro-batch into slices. On a cluster, one computes while another talks."""

    def __init__(self, network: Cell, interleave_num: int = 2) -> None:
        super().__init__(network, interleave_num, "interleave_num")

    def _inside_recording(self, recording: Recording, inputs: tuple[Any, ...]) -> Any:
        if (rows := len(inputs[0])) % self.blocks:
            raise ValueError(
                f"{rows} rows cannot be cut into {self.blocks} slices; pass a multiple"
            )
        slices = zip(*(chunk(given, self.blocks) for given in inputs), strict=True)
        return reduce(operator.add, (self.network(*each) for each in slices))

    @property
    def interleave_num(self) -> int:
        return self.blocks


MicroBatchInterleaved.has_script = True  # inside a network; round it, the devices cut the slices
Pipeline = PipelineCell
GradAccumulation = GradAccumulationCell
