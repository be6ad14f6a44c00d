"""Making, reshaping, joining and indexing Tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipesim.nn.functional.rules import RULES
from pipesim.nn.tape.recording import Traced, apply
from pipesim.nn.tensor import RECORDING, Operand, Tensor, as_tensor


def _made(array: Any) -> Any:
    """In a recording it is one of its values, so that others can be written into it."""
    return recording.load(np.asarray(array)) if (recording := RECORDING.get()) else as_tensor(array)


def sizes(given: Sequence[Any]) -> tuple[int, ...]:
    """Of `f(2, 3)` or of `f((2, 3))`."""
    return tuple(map(int, given[0] if len(given) == 1 and np.ndim(given[0]) else given))


def full(size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    dtype = dtype or (fill_value if hasattr(fill_value, "dtype") else Tensor(fill_value)).dtype
    if isinstance(fill_value, Operand):
        return broadcast_to(cast(fill_value, dtype), sizes([size]))
    return _made(np.full(sizes([size]), fill_value, dtype))


def fill(type: Any, shape: Any, value: Any) -> Any:
    return full(shape, value, dtype=type)


def zeros(size: Any, dtype: Any = None) -> Any:
    return full(size, 0.0, dtype=dtype)


def ones(shape: Any, dtype: Any = None) -> Any:
    return full(shape, 1.0, dtype=dtype)


def full_like(input: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return full(input.shape, fill_value, dtype=dtype or input.dtype)


def zeros_like(input: Any, *, dtype: Any = None) -> Any:
    return full_like(input, 0, dtype=dtype)


def ones_like(input: Any, *, dtype: Any = None) -> Any:
    return full_like(input, 1, dtype=dtype)


def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None) -> Any:
    first, stop = (0, start) if end is None else (start, end)
    return Tensor(np.arange(first, stop, step).tolist(), dtype)


def linspace(start: float, end: float, steps: int) -> Any:
    return Tensor(np.linspace(start, end, steps), np.float32)


def eye(n: int, m: int | None = None, dtype: Any = None) -> Any:
    return Tensor(np.eye(n, m), dtype or np.float32)


def cast(input_x: Any, dtype: Any) -> Any:
    return apply(RULES["cast"], input_x, dtype=np.dtype(dtype))


def stop_gradient(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(stop_gradient, value))
    return apply(RULES["stop_gradient"], value)


def _view(result: Any) -> Any:
    if type(result) is Traced:
        result.is_view = True
    return result


def reshape(input: Any, *shape: Any) -> Any:
    return _view(apply(RULES["reshape"], input, shape=sizes(shape)))


def transpose(input: Any, *input_perm: Any) -> Any:
    axes = sizes(input_perm) or range(input.ndim)[::-1]
    return _view(apply(RULES["transpose"], input, axes=[axis % input.ndim for axis in axes]))


def swapaxes(input: Any, axis0: int, axis1: int) -> Any:
    axes = list(range(input.ndim))
    axes[axis0], axes[axis1] = axes[axis1], axes[axis0]
    return transpose(input, axes)


def movedim(x: Any, source: int, destination: int) -> Any:
    axes = list(range(x.ndim))
    axes.insert(destination % x.ndim, axes.pop(source))
    return transpose(x, axes)


def expand_dims(input_x: Any, axis: int) -> Any:
    return reshape(input_x, np.expand_dims(np.broadcast_to(0, input_x.shape), axis).shape)


def unsqueeze(input: Any, dim: int) -> Any:
    return expand_dims(input, dim)


def squeeze(input: Any, axis: Any = None) -> Any:
    axes = range(input.ndim) if axis in (None, ()) else np.atleast_1d(axis) % input.ndim
    return reshape(
        input, [size for n, size in enumerate(input.shape) if size != 1 or n not in axes]
    )


def flatten(input: Any, order: str = "C", *, start_dim: int = 1, end_dim: int = -1) -> Any:
    if order != "C":
        raise ValueError(f"flatten takes the order C, not {order!r}; name start_dim")
    if input.ndim <= 1:
        return reshape(input, -1)
    start, end = start_dim % input.ndim, end_dim % input.ndim + 1
    return reshape(
        input, *input.shape[:start], math.prod(input.shape[start:end]), *input.shape[end:]
    )


def broadcast_to(input: Any, *shape: Any) -> Any:
    wanted = sizes(shape)
    own = (1,) * (len(wanted) - input.ndim) + tuple(input.shape)
    filled = tuple(have if size == -1 else size for size, have in zip(wanted, own, strict=True))
    return apply(RULES["broadcast_to"], input, shape=filled)


def concat(tensors: Sequence[Any], axis: int = 0) -> Any:
    return apply(RULES["concat"], *tensors, axis=axis)


def stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    return concat([expand_dims(tensor, axis) for tensor in tensors], axis)


def _index_of(key: Any) -> tuple[list[Any], tuple[Any, ...]]:
    parts = key if isinstance(key, tuple) else (key,)
    is_array = [isinstance(part, (np.ndarray, Operand, list, tuple)) for part in parts]
    plain = tuple("array" if is_it else part for part, is_it in zip(parts, is_array, strict=True))
    plain = tuple(
        slice(*(n if n is None else int(n) for n in (p.start, p.stop, p.step)))
        if isinstance(p, slice)
        else p
        for p in plain
    )
    return [part for part, is_it in zip(parts, is_array, strict=True) if is_it], plain


def getitem(input: Any, key: Any) -> Any:
    arrays, index = _index_of(key)
    result = apply(RULES["index"], input, *arrays, index=index)
    return result if arrays else _view(result)


def with_item(input: Any, key: Any, value: Any, adds: bool = False) -> Any:
    """A copy of `input`, in which `value` has replaced those places, or was added to them."""
    arrays, index = _index_of(key)
    return apply(RULES["index_add" if adds else "index_set"], input, value, *arrays, index=index)


def along(axis: int, ndim: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % ndim), part)


def narrow(input: Any, axis: int, start: int, length: int) -> Any:
    return getitem(input, along(axis, input.ndim, slice(start, start + length)))


def split(tensor: Any, split_size_or_sections: Any, axis: int = 0) -> tuple[Any, ...]:
    lengths, total = split_size_or_sections, tensor.shape[axis]
    lengths = lengths if np.ndim(lengths) else [lengths] * math.ceil(total / lengths)
    starts = np.cumsum([0, *lengths]).tolist()
    return tuple(narrow(tensor, axis, at, n) for at, n in zip(starts, lengths, strict=False))


def chunk(input: Any, chunks: int, axis: int = 0) -> tuple[Any, ...]:
    return split(input, math.ceil(input.shape[axis] / chunks), axis)


def unstack(input_x: Any, axis: int = 0) -> tuple[Any, ...]:
    return tuple(getitem(input_x, along(axis, input_x.ndim, n)) for n in range(input_x.shape[axis]))


def unbind(input: Any, dim: int = 0) -> tuple[Any, ...]:
    return unstack(input, dim)


def gather(input_params: Any, input_indices: Any, axis: int, batch_dims: int = 0) -> Any:
    if batch_dims:
        pairs = zip(unstack(input_params), unstack(input_indices), strict=True)
        return stack([gather(p, i, axis % input_params.ndim - 1, batch_dims - 1) for p, i in pairs])
    return getitem(input_params, along(axis, input_params.ndim, input_indices))


def index_select(input: Any, axis: int, index: Any) -> Any:
    return gather(input, index, axis)


def _elements(dim: int, index: Any) -> tuple[Any, ...]:
    places: list[Any] = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


def gather_elements(input: Any, dim: int, index: Any) -> Any:
    return getitem(input, _elements(dim, index))


def gather_nd(input_x: Any, indices: Any) -> Any:
    return getitem(input_x, unstack(indices, -1))


def tensor_scatter_elements(
    input_x: Any, indices: Any, updates: Any, axis: int = 0, reduction: str = "none"
) -> Any:
    own = (
        getitem(updates, tuple(map(slice, indices.shape)))
        if getattr(updates, "ndim", 0)
        else updates
    )
    return with_item(input_x, _elements(axis, indices), own, adds=reduction == "add")


def scatter(input: Any, axis: int, index: Any, src: Any) -> Any:
    return tensor_scatter_elements(input, index, src, axis)


def tensor_scatter_update(input_x: Any, indices: Any, updates: Any) -> Any:
    return with_item(input_x, unstack(indices, -1), updates)


def tensor_scatter_add(input_x: Any, indices: Any, updates: Any) -> Any:
    return with_item(input_x, unstack(indices, -1), updates, adds=True)


def scatter_nd(indices: Any, updates: Any, shape: Any) -> Any:
    return tensor_scatter_add(zeros(shape, updates.dtype), indices, updates)


def index_add(x: Any, indices: Any, y: Any, axis: int) -> Any:
    return with_item(x, along(axis, x.ndim, indices), y, adds=True)


def unsorted_segment_sum(input_x: Any, segment_ids: Any, num_segments: int) -> Any:
    total = zeros((num_segments, *input_x.shape[segment_ids.ndim :]), input_x.dtype)
    return with_item(total, segment_ids, input_x, adds=True)


def masked_select(input: Any, mask: Any) -> Any:
    return getitem(input, broadcast_to(mask, input.shape))


def nonzero(input: Any) -> Any:
    return as_tensor(np.argwhere(input.asnumpy()))


def _rearranged(input: Any, axis: int, function: Any, *how: Any) -> Any:
    """What numpy's function does to the positions along an axis."""
    return gather(input, function(np.arange(input.shape[axis]), *how), axis)


