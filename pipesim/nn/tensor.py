"""The arrays that cells return, so that a ported loop can go on calling `asnumpy()`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pipesim.runtime.precision import Array


class Tensor(np.ndarray[Any, np.dtype[Any]]):
    """A numpy array with `asnumpy()`. As in MindSpore, Python's floats become float32."""

    def __new__(cls, input_data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        array = np.array(input_data, dtype)
        if dtype is None and array.dtype.kind == "f" and not hasattr(input_data, "dtype"):
            array = array.astype(np.float32)
        return array.view(cls)

    def asnumpy(self) -> Array:
        """The plain array, in the same memory."""
        return self.view(np.ndarray)

    def __round__(self, digits: int | None = None) -> Any:
        """A sum or a quotient stays a Tensor, where numpy would give a number."""
        return round(self.item(), digits)


def as_tensor(value: Any) -> Any:
    """An array as a Tensor, without a copy. Anything else stays as it is."""
    return np.asarray(value).view(Tensor) if isinstance(value, (np.ndarray, np.generic)) else value
