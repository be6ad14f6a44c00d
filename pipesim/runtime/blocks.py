"""A stage is a tree of blocks. Its leaves are layers, which do the arithmetic and nothing else.

The other blocks route values and communicate. `backward` computes input gradients only, and lists
what each layer still needs for its weight gradient, so a schedule can put that off.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

from pipesim.runtime.precision import Array, Dtype, is_float
from pipesim.runtime.weights import Weight

Labels = tuple[Array, ...]  # the inputs after the first, which only a loss reads


class Trained(Protocol):
    def add_weight_gradients(self, arrays: Any, /) -> None: ...


Pending = tuple[Trained, Any]  # a layer, and what it keeps for its weight gradient


class Layer(Protocol):
    @property
    def extends_built_in(self) -> bool: ...
    def forward(self, x: Any, /, *labels: Array) -> tuple[Any, Any]: ...
    def backward_input(self, saved: Any, dy: Any, /) -> tuple[Any, Any]: ...
    def backward_weight(self, pending: Any, /) -> Mapping[str, Array]: ...


class Block(Protocol):
    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        """The output, and what `backward` needs."""

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        """The input's gradient."""


class Leaf:
    """`weights` has the layer's own names for them."""

    def __init__(self, layer: Layer, weights: Mapping[str, Weight], is_loss: bool) -> None:
        self.layer, self.weights, self.is_loss = layer, weights, is_loss
        self._trained = [
            (name, weight) for name, weight in weights.items() if weight.spec.trainable
        ]

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        return self.layer.forward(x, *labels) if self.is_loss else self.layer.forward(x)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        dx, arrays = self.layer.backward_input(saved, dy)
        if self._trained:
            pending.append((self, arrays))
        return dx

    def add_weight_gradients(self, arrays: Any) -> None:
        gradients = self.layer.backward_weight(arrays)
        for name, weight in self._trained:
            if name not in gradients and self.layer.extends_built_in:
                continue
            if name not in gradients or gradients[name].shape != weight.shape:
                raise ValueError(
                    f"{type(self.layer).__name__}.backward_weight must return a gradient of "
                    f"shape {weight.shape} under {name!r}"
                )
            weight.accumulate(self, gradients[name])


class Cast:
    """Converts a float array, and its gradient back."""

    def __init__(self, dtype: Dtype) -> None:
        self.dtype = dtype

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        if isinstance(x, np.ndarray) and x.dtype != self.dtype and is_float(x.dtype):
            return x.astype(self.dtype), x.dtype
        return x, None

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return dy if saved is None or dy is None else dy.astype(saved)


class Chain:
    def __init__(self, *blocks: Block) -> None:
        self.blocks: tuple[Block, ...] = tuple(
            link for b in blocks for link in (b.blocks if isinstance(b, Chain) else (b,))
        )

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        saved = []
        for block in self.blocks:
            x, kept = await block.forward(x, labels)
            saved.append(kept)
        return x, saved

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        for block in reversed(self.blocks):
            if dy is None:  # as for token ids
                break
            dy = await block.backward(saved.pop(), dy, pending)
        return dy


class Each:
    """Gives each branch its own element of the input, and returns the list of their outputs."""

    def __init__(self, *blocks: Block) -> None:
        self.blocks = blocks

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        results = [await b.forward(one, labels) for b, one in zip(self.blocks, x, strict=True)]
        return [y for y, _ in results], [kept for _, kept in results]

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        branches = zip(self.blocks, saved, dy, strict=True)
        return [await block.backward(kept, d, pending) for block, kept, d in branches]


class Branches(Each):
    """Gives every branch the same input."""

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        return await super().forward((x,) * len(self.blocks), labels)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return _total(await super().backward(saved, dy, pending))


class Sum(Branches):
    """Adds the branches' outputs."""

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        outputs, saved = await super().forward(x, labels)
        return _total(outputs), saved

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return await super().backward(saved, (dy,) * len(self.blocks), pending)


class Skip:
    """A residual connection round `body`."""

    def __init__(self, body: Block) -> None:
        self.body = body

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        y, saved = await self.body.forward(x, labels)
        return x + y, saved

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return dy + await self.body.backward(saved, dy, pending)


class Recompute:
    """Keeps only the input, and repeats the forward when the backward is due."""

    def __init__(self, body: Block) -> None:
        self.body = body

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        y, _ = await self.body.forward(x, labels)
        return y, (x, labels)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        _, recomputed = await self.body.forward(*saved)
        return await self.body.backward(recomputed, dy, pending)


def _total(arrays: Sequence[Array | None]) -> Array | None:
    """Integer inputs have no gradient, so there may be nothing to add."""
    present = [array for array in arrays if array is not None]
    return reduce(np.add, present) if present else None
