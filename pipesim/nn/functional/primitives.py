"""MindSpore's operator classes: each takes its options first, and its Tensors when called."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from pipesim.errors import InputError
from pipesim.nn.cell import NO_SHARDING_SEARCH
from pipesim.nn.functional import arithmetic as m
from pipesim.nn.functional import control, neural, shapes
from pipesim.nn.tensor import Tensor


class Primitive:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *inputs: Any) -> Any:
        return self._function(*inputs)

    def add_prim_attr(self, name: str, value: object) -> Primitive:
        return self

    def shard(self, *_: object, **__: object) -> NoReturn:
        raise InputError(NO_SHARDING_SEARCH, key="shard")


def _product(transpose_a: bool = False, transpose_b: bool = False) -> Any:
    def turned(x: Any, turns: bool) -> Any:
        return shapes.swapaxes(x, -1, -2) if turns else x

    return lambda a, b: m.matmul(turned(a, transpose_a), turned(b, transpose_b))


def _reduction(function: Callable[..., Any]) -> Any:
    return lambda keep_dims=False: lambda x, axis=(): function(x, axis, keep_dims)


def _no_status() -> NoReturn:
    problem = "reads a register of Ascend 910A, which numpy does not set; use AllFinite"
    raise InputError(problem, key="NPUGetFloatStatus")


_PLAIN = """Abs Add AddN Assign AssignAdd AssignSub BiasAdd Cast Ceil Cos Depend Div Equal Erf Exp
ExpandDims Fill Flatten Floor FloorDiv Gather GatherNd Greater GreaterEqual Identity IsFinite IsInf
IsNan Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr MaskedFill Maximum Minimum Mish Mul
Neg NotEqual Ones OnesLike Pow Reciprocal ReLU ReLU6 Reshape Round Rsqrt ScalarCast ScalarToTensor
ScatterNd Select Shape Sigmoid Sign SiLU Sin Size Softplus Sqrt Square Sub Tanh TensorScatterAdd
TensorScatterUpdate Tile Transpose UnsortedSegmentSum Zeros ZerosLike DType"""
_FUNCTIONS = {
    name.replace("_", ""): function
    for module in (m, shapes, neural, control)
    for name, function in vars(module).items()
}
_WITHOUT_OPTIONS = {name: _FUNCTIONS[name.lower()] for name in _PLAIN.split()} | {
    "RealDiv": m.div,
    "GatherD": shapes.gather_elements,
    "GeLU": lambda x: neural.gelu(x, "tanh"),
    "AllFinite": lambda inputs: ~control.all_finite(inputs),  # true on overflow, as in MindSpore
    "FloatStatus": lambda x: Tensor([not control.all_finite(x)], np.float32),
    "NPUAllocFloatStatus": lambda: Tensor(np.zeros(8, np.float32)),
    "NPUClearFloatStatus": shapes.zeros_like,
    "StridedSlice": lambda x, *bounds: shapes.getitem(x, tuple(map(slice, *bounds))),
    "Slice": lambda x, begin, size: shapes.getitem(
        x, tuple(slice(at, None if n < 0 else at + n) for at, n in zip(begin, size, strict=True))
    ),
}
_WITH_OPTIONS: dict[str, Callable[..., Any]] = {
    "MatMul": _product,
    "BatchMatMul": _product,
    **{
        f"Reduce{name}": _reduction(getattr(m, f"reduce_{name.lower()}"))
        for name in ("Sum", "Mean", "Max", "Min")
    },
    **{f"Reduce{name}": _reduction(getattr(m, name.lower())) for name in ("Prod", "All", "Any")},
    "Softmax": lambda axis=-1: lambda x: neural.softmax(x, axis),
    "LogSoftmax": lambda axis=-1: lambda x: neural.log_softmax(x, axis),
    "Concat": lambda axis=0: lambda tensors: shapes.concat(tensors, axis),
    "Stack": lambda axis=0: lambda tensors: shapes.stack(tensors, axis),
    "Unstack": lambda axis=0: lambda x: shapes.unstack(x, axis),
    "Split": lambda axis=0, output_num=1: lambda x: shapes.chunk(x, output_num, axis),
    "Squeeze": lambda axis=(): lambda x: shapes.squeeze(x, axis),
    "BroadcastTo": lambda shape: lambda x: shapes.broadcast_to(x, shape),
    "Argmax": lambda axis=-1: lambda x: m.argmax(x, axis),
    "TopK": lambda sorted=True: m.topk,
    "CumSum": lambda: m.cumsum,
    "Einsum": lambda equation: lambda operands: m.einsum(equation, *operands),
    "OneHot": lambda axis=-1: partial(neural.one_hot, axis=axis),
    "Pad": lambda paddings: lambda x: shapes.pad(x, np.ravel(paddings[::-1]).tolist()),
    "Tril": lambda diagonal=0: lambda x: m.tril(x, diagonal),
    "Triu": lambda diagonal=0: lambda x: m.triu(x, diagonal),
    "L2Normalize": lambda axis=0, epsilon=1e-4: (
        lambda x: x * m.rsqrt(m.clamp(m.sum(x * x, axis, True), epsilon))
    ),
    "NPUGetFloatStatus": _no_status,
}


def _class_of(name: str, configured: Callable[..., Any]) -> type[Primitive]:
    def start(self: Primitive, *options: Any, **named: Any) -> None:
        Primitive.__init__(self, configured(*options, **named))

    return type(name, (Primitive,), {"__init__": start})


PRIMITIVES = {
    **{
        name: _class_of(name, control.partial(control.identity, f))
        for name, f in _WITHOUT_OPTIONS.items()
    },
    **{name: _class_of(name, configured) for name, configured in _WITH_OPTIONS.items()},
}
