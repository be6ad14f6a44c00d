"""A network with a `construct` of its own, recorded on each part of a batch and cut into stages."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipesim.errors import InputError
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.parameter import Parameter
from pipesim.nn.tape import graph
from pipesim.nn.tape.graph import Fused, Load, Node, Part, Read
from pipesim.nn.tape.recording import Recording, Scout, Traced, operand_of, setting
from pipesim.nn.tape.replay import Machine, Replay
from pipesim.nn.tensor import RECORDING, as_tensor, mapped
from pipesim.runtime.batch import Batching
from pipesim.runtime.blocks import Block, Labels, Pending
from pipesim.runtime.precision import Array, wide
from pipesim.runtime.site import Site

Use = Fused | Read


@dataclass(frozen=True)
class Take:
    """The recording of one slice."""

    recording: Recording
    output: Traced
    others: tuple[Any, ...]  # further results, which get no gradient

    def parts(self, stage_of_visit: Sequence[int], stages: int) -> list[Part]:
        nodes, outputs = self.recording.nodes, [self.output.value]
        graph.limit_gradients(nodes, outputs)
        return graph.cut(nodes, stage_of_visit, stages, outputs)

    @property
    def loss(self) -> Cell | None:
        """The built-in loss that makes the output, from the labels as they were given."""
        nodes = self.recording.nodes
        labels = [node.result for node in nodes if isinstance(node.step, Load)][1:]
        for node in nodes:
            if isinstance(node.step, Fused) and node.step.cell.is_loss:
                given = node.operands[1:]
                is_plain = len(given) <= len(labels) and all(
                    a is b for a, b in zip(given, labels, strict=False)
                )
                if is_plain and node.result is self.output.value:
                    return node.step.cell  # type: ignore[no-any-return]
                if getattr(node.step.cell, "reduction", None) == "token_mean":
                    problem = "token_mean must be the last step, on the labels as they were given"
                    raise InputError(
                        f"{problem}; else use sum, and divide yourself", key="reduction"
                    )
        return None


def record(
    core: Cell,
    inputs: Sequence[Array],
    batching: Batching,
    trained: Collection[Parameter],
    staged: bool,
) -> dict[int, Take]:
    """By each slice's first row in the global batch."""
    batching.check(inputs)
    takes, scout, kept = {}, Scout(), set(trained)
    machine = Machine(scout)
    for replica in range(batching.readers):
        for cut in (cut for cuts in batching.cuts(inputs, replica).values() for cut in cuts):
            scout.site.cut = cut
            with setting(RECORDING, recording := Recording(machine, kept, staged)):
                result = core(*(recording.load(array) for array in (cut.x, *cut.labels)))
                first, *others = result if isinstance(result, tuple | list) else [result]
                if type(output := operand_of(first)) is not Traced:
                    output = recording.load(as_tensor(output))
            takes[int(cut.rows[0])] = Take(recording, output, tuple(others))
    return takes


def uses_of(part: Part) -> Iterator[Use]:
    nodes: Sequence[Node] = (*part.weight_nodes, *part.nodes)
    for step in (node.step for node in nodes):
        if isinstance(step, Part):
            yield from uses_of(step)
        elif isinstance(step, Fused | Read):
            yield step


def plain(results: Any) -> Any:
    return mapped(lambda one: as_tensor(one.asnumpy()) if type(one) is Traced else one, results)


class Recorded(Cell):
    """One stage. A device has all of `uses`, and runs what `parts` holds for the slice at hand."""

    def __init__(self, uses: Sequence[Use], is_last: bool) -> None:
        super().__init__(auto_prefix=False)
        self.uses, self.is_last = dict.fromkeys(uses), is_last
        self.parts: dict[int, Part] = {}
        cells = (use.cell for use in uses if isinstance(use, Fused))
        vars(self).update({str(number): cell for number, cell in enumerate(cells)})

    def build(self, builder: Builder) -> Block:
        machine = Machine(builder)
        for use in self.uses:
            if isinstance(use, Read):
                machine.weight(use)
            else:
                machine.block(use)
                builder.dropouts += machine.dropouts[use]
        return _Replaying(self, machine, builder.site)


@dataclass(frozen=True)
class _Replaying:
    stage: Recorded
    machine: Machine
    site: Site

    @property
    def _replay(self) -> Replay:
        assert self.site.cut
        return Replay(self.stage.parts[int(self.site.cut.rows[0])], self.machine)

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        y, saved = await self._replay.forward(x if isinstance(x, tuple) else (), labels)
        if not self.stage.is_last:
            return y, saved
        return y[0] if y[0].ndim else wide(y[0]), saved  # a loss scale would overflow a half

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return await self._replay.backward(saved, (dy,) if self.stage.is_last else dy, pending)
