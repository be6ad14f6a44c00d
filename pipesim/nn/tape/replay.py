"""Runs a recorded part as a block, with the backward pass in two halves.

The first half follows the activations. It leaves to the second each derivative by a value that
follows from weights alone, with just the arrays that this derivative reads. Such values are never
saved: both passes make them from the weights that the device has at the time.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pipesim.nn.tape.graph import Fused, Load, Node, Part, Read, Value
from pipesim.nn.tape.rule import Rule
from pipesim.nn.tensor import leaves, mapped
from pipesim.runtime.blocks import Block, Labels, Pending, Recompute
from pipesim.runtime.precision import Array, wide_dtype
from pipesim.runtime.weights import Weight

Arrays = dict[Value, Any]


class Machine:
    """One device's blocks and weights, each made when a node first asks for it."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self._blocks: dict[Fused, Block] = {}
        self.dropouts: dict[Fused, list[Any]] = {}  # the uses inside each block
        self.weights: dict[Any, Weight] = {}

    def weight(self, read: Read) -> Weight:
        if read.parameter not in self.weights:
            self.weights[read.parameter] = self.builder.weight(read.parameter, read)
        return self.weights[read.parameter]

    def read(self, read: Read) -> Array:
        return self.weight(read).data.astype(read.compute_dtype or read.parameter.dtype, copy=False)

    def block(self, step: Fused | Part) -> Block:
        if isinstance(step, Part):
            return Recompute(Replay(step, self))
        if step not in self._blocks:
            builder = self.builder.after(step.dropouts_before)
            self._blocks[step] = step.cell.build(builder)
            self.dropouts[step] = builder.dropouts[step.dropouts_before :]
        return self._blocks[step]


def _saved_by(node: Node, operands: list[Any], y: Array) -> tuple[Any, ...] | None:
    """The operands and the output, with None for what no derivative reads or is no activation."""
    if not node.result.needs_gradient:
        return None
    read = {place for n in _differentiated(node) for place in _rule(node).reads(n, len(operands))}
    values, arrays = (*node.operands, node.result), (*operands, y)
    return tuple(
        array if place in read and type(value) is Value and not value.of_weights else None
        for place, (value, array) in enumerate(zip(values, arrays, strict=True))
    )


class Replay:
    """Takes and returns a tuple with an array for each of the part's inputs and outputs."""

    def __init__(self, part: Part, machine: Machine) -> None:
        self.part, self.machine = part, machine

    def _of_weights(self) -> Arrays:
        arrays: Arrays = {}
        for node in self.part.weight_nodes:
            if isinstance(node.step, Read):
                arrays[node.result] = self.machine.read(node.step)
            else:
                arrays[node.result] = _rule(node).evaluate(_filled(node, arrays), node.options)
        return arrays

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        arrays = self._of_weights() | dict(zip(self.part.inputs, x, strict=True))
        saved: list[Any] = []
        for node in self.part.nodes:
            if isinstance(node.step, Rule):
                operands = _filled(node, arrays)
                _check_shapes(node, operands)
                y = node.step.evaluate(operands, node.options)
                kept = _saved_by(node, operands, y)
            elif isinstance(node.step, Load):
                y, kept = node.step.array.copy(), None
            else:
                first, *others = mapped(
                    lambda v: arrays[v] if type(v) is Value else v, node.operands
                )
                y, kept = await self._block(node).forward(first, tuple(others))
                kept = kept if any(value.needs_gradient for value in node.outputs) else None
            for value, array in zip(leaves(node.result), leaves(y), strict=True):
                if type(value) is Value:
                    arrays[value] = np.asarray(array)
            saved.append(kept)
        return tuple(arrays[value] for value in self.part.outputs), saved

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        weights = self._of_weights()
        gradients: Arrays = {}
        put_off: list[tuple[Any, ...]] = []
        for value, gradient in zip(self.part.outputs, dy, strict=True):
            _add(gradients, value, gradient)
        for node in reversed(self.part.nodes):
            kept = saved.pop()
            if not any(value in gradients for value in node.outputs):
                continue
            if isinstance(node.step, Rule):
                g, known = gradients.pop(node.result), _known(node, kept, weights)
                for n in _differentiated(node):
                    if node.operands[n].of_weights:
                        put_off.append((_Opaque(node), n, g, _only_read(node, n, known)))
                    else:
                        _pass_on(gradients, node, n, g, known)
            else:
                await self._backward_of_block(node, kept, gradients, pending)
        dx = tuple(gradients.pop(value, None) for value in self.part.inputs)
        if put_off or gradients:
            pending.append((self, (put_off, gradients, self._kept_of_weights(weights))))
        return dx

    def _block(self, node: Node) -> Block:
        assert isinstance(node.step, (Fused, Part))
        return self.machine.block(node.step)

    async def _backward_of_block(
        self, node: Node, kept: Any, gradients: Arrays, pending: list[Pending]
    ) -> None:
        def gradient_of(value: Any) -> Any:
            if type(value) is not Value or (value not in gradients and type(node.step) is Part):
                return None
            return (
                gradients.pop(value) if value in gradients else np.zeros(value.shape, value.dtype)
            )

        dx = await self._block(node).backward(kept, mapped(gradient_of, node.result), pending)
        inputs = leaves(node.operands[0])
        for value, gradient in zip(inputs, leaves(dx), strict=True) if dx is not None else ():
            _add(gradients, value, gradient)

    def _kept_of_weights(self, weights: Arrays) -> list[Any]:
        """By weight node, what its derivatives read: ZeRO-3 drops the weights before they run."""
        kept: list[Any] = []
        for node in self.part.weight_nodes:
            has_derivatives = isinstance(node.step, Rule) and node.result.needs_gradient
            known = _known(node, (None,) * (len(node.operands) + 1), weights)
            operands = _differentiated(node) if has_derivatives else ()
            kept.append({n: _only_read(node, n, known) for n in operands})
        return kept

    def add_weight_gradients(self, arrays: Any, /) -> None:
        put_off, gradients, kept_of_weights = arrays
        for opaque, n, g, read in put_off:
            _pass_on(gradients, opaque.node, n, g, _known(opaque.node, read, {}))
        for node, kept in zip(self.part.weight_nodes[::-1], kept_of_weights[::-1], strict=True):
            if (g := gradients.pop(node.result, None)) is None:
                continue
            if isinstance(node.step, Read):
                self.machine.weight(node.step).accumulate(self.machine, g)
            for n, read in kept.items():
                _pass_on(gradients, node, n, g, _known(node, read, {}))


