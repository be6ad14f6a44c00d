"""Finds the cells that a `construct` calls in turn, by running it on a stand-in for its input."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

HOW_TO_ADD_A_LAYER = "a new layer defines forward, backward_input and backward_weight"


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

    def __bool__(self) -> NoReturn:
        raise TypeError("it depends on its input's value")


def cells_called_by(function: Callable[..., Any]) -> Sequence[Any]:
    return traced(function, has_aux=False)[0]


def traced(function: Callable[..., Any], has_aux: bool) -> tuple[Sequence[Any], list[int]]:
    """The cells that lead to the first result, and after how many of them each other one arises."""
    first, *others = inspect.signature(function).parameters.values()
    required = [p for p in others if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    labels = tuple(object() for _ in range(len(required) + (first.kind == first.VAR_POSITIONAL)))
    name = getattr(function, "__qualname__", "the function").rpartition("<locals>.")[2]
    try:
        results = function(Trace(labels), *labels)
        cells, *prefixes = (r.cells for r in (results if type(results) is tuple else [results]))
    except (TypeError, AttributeError, IndexError) as error:
        raise NotImplementedError(
            f"{name} does more than pass one input through cells in turn, "
            f"and pipesim has no automatic differentiation; {HOW_TO_ADD_A_LAYER}"
        ) from error
    if bool(prefixes) != has_aux:
        raise NotImplementedError(
            f"{name} must return one result, or several to value_and_grad(..., has_aux=True)"
        )
    if any(prefix != cells[:-1][: len(prefix)] for prefix in prefixes):
        raise NotImplementedError(f"{name} may return, after the loss, only values that lead to it")
    return cells, list(map(len, prefixes))
