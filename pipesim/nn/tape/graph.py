"""What a recording holds: values without their numbers, and the nodes that make them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from pipesim.nn.parameter import Parameter
from pipesim.nn.tape.rule import Rule
from pipesim.nn.tensor import leaves
from pipesim.runtime.precision import Array, Dtype


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: Dtype
    needs_gradient: bool
    of_weights: bool = False  # follows from parameters alone, so any pass can make it afresh
    is_known: bool = True  # False if it depends on the weights of another process


class Read(NamedTuple):
    """A parameter that a `construct` uses directly."""

    parameter: Parameter
    compute_dtype: Dtype | None
    sequence_parallel: bool = False


@dataclass(eq=False)
class Load:
    """One of the inputs. Any stage can load it, as each reads the data set in MindSpore."""

    array: Array


class Fused(NamedTuple):
    """A cell with a backward of its own. Its node's operands are its input and its labels."""

    cell: Any
    dropouts_before: int


@dataclass(eq=False, slots=True)
class Node:
    step: Rule | Read | Load | Fused | Part
    operands: tuple[Any, ...]  # values and constants; of a cell, in any nest
    options: Mapping[str, Any]
    result: Any  # a value; of a cell, any nest
    visit: int = 0  # counts the changes of `pipeline_stage` before it
    region: object = None  # the same for all nodes that are recomputed together

    @property
    def inputs(self) -> list[Value]:
        return [operand for operand in leaves(self.operands) if type(operand) is Value]

    @property
    def outputs(self) -> list[Value]:
        return [result for result in leaves(self.result) if type(result) is Value]


@dataclass(frozen=True, eq=False)
class Part:
    """Nodes that run together. As a node's step, it is recomputed."""

    nodes: Sequence[Node]
    weight_nodes: Sequence[Node]  # those of weights alone that it needs
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


def needed(nodes: Sequence[Node], values: Iterable[Value]) -> list[Node]:
    """The nodes that lead to these values."""
    wanted, kept = set(values), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def limit_gradients(nodes: Sequence[Node], objectives: Iterable[Value]) -> None:
    """Nothing is saved for a value that no gradient will reach, such as a metric."""
    reached = set(objectives)
    for node in reversed(nodes):
        for value in node.outputs:
            value.needs_gradient &= value in reached
        if any(value.needs_gradient for value in node.outputs):
            reached.update(node.inputs)


def is_of_weights(node: Node) -> bool:
    return type(node.result) is Value and node.result.of_weights


def cut(
    nodes: Sequence[Node], stage_of_visit: Sequence[int], stages: int, outputs: Sequence[Value]
) -> list[Part]:
    """One part for each stage. Each hands on all that a later one needs, skip connections too."""
    nodes = needed(nodes, outputs)
    weight_nodes = [node for node in nodes if is_of_weights(node)]
    loads = {node.result: node for node in nodes if type(node.step) is Load}
    by_stage: list[list[Node]] = [[] for _ in range(stages)]
    for node in nodes:
        if not is_of_weights(node) and type(node.step) is not Load:
            by_stage[stage_of_visit[node.visit]].append(node)
    parts: list[Part] = []
    for own in reversed(by_stage):
        own = _with_regions(own, weight_nodes, outputs)
        loaded = [loads[value] for value in _free(own, outputs) if value in loads]
        parts.append(part_of([*loaded, *own], weight_nodes, outputs))
        outputs = parts[-1].inputs
    return parts[::-1]


def part_of(nodes: Sequence[Node], weight_nodes: Sequence[Node], outputs: Sequence[Value]) -> Part:
    free = _free(nodes, outputs)
    inputs = tuple(value for value in free if not value.of_weights)
    return Part(nodes, needed(weight_nodes, free), inputs, tuple(outputs))


def _free(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Value]:
    """What the nodes and the outputs need, and the nodes do not make."""
    made = {value for node in nodes for value in node.outputs}
    used = dict.fromkeys([*(value for node in nodes for value in node.inputs), *outputs])
    return [value for value in used if value not in made]


def _with_regions(
    nodes: list[Node], weight_nodes: list[Node], outputs: Sequence[Value]
) -> list[Node]:
    """Folds each run of recomputed nodes into one."""
    folded: list[Node] = []
    used_later = set(outputs)
    for region, backwards in groupby(reversed(nodes), key=lambda node: node.region):
        run = list(backwards)
        if region is None:
            folded += run
        else:
            results = [value for node in run for value in node.outputs if value in used_later]
            part = part_of(run[::-1], weight_nodes, results)
            folded.append(Node(part, (part.inputs,), {}, part.outputs))
        used_later.update(value for node in run for value in node.inputs)
    return folded[::-1]


def whole_part(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Part:
    """All that was recorded, on one device, from inputs that no node makes."""
    (part,) = cut(nodes, [0] * (1 + len(nodes)), 1, outputs)
    return replace(part, inputs=tuple(inputs))
