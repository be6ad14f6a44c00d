"""A named tensor that takes no memory until someone reads it."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pipesim.nn import checks
from pipesim.nn.tensor import IS_EXTRA_RUN, RECORDING, Operand, Tensor
from pipesim.runtime.devices import Region, whole
from pipesim.runtime.precision import Array, float_dtype, is_float, wide_dtype

Initializer = Callable[[np.random.Generator, tuple[int, ...]], ArrayLike]
Init = ArrayLike | Initializer | str
UNNAMED = "Parameter"
_DRAWS = itertools.count()


def normal(deviation: float) -> Initializer:
    return partial(_normal, deviation)


def uniform(bound: float) -> Initializer:
    return partial(_uniform, bound)


def _normal(deviation: float, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return random.normal(0.0, deviation, shape)


def _uniform(bound: float, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return random.uniform(-bound, bound, shape)


def _constant(value: float, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.full(shape, value)


def _fans(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Inputs and outputs of a unit, for a weight of (outputs, inputs, *kernel)."""
    return tuple(size * math.prod(shape[2:]) for size in shape[1::-1])


_NAMED: dict[str, Callable[[tuple[int, ...]], Initializer]] = {
    "zeros": lambda shape: partial(_constant, 0.0),
    "ones": lambda shape: partial(_constant, 1.0),
    "normal": lambda shape: normal(0.01),
    "uniform": lambda shape: uniform(0.07),
    "xavier_normal": lambda shape: normal((2 / sum(_fans(shape))) ** 0.5),
    "xavier_uniform": lambda shape: uniform((6 / sum(_fans(shape))) ** 0.5),
    "he_normal": lambda shape: normal((2 / _fans(shape)[0]) ** 0.5),
    "he_uniform": lambda shape: uniform((6 / _fans(shape)[0]) ** 0.5),
}
_SPELLINGS = {name.replace("_", ""): name for name in _NAMED} | {"zero": "zeros", "one": "ones"}


