"""`Tensor`, and what it has in common with a parameter and with a value that is being recorded."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pipesim.runtime.precision import Array

RECORDING: ContextVar[Any] = ContextVar("recording", default=None)  # a `tape.Recording`
# A construct that is run an extra time assigns nothing.
IS_EXTRA_RUN = ContextVar("is_extra_run", default=False)


class Operand:
    """What may need a gradient. `functional.methods` gives it MindSpore's operators and methods."""

    __array_priority__ = 100  # so that numpy's operators leave the work to its own
    feature_axis: int | None = None  # known of a layer's output

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Tensor(np.ndarray[Any, np.dtype[Any]], metaclass=ABCMeta):
    """A numpy array with MindSpore's methods. As there, Python's floats become float32."""

    feature_axis: int | None = None

    def __new__(cls, input_data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        if isinstance(input_data, Operand) and RECORDING.get():
            return input_data.astype(dtype or input_data.dtype)  # type: ignore[no-any-return]
        array = np.array(input_data, dtype)
        if dtype is None and array.dtype.kind == "f" and not hasattr(input_data, "dtype"):
            array = array.astype(np.float32)
        return array.view(cls)

    @classmethod
    def from_numpy(cls, array: Array) -> Tensor:
        return array.view(cls)

    def asnumpy(self) -> Array:
        """The plain array, in the same memory."""
        return np.asarray(self)

    def __round__(self, digits: int | None = None) -> Any:
        """A sum or a quotient stays a Tensor, where numpy would give a number."""
        return round(self.item(), digits)


def as_tensor(value: Any) -> Any:
    """An array as a Tensor, without a copy. Anything else stays as it is."""
    if isinstance(value, (np.ndarray, np.generic)) and type(value) is not Tensor:
        return np.asarray(value).view(Tensor)
    return value


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """The same tuples, lists and dicts, with the function applied to all else."""
    if type(nest) is tuple or type(nest) is list:
        return type(nest)([mapped(function, item) for item in nest])
    if type(nest) is dict:
        return {key: mapped(function, item) for key, item in nest.items()}
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return type(nest)(*(mapped(function, item) for item in nest))
    return function(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nest)
    return found