def flip(input: Any, dims: Any) -> Any:
    for axis in np.atleast_1d(dims).tolist():
        input = _rearranged(input, axis, np.flip)
    return input


def roll(input: Any, shifts: Any, dims: Any = None) -> Any:
    if dims is None:
        return reshape(roll(reshape(input, -1), shifts, 0), input.shape)
    for shift, axis in np.broadcast(shifts, dims):
        input = _rearranged(input, axis, np.roll, shift)
    return input


def tile(input: Any, *dims: Any) -> Any:
    counts = sizes(dims)
    input = reshape(input, (1,) * (len(counts) - input.ndim) + tuple(input.shape))
    for axis, count in enumerate(counts, -len(counts)):
        input = _rearranged(input, axis, np.tile, count) if count != 1 else input
    return input


def repeat_interleave(input: Any, repeats: Any, axis: int | None = None) -> Any:
    return _rearranged(reshape(input, -1) if axis is None else input, axis or 0, np.repeat, repeats)


def pad(input_x: Any, padding: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """`padding` has a pair for each axis, from the last. A negative number crops."""
    modes = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        start, end = max(0, -before), input_x.shape[-back] - max(0, -after)
        input_x, widths = (
            narrow(input_x, -back, start, end - start),
            (max(0, before), max(0, after)),
        )
        if mode != "constant":
            input_x = _rearranged(input_x, -back, np.pad, widths, modes[mode])
            continue
        shapes = (
            [n if axis == input_x.ndim - back else size for axis, size in enumerate(input_x.shape)]
            for n in widths
        )
        first, last = (np.full(shape, value or 0, input_x.dtype) for shape in shapes)
        input_x = concat([first, input_x, last], -back)
    return input_x


def diagonal(input: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    others = [
        axis for axis in range(input.ndim) if axis not in (dim1 % input.ndim, dim2 % input.ndim)
    ]
    places = np.nonzero(np.eye(input.shape[dim1], input.shape[dim2], offset))
    return getitem(transpose(input, *others, dim1, dim2), (..., *places))


cat, permute, swapdims, moveaxis = concat, transpose, swapaxes, movedim
