"""Cells describe a network, and blocks compute it. A builder makes one device's blocks."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, Self

from pipesim.nn.parameter import Parameter, dotted
from pipesim.runtime.blocks import Block, Cast, Chain, Leaf, Recompute
from pipesim.runtime.messages.lockstep import Group
from pipesim.runtime.site import Site
from pipesim.runtime.weights import Home, Weight, WeightSpec

Cell = Any  # cells know their builder, and it knows only their `build` and their settings


class Builder:
    """This one is for a lone device that reads the parameters in place."""

    group = Group()  # for tensor parallelism
    in_split_region = False
    home: Home = None  # of the weights that it meets

    def __init__(self, dropouts: Iterable[Cell] = ()) -> None:
        self.site = Site()
        self.dropouts = list(dropouts)  # each use so far, from the start of the network
        self.copies: list[tuple[Cell, Cell]] = []  # each layer, and the copy that computes

    def weight(self, parameter: Parameter, layer: Cell) -> Weight:
        dtype = layer.compute_dtype or parameter.dtype
        spec = WeightSpec(parameter.name, parameter.shape, parameter.dtype, dtype, dtype)
        weight = Weight.alone(spec)
        weight.store(parameter.array)
        return weight

    def block(self, cell: Cell) -> Block:
        if cell.has_script:
            raise TypeError(f"{type(cell).__name__} has a construct, so it cannot stand in a layer")
        block: Block = cell.build(self)
        return Recompute(block) if cell.recomputed else block

    def chain(self, *cells: Cell | None) -> Chain:
        blocks, unbuilt = [], [cell for cell in reversed(cells) if cell is not None]
        while unbuilt:
            cell = unbuilt.pop()
            if unbuilt and not cell.recomputed and (both := cell.build_with(unbuilt[-1], self)):
                unbuilt.pop()
                blocks.append(both)
            else:
                blocks.append(self.block(cell))
        return Chain(*blocks)

    def after(self, dropouts: int) -> Self:
        """The builder for a cell that follows this many uses of dropout."""
        later = copy.copy(self)
        later.dropouts = [None] * dropouts
        return later

    def split(self) -> Self:
        """The builder for layers that each see a part of the width."""
        inside = copy.copy(self)
        inside.in_split_region = True
        return inside

    def split_at(self, home: Home) -> Self:
        """Likewise, for weights that another set of devices than the stage's shares out."""
        inside = self.split()
        inside.home, inside.group = home, self.site.groups_of(home).tensor
        return inside

    def leaf(self, layer: Cell) -> Block:
        weights: dict[str, Weight] = {}
        leaf = Leaf(self._bound(layer, "", weights), weights, layer.is_loss)
        return leaf if layer.compute_dtype is None else Chain(Cast(layer.compute_dtype), leaf)

    def _bound(self, layer: Cell, path: str, weights: dict[str, Weight]) -> Cell:
        bound = copy.copy(layer)
        self.copies.append((layer, bound))
        for name, value in vars(layer).items():
            if isinstance(value, Parameter):
                vars(bound)[name] = weights[dotted(path, name)] = self.weight(value, layer)
        for name, inner in layer.name_cells().items():
            vars(bound)[name] = self._bound(inner, dotted(path, name), weights)
        return bound
