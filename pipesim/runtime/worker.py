"""One device's step, with a handler for each kind of task. A message leaves with its pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipesim.graph.tasks import IS_PASS, Kind, Task
from pipesim.runtime.blocks import Pending
from pipesim.runtime.closing import Closing
from pipesim.runtime.execution import DeviceReport
from pipesim.runtime.holding import Holding
from pipesim.runtime.ledger import Ledger
from pipesim.runtime.messages.transport import Purpose, Tag, Transport
from pipesim.runtime.outputs import Output, Outputs
from pipesim.runtime.plan import StepRule
from pipesim.runtime.post import Post
from pipesim.runtime.precision import Array


class Worker:
    """Without a `rule` there is no backward pass, and nothing is saved for one."""

    def __init__(
        self, holding: Holding, transport: Transport, inputs: Sequence[Array], rule: StepRule | None
    ) -> None:
        self.holding, self.transport, self.inputs = holding, transport, inputs
        self.trains, self.rule = rule is not None, rule or StepRule()
        self.device, self.plan, self.site = holding.device, holding.plan, holding.site
        self.last_stage = len(self.plan.placement) - 1
        self.report = holding.report = DeviceReport()
        self.post = Post(holding, transport)
        self.ledger, self.closing = Ledger(), Closing(holding, self.rule)
        self.outputs = Outputs(holding, self.post, inputs)
        self.weights = {stage: holding.weights_of(stage) for stage in holding.stages}
        self.sharded = {s: [w for w in own if w.sharded] for s, own in self.weights.items()}
        self.cuts = self.plan.batching.cuts(inputs, self.device.replica)
        holding.task, self.site.carried = None, {}
        for weight in holding.weights.values():
            weight.clear_gradients()

    async def start(self, broadcast_weights: Sequence[str]) -> None:
        await self.holding.copy_from_first_replica(broadcast_weights)

    async def run(self, task: Task) -> None:
        self.holding.task = task
        with self.transport.running(self.device, task):
            await getattr(self, HANDLERS[task.kind])(task)
        self.holding.task = None
        if IS_PASS[task.kind]:
            self.report.live_bytes.append((task, self.ledger.live_bytes))

    async def finish(self, broadcast_result: bool) -> None:
        await self.outputs.report(broadcast_result)

    async def forward(self, task: Task) -> None:
        stage, block = task.stage, self.holding.stages[task.stage]
        xs = self._receive("activation", stage - 1, task) if stage else self._first_inputs(task)
        await self._fetch_weights(stage)
        ys, saved = [], []
        for cut, x in self._by_slice(task.index, task.piece, xs):
            y, kept = await block.forward(x, cut.labels)
            ys.append(y)
            saved.append(kept)
        if self.trains:
            self._hold(task, saved)
        self._drop_weights(stage)
        if stage == self.last_stage:
            await self._take_outputs(task, ys)
        else:
            self._send("activation", stage + 1, task, ys)

    async def backward(self, task: Task) -> None:
        dxs, pending = await self._input_gradient(task)
        await self._add_weight_gradients(task.stage, pending)
        self._hand_back(task, dxs)  # only now, as in the task graph and in the frameworks

    async def input_gradient(self, task: Task) -> None:
        dxs, pending = await self._input_gradient(task)
        self._hold(task, pending)
        self._hand_back(task, dxs)

    async def weight_gradient(self, task: Task) -> None:
        await self._add_weight_gradients(task.stage, self._release(task))

    async def reduce(self, task: Task) -> None:
        await self.closing.reduce(task)

    async def exchange_tied(self, task: Task) -> None:
        await self.closing.complete_gradients()

    async def update(self, task: Task) -> None:
        await self.exchange_tied(task)
        await self.closing.update()

    async def gather(self, task: Task) -> None:
        await self.closing.gather(task)

    def _first_inputs(self, task: Task) -> list[Any]:
        return [cut.x.copy() for cut in self.cuts[task.index, task.piece]]

    async def _take_outputs(self, task: Task, ys: list[Any]) -> None:
        cuts = zip(self.cuts[task.index, task.piece], ys, strict=True)
        slices = [Output(np.asarray(y), await self.outputs.share(c), c.tokens) for c, y in cuts]
        self.outputs.keep(task.index, task.piece, slices)

    async def _output_gradients(self, task: Task) -> list[Any]:
        return self.outputs.gradients(task.index, task.piece, self.rule.seed)

    async def _input_gradient(self, task: Task) -> tuple[list[Any], list[Pending]]:
        if (stage := task.stage) == self.last_stage:
            dys = await self._output_gradients(task)
        else:
            dys = self._receive("gradient", stage + 1, task)
        await self._fetch_weights(stage)
        block = self.holding.stages[stage]
        pending: list[Pending] = []
        slices = self._by_slice(task.index, task.piece, self._release(task), dys)
        return [await block.backward(kept, dy, pending) for _, kept, dy in slices], pending

    def _hand_back(self, task: Task, dxs: list[Any]) -> None:
        self._drop_weights(task.stage)
        if task.stage:
            self._send("gradient", task.stage - 1, task, dxs)

    async def _add_weight_gradients(self, stage: int, pending: list[Pending]) -> None:
        for leaf, arrays in pending:
            leaf.add_weight_gradients(arrays)
        self.closing.due[stage] -= 1
        if self.plan.sharding.level >= 2:
            await self.holding.scatter_gradients(self.sharded[stage])

    async def _fetch_weights(self, stage: int) -> None:
        if missing := [weight for weight in self.sharded[stage] if weight.working is None]:
            await self.holding.gather(missing)

    def _drop_weights(self, stage: int) -> None:
        if self.plan.sharding.level == 3:
            for weight in self.sharded[stage]:
                weight.working = None

    def _hold(self, task: Task, value: object) -> None:
        not_activations = [self.inputs, [weight.working for weight in self.weights[task.stage]]]
        self.ledger.hold((task.stage, task.index, task.piece), value, not_activations)

    def _release(self, task: Task) -> Any:
        return self.ledger.release((task.stage, task.index, task.piece))

    def _by_slice(self, microbatch: int, piece: int, *lists: list[Any]) -> Iterator[Any]:
        """Each slice's cut with its item of each list. The site follows."""
        readers, microbatches, slices, _, cp, pieces = self.plan.batching
        means = readers * microbatches * slices if self.plan.count_tokens else 1
        self.site.seed = self.rule.seed * pieces[piece] / (sum(pieces) * cp * means)
        for items in zip(self.cuts[microbatch, piece], *lists, strict=True):
            self.site.cut = items[0]
            yield items

    def _send(self, purpose: Purpose, stage: int, task: Task, slices: list[Any]) -> None:
        rank = self.plan.ranks_of[stage][task.index]
        self.post.send(rank, Tag(purpose, stage, task.index, task.piece), slices)

    def _receive(self, purpose: Purpose, sender: int, task: Task) -> list[Any]:
        rank = self.plan.ranks_of[sender][task.index]
        return self.post.receive(rank, Tag(purpose, task.stage, task.index, task.piece))


HANDLERS = {  # by name, so that a subclass may bring its own
    Kind.FORWARD: "forward",
    Kind.BACKWARD: "backward",
    Kind.INPUT_GRAD: "input_gradient",
    Kind.WEIGHT_GRAD: "weight_gradient",
    Kind.VOCAB: "vocabulary",
    Kind.REDUCE: "reduce",
    Kind.EXCHANGE_TIED: "exchange_tied",
    Kind.SUM_COPIES: "exchange_tied",
    Kind.UPDATE: "update",
    Kind.GATHER: "gather",
}
