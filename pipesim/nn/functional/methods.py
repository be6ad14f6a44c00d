"""Gives Tensors, parameters and recorded values MindSpore's operators and methods."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pipesim.nn.functional import arithmetic as m
from pipesim.nn.functional import neural, shapes
from pipesim.nn.parameter import Parameter
from pipesim.nn.tape.recording import Traced
from pipesim.nn.tensor import Operand, Tensor

_OPERATORS = {
    "add": m.add,
    "sub": m.sub,
    "mul": m.mul,
    "truediv": m.div,
    "floordiv": m.floor_divide,
    "mod": m.remainder,
    "pow": m.pow,
    "matmul": m.matmul,
    "and": m.logical_and,
    "or": m.logical_or,
    "xor": m.logical_xor,
}
_SAME_AS_FUNCTIONS = """
abs acos add all amax amin any argmax argmin argsort asin atan bmm broadcast_to ceil chunk clamp
clip cos cosh cumprod cumsum diagonal div dot eq equal erf exp expand_dims expm1 flip floor gather
gather_elements gather_nd ge greater greater_equal gt index_select inverse isfinite isinf isnan le
lerp less less_equal log log10 log1p log2 log_softmax logical_and logical_not logical_or logsumexp
lt masked_fill masked_select matmul maximum mean minimum mm moveaxis movedim mul narrow ne neg
nonzero norm outer permute pow prod reciprocal relu repeat_interleave reshape roll round rsqrt
scatter sigmoid sign sin sinh softmax sort split sqrt square squeeze std sub sum swapaxes swapdims
tan tanh tile topk transpose tril triu unbind unsqueeze var
"""
_FUNCTIONS = vars(m) | vars(shapes) | vars(neural)
_TYPES = {
    "float": np.float32,
    "half": np.float16,
    "double": np.float64,
    "int": np.int32,
    "long": np.int64,
    "bool": np.bool_,
}


def _extreme(of_values: Callable[..., Any], with_places: Callable[..., Any]) -> Any:
    def method(
        self: Any, axis: Any = None, keepdims: bool = False, *, return_indices: bool = False
    ) -> Any:
        return (with_places if return_indices else of_values)(self, axis, keepdims)

    return method


def _to(dtype: Any) -> Any:
    return lambda self: shapes.cast(self, dtype)


_METHODS: dict[str, Any] = {name: _FUNCTIONS[name] for name in _SAME_AS_FUNCTIONS.split()} | {
    **{name: _to(dtype) for name, dtype in _TYPES.items()},
    "view": shapes.reshape,
    "astype": lambda self, dtype, copy=True: shapes.cast(self, dtype),
    "to": shapes.cast,
    "type_as": lambda self, other: shapes.cast(self, other.dtype),
    "view_as": lambda self, other: shapes.reshape(self, other.shape),
    "expand": shapes.broadcast_to,
    "expand_as": lambda self, other: shapes.broadcast_to(self, other.shape),
    "flatten": lambda self, order="C", *, start_dim=0, end_dim=-1: shapes.flatten(
        self, order, start_dim=start_dim, end_dim=end_dim
    ),
    "ravel": lambda self: shapes.reshape(self, -1),
    "repeat": shapes.repeat_interleave,
    "where": lambda self, condition, y: m.where(condition, self, y),
    "max": _extreme(m.amax, m.max),
    "min": _extreme(m.amin, m.min),
    "copy": lambda self: shapes.cast(self, self.dtype),
    "contiguous": lambda self: self,
    "value": lambda self: self,
    "t": shapes.transpose,
    "new_zeros": lambda self, size, dtype=None: shapes.zeros(size, dtype or self.dtype),
    "new_ones": lambda self, size, dtype=None: shapes.ones(size, dtype or self.dtype),
    "numel": lambda self: self.size,
    "dim": lambda self: self.ndim,
    "numpy": lambda self: self.asnumpy(),
    "item": lambda self: self.asnumpy().item(),
    "tolist": lambda self: self.asnumpy().tolist(),
}


def _set_item(self: Traced, key: Any, value: Any) -> None:
    if self.is_view:
        raise ValueError("cannot write into a view; index the Tensor itself, or copy() the view")
    changed = shapes.with_item(self, key, value)
    self.array, self.value = changed.array, changed.value


def _numpy_first(name: str, method: Callable[..., Any]) -> Any:
    """A Tensor stays a numpy array. MindSpore's method takes what numpy's does not."""
    own = getattr(np.ndarray, name)

    def either(self: Tensor, *arguments: Any, **named: Any) -> Any:
        if not builtins.any(isinstance(argument, Operand) for argument in arguments):
            try:
                return own(self, *arguments, **named)
            except TypeError:
                if named.keys() & {"out", "where", "initial"}:
                    raise
        return method(self, *arguments, **named)

    return either


def _reflected(function: Callable[..., Any]) -> Any:
    return lambda self, other: function(other, self)


def install() -> None:
    for name, function in _OPERATORS.items():
        setattr(Operand, f"__{name}__", function)
        setattr(Operand, f"__r{name}__", _reflected(function))
        setattr(Tensor, f"__i{name}__", _numpy_first(f"__i{name}__", function))
    special = {
        **{name: getattr(m, name) for name in ("lt", "le", "gt", "ge", "neg", "abs")},
        "invert": m.logical_not,
        "pos": lambda self: self,
        "getitem": shapes.getitem,
        "len": lambda self: self.shape[0],
        "iter": lambda self: iter(shapes.unstack(self)),
        "int": lambda self: int(self.item()),
    }
    for name, operation in special.items():
        setattr(Operand, f"__{name}__", operation)
    # Parameters are keys of dicts and items of lists, so only recorded values compare by element.
    recorded = {"eq": m.equal, "ne": m.not_equal, "setitem": _set_item, "hash": object.__hash__}
    for name, operation in (recorded | {"index": lambda self: operator.index(self.item())}).items():
        setattr(Traced, f"__{name}__", operation)
    for name, method in _METHODS.items():
        setattr(Parameter if name == "value" else Operand, name, method)
        setattr(Tensor, name, _numpy_first(name, method) if hasattr(np.ndarray, name) else method)
    properties = {
        "T": shapes.transpose,
        "mT": lambda self: shapes.swapaxes(self, -1, -2),
        "ndim": lambda self: len(self.shape),
        "size": lambda self: math.prod(self.shape),
    }
    for name, getter in properties.items():
        setattr(Operand, name, property(getter))
