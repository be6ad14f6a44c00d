"""Finds the cells that a `construct` calls in turn, by running it on a stand-in for its input."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn


@dataclass(frozen=True, eq=False)
class Trace:
    """Cells can be called on it. Anything else raises TypeError or AttributeError."""

    labels: tuple[object, ...]
    cells: tuple[Any, ...] = ()

    def through(self, cell: object, labels: tuple[object, ...]) -> Trace:
        if labels and list(map(id, labels)) != list(map(id, self.labels)):
            raise TypeError("a loss must get all the labels, as they were given")
        return Trace(self.labels, (*self.cells, cell))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("it computes on arrays")


def cells_called_by(construct: Callable[..., Any]) -> Sequence[Any]:
    others = list(inspect.signature(construct).parameters.values())[1:]
    labels = tuple(object() for other in others if other.default is other.empty)
    cells: Sequence[Any] = construct(Trace(labels), *labels).cells
    return cells
