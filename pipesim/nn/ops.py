"""MindSpore's `ops`: the functions and operator classes that a `construct` is written with."""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pipesim.nn.functional import arithmetic, control, losses, neural, shapes
from pipesim.nn.functional.primitives import PRIMITIVES
from pipesim.nn.layers.dropout import Dropout
from pipesim.nn.parallel.communication import AllGather, AllReduce, ReduceOp
from pipesim.nn.training import own_loop
from pipesim.nn.training.clipping import clip_by_global_norm
from pipesim.nn.training.own_loop import GradOperation, grad

_HELPERS = {"sizes", "along", "getitem", "with_item", "windows", "standardized", "reduced"}
_HELPERS |= {"class_axis_of", "max_pool", "avg_pool"}


def _functions_of(module: ModuleType) -> dict[str, Any]:
    public = {n: v for n, v in vars(module).items() if n[0] != "_" and n not in _HELPERS}
    return {n: v for n, v in public.items() if getattr(v, "__module__", "") == module.__name__}


def value_and_grad(
    fn: Any, grad_position: Any = 0, weights: Any = None, has_aux: bool = False, **options: Any
) -> Any:
    return own_loop.value_and_grad(fn, grad_position, weights, has_aux, **options)


def dropout(input: Any, p: float = 0.5, training: bool = True, seed: int | None = None) -> Any:
    return _dropout(p, seed or 0)(input) if training and p else input


@cache
def _dropout(p: float, seed: int) -> Dropout:
    return Dropout(p=p, seed=seed).set_train()


_GATHERED = {
    **{
        name: f
        for module in (arithmetic, shapes, neural, losses, control)
        for name, f in _functions_of(module).items()
    },
    **PRIMITIVES,
    "partial": control.partial,
}
globals().update(_GATHERED)
__all__ = [
    "AllGather",
    "AllReduce",
    "GradOperation",
    "ReduceOp",
    "clip_by_global_norm",
    "dropout",
    "grad",
    "value_and_grad",
]
__all__ += list(_GATHERED)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