@Tensor.register
class Parameter(Operand):
    """`default_input` is an array or, with `shape`, a number, an initializer or the name of one.

    An initializer draws the whole tensor from a generator seeded by `seed` and the name, so the
    values do not depend on how the model is partitioned.
    """

    has_cell = False
    _drawn_as = ""

    def __init__(
        self,
        default_input: Init,
        name: str | None = None,
        requires_grad: bool = True,
        layerwise_parallel: bool = False,
        parallel_optimizer: bool = True,
        *,
        shape: tuple[int, ...] | None = None,
        dtype: DTypeLike | None = None,
        seed: int = 0,
    ) -> None:
        self.name = name or UNNAMED
        self.requires_grad = requires_grad
        self.layerwise_parallel = layerwise_parallel
        self.parallel_optimizer = parallel_optimizer
        self.seed = seed
        self.comm_fusion = 0
        self.split_axis: int | None = None  # the axis that tensor parallelism divides
        self.accu_grad: Parameter | None = None  # a reducer's buffer, which backwards add into
        self.version = 0  # rises with each change, so that devices notice one made elsewhere
        self._value: Array | None = None
        self._source: Callable[[], ArrayLike] | None = None
        if shape is not None and (initializer := _initializer(default_input, shape)):
            self.shape, self.dtype = tuple(shape), float_dtype(dtype or np.float32)
            self._initializer = initializer
            return
        if isinstance(default_input, str) or callable(default_input):
            raise ValueError("a parameter made by an initializer needs a shape")
        given = np.asarray(default_input)
        own_dtype = given.dtype if is_float(given.dtype) else np.float32
        self.shape = given.shape if shape is None else tuple(shape)
        self.dtype = float_dtype(dtype or own_dtype)
        value = self._fitting(given).astype(wide_dtype(self.dtype))
        self.read_from(lambda: value)

    def _read(self) -> ArrayLike:
        if self._source:
            return self._source()
        # Once read, the value must outlast a new name from an outer cell.
        self._drawn_as = self._drawn_as or self.name
        random = np.random.default_rng([self.seed, zlib.crc32(self._drawn_as.encode())])
        return self._initializer(random, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def region(self) -> Region:
        """The part of the tensor that `data` holds; on a device, that may be less than all."""
        return whole(self.shape)

    @property
    def data(self) -> Tensor:
        """The value, for reading only. In a `construct`, its gradient is kept."""
        return recording.read(self) if (recording := RECORDING.get()) else self.array.view(Tensor)

    @property
    def array(self) -> Array:
        if self._value is None:
            self._value = self.peek().astype(self.dtype, copy=False).view()
            self._value.flags.writeable = False
        return self._value

    def peek(self) -> Array:
        """The value in at least float32, for reading only. Unlike `data`, it is not kept."""
        if self._value is not None and self.dtype == wide_dtype(self.dtype):
            return self._value
        return self._fitting(np.asarray(self._read())).astype(wide_dtype(self.dtype), copy=False)

    def asnumpy(self) -> Array:
        """A copy of the whole tensor, wherever its shards are."""
        return np.array(self.array)

    def init_data(self, *_: object, **__: object) -> Parameter:
        """Changes nothing, since the value is made when it is first read."""
        return self

    def clone(self, init: Init = "same") -> Parameter:
        is_same = isinstance(init, str) and init == "same"
        given = self.asnumpy() if is_same else init
        return Parameter(given, self.name, self.requires_grad, shape=self.shape, dtype=self.dtype)

    def set_data(self, data: ArrayLike, slice_shape: bool = False) -> Parameter:
        """With `slice_shape`, the shape may change too."""
        if RECORDING.get() and self.requires_grad:
            raise ValueError(f"{self.name} is trained, so a construct cannot assign to it")
        if IS_EXTRA_RUN.get():
            return self
        data = data.asnumpy() if isinstance(data, Operand) else data
        if slice_shape or np.isscalar(data):
            data = data if slice_shape else np.full(self.shape, data)
            self.shape = np.shape(data)
        value = self._fitting(np.asarray(data)).astype(wide_dtype(self.dtype))
        self.read_from(lambda: value)
        return self

    def read_from(self, source: Callable[[], ArrayLike]) -> None:
        """From now on the value is what `source` returns, when it is first needed."""
        self._source, self._value = source, None
        self.version += 1

    def _fitting(self, value: Array) -> Array:
        if value.shape != self.shape:
            raise ValueError(f"{self.name} has shape {self.shape}, but was given {value.shape}")
        return value

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes the value along, and not the devices or the file that it came from."""
        source = self._source and partial(np.asarray, self.peek())
        return vars(self) | {"_value": None, "_source": source}

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if RECORDING.get() and self.requires_grad:
            raise TypeError(f"numpy would drop the gradient of {self.name}; use pipesim.nn.ops")
        return np.array(self.array, dtype=dtype)

    def __bool__(self) -> bool:
        """As in `if self.bias`. An untrained number has its own truth."""
        return self.requires_grad or self.shape != () or bool(self.array)

    def __float__(self) -> float:
        return float(self.array.item())

    def __repr__(self) -> str:
        return f"Parameter(name={self.name}, shape={self.shape}, dtype={self.dtype})"


class ParameterTuple(tuple[Parameter, ...]):
    def clone(self, prefix: str, init: Init = "same") -> ParameterTuple:
        clones = ParameterTuple(parameter.clone(init) for parameter in self)
        for clone in clones:
            clone.name = dotted(prefix, clone.name)
        return clones


def initializer(init: Init, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> Tensor:
    """A Tensor to make a Parameter from. The nth call in a process always draws the same."""
    sizes = tuple(np.atleast_1d(shape).tolist())
    return Tensor(Parameter(init, shape=sizes, dtype=dtype, seed=next(_DRAWS)).array)


def _initializer(init: Init, shape: tuple[int, ...]) -> Initializer | None:
    if isinstance(init, str):
        name = _SPELLINGS.get(init.lower(), init.lower())
        return _NAMED[checks.choice(name, "initializer", _NAMED)](shape)
    if isinstance(init, (int, float, np.number)):
        return partial(_constant, float(init))
    return init if callable(init) else None


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
