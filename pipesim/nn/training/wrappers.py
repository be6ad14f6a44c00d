"""The wrappers that attach a loss and cut the batch. They describe; `stack` reads them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pipesim.nn import checks
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell, require_cell
from pipesim.nn.parallel.runner import Runner
from pipesim.nn.parallel.stack import BatchCutter, Order, read_stack
from pipesim.nn.tensor import as_tensor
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


class _Summing(BatchCutter):
    """Called by itself, it runs the forward passes alone and returns the sum of the outputs."""

    execution: Execution | None = None

    def __init__(self, network: Cell, blocks: int, name: str) -> None:
        super().__init__(auto_prefix=False)
        self.network = network
        self.blocks = checks.whole(1 if blocks is True else blocks, name)

    def construct(self, *inputs: Any) -> Any:
        self.execution = Runner(read_stack(self)).evaluate(inputs)
        return as_tensor(self.execution.loss)

    def build(self, builder: Builder) -> Block:
        name = type(self).__name__
        raise TypeError(f"{name} must go round the whole network, as in {name}(WithLossCell(...))")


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

    @property
    def interleave_num(self) -> int:
        return self.blocks


Pipeline = PipelineCell
GradAccumulation = GradAccumulationCell