class _Opaque:
    """Keeps the ledger, which looks into tuples and dataclasses, from counting constants."""

    def __init__(self, node: Node) -> None:
        self.node = node


def _rule(node: Node) -> Rule:
    assert isinstance(node.step, Rule)
    return node.step


def _differentiated(node: Node) -> list[int]:
    return [
        n
        for n, operand in enumerate(node.operands)
        if type(operand) is Value and operand.needs_gradient and _rule(node).differentiates(n)
    ]


def _filled(node: Node, arrays: Arrays) -> list[Any]:
    return [arrays[operand] if type(operand) is Value else operand for operand in node.operands]


def _known(node: Node, kept: tuple[Any, ...], weights: Arrays) -> list[Any]:
    pairs = zip((*node.operands, node.result), kept, strict=True)
    return [weights.get(value, array) if type(value) is Value else value for value, array in pairs]


def _only_read(node: Node, n: int, known: list[Any]) -> tuple[Any, ...]:
    read = _rule(node).reads(n, len(node.operands))
    pairs = enumerate(zip((*node.operands, node.result), known, strict=True))
    return tuple(
        array if place in read and type(v) is Value else None for place, (v, array) in pairs
    )


def _pass_on(gradients: Arrays, node: Node, n: int, g: Array, known: list[Any]) -> None:
    shapes = [getattr(operand, "shape", ()) for operand in node.operands]
    _add(gradients, node.operands[n], _rule(node).gradient(n, g, known, shapes, node.options))


def _add(gradients: Arrays, value: Any, gradient: Array | None) -> None:
    """The gradient of a scalar, such as the loss, stays in float32: it carries the loss scale."""
    if gradient is not None and type(value) is Value and value.needs_gradient:
        total = gradients[value] + gradient if value in gradients else gradient
        gradients[value] = np.asarray(
            total, value.dtype if value.shape else wide_dtype(value.dtype)
        )


def _check_shapes(node: Node, operands: list[Any]) -> None:
    for value, array in zip(node.operands, operands, strict=True):
        if type(value) is Value and array.shape != value.shape:
            raise ValueError(
                f"a device has an array of shape {array.shape} where the construct saw "
                f"{value.shape}; under sequence parallelism, call the Transformer as a whole"
            )
