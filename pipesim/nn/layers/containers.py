"""Cells that hold other cells."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, overload

from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell, loss_of, require_cell
from pipesim.runtime.blocks import Block, Chain, Skip


class SequentialCell(Cell):
    """Runs cells in turn. Takes them one by one, as a list, or as a mapping from their names."""

    def __init__(self, *args: Cell | Iterable[Cell] | Mapping[str, Cell]) -> None:
        super().__init__()
        self._names: list[str] = []
        given: Any = args[0] if len(args) == 1 and not isinstance(args[0], Cell) else args
        for name, cell in given.items() if isinstance(given, Mapping) else enumerate(given):
            self._add(str(name), cell)

    def _add(self, name: str, cell: Cell) -> None:
        require_cell(cell, f"{type(self).__name__}[{name}]")
        if not name or "." in name or hasattr(self, name):
            raise KeyError(f"{name!r} cannot name a cell: it is empty, dotted or already in use")
        setattr(self, name, cell)
        self._names.append(name)

    def append(self, cell: Cell) -> None:
        self._add(str(len(self)), cell)

    def extend(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            self.append(cell)

    def __iter__(self) -> Iterator[Cell]:
        return (getattr(self, name) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    @overload
    def __getitem__(self, index: int) -> Cell: ...
    @overload
    def __getitem__(self, index: slice) -> SequentialCell: ...
    def __getitem__(self, index: int | slice) -> Cell:
        if not isinstance(index, slice):
            cell: Cell = getattr(self, self._names[index])
            return cell
        part = SequentialCell()
        part.auto_prefix = False  # the cells still belong to this one
        for name in self._names[index]:
            part._add(name, getattr(self, name))
        return part

    def __setitem__(self, index: int, cell: Cell) -> None:
        setattr(self, self._names[index], require_cell(cell, f"{type(self).__name__}[{index}]"))

    def construct(self, *inputs: Any) -> Any:
        """Calls each cell, so that one may have arithmetic in its `construct`."""
        if not len(self):
            return inputs[0]
        first, *others = self
        if loss_of(self):
            return reduce(
                lambda x, cell: cell(x, *inputs[1:] * bool(loss_of(cell))), self, inputs[0]
            )
        return reduce(lambda x, cell: cell(x), others, first(*inputs))

    def chain(self) -> Sequence[Cell] | None:
        return list(self)


class Residual(SequentialCell):
    """Adds its input to what its cells make of it."""

    def construct(self, *inputs: Any) -> Any:
        if self.is_scripted:
            return inputs[0] + super().construct(*inputs)
        return Cell.construct(self, *inputs)

    def chain(self) -> None:
        return None

    def build(self, builder: Builder) -> Block:
        return Skip(builder.chain(*self))


class CellList(SequentialCell):
    """A list whose cells belong to the cell that holds it, for a `construct` to loop over."""


class Identity(Cell):
    elementwise = True

    def build(self, builder: Builder) -> Block:
        return Chain()


class Run(Cell):
    """Cells of another network, in turn. They keep their parameters' names, and may repeat."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        super().__init__(auto_prefix=False)
        vars(self).update({str(number): cell for number, cell in enumerate(cells)})

    def chain(self) -> Sequence[Cell]:
        return self.cells()
