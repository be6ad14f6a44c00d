"""Activations, normalisation, convolution and pooling. Images are (rows, channels, ...)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pipesim.nn.functional import arithmetic as m
from pipesim.nn.functional import shapes
from pipesim.nn.functional.rules import RULES
from pipesim.nn.tape.recording import apply


def relu(input: Any) -> Any:
    return apply(RULES["relu"], input)


def sigmoid(input: Any) -> Any:
    return apply(RULES["sigmoid"], input)


def softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    return apply(RULES["softplus"], m.mul(input, beta)) / beta


def softmax(input: Any, axis: int = -1, *, dtype: Any = None) -> Any:
    return apply(RULES["softmax"], shapes.cast(input, dtype) if dtype else input, axis=axis)


def log_softmax(logits: Any, axis: int = -1) -> Any:
    return apply(RULES["log_softmax"], logits, axis=axis)


def silu(input: Any) -> Any:
    return input * sigmoid(input)


def gelu(input: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * input * (1 + m.tanh(math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)))
    return 0.5 * input * (1 + m.erf(input / math.sqrt(2)))


def fast_gelu(x: Any) -> Any:
    return x * sigmoid(1.702 * x)


def leaky_relu(input: Any, alpha: Any = 0.2) -> Any:
    return m.where(input > 0, input, alpha * input)


def prelu(input: Any, weight: Any) -> Any:
    return leaky_relu(input, _by_channel(weight, input))


def elu(input_x: Any, alpha: float = 1.0) -> Any:
    return m.where(input_x > 0, input_x, alpha * m.expm1(m.clamp(input_x, max=0)))


def selu(input_x: Any) -> Any:
    return 1.0507009873554805 * elu(input_x, 1.6732632423543772)


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return m.clamp(input, min_val, max_val)


def relu6(x: Any) -> Any:
    return hardtanh(x, 0, 6)


def hardsigmoid(input: Any) -> Any:
    return relu6(input + 3) / 6


def hardswish(input: Any) -> Any:
    return input * hardsigmoid(input)


def mish(x: Any) -> Any:
    return x * m.tanh(softplus(x))


def logsigmoid(x: Any) -> Any:
    return -softplus(-x)


def softsign(x: Any) -> Any:
    return x / (1 + m.abs(x))


def glu(x: Any, axis: int = -1) -> Any:
    value, gate = shapes.chunk(x, 2, axis)
    return value * sigmoid(gate)


def dense(input: Any, weight: Any, bias: Any = None) -> Any:
    product = m.matmul(input, shapes.transpose(weight))
    return product if bias is None else product + bias


def one_hot(indices: Any, depth: int, on_value: Any = 1, off_value: Any = 0, axis: int = -1) -> Any:
    is_on = m.equal(shapes.expand_dims(indices, -1), np.arange(depth))
    return shapes.movedim(m.where(is_on, on_value, off_value), -1, axis)


def embedding(input: Any, weight: Any) -> Any:
    return shapes.gather(weight, input, 0)


def _by_channel(vector: Any, x: Any) -> Any:
    return shapes.reshape(vector, -1, *[1] * (x.ndim - 2))


def bias_add(input_x: Any, bias: Any) -> Any:
    return input_x if bias is None else input_x + _by_channel(bias, input_x)


def standardized(x: Any, axes: Any, eps: float) -> Any:
    centred = x - m.mean(x, axes, True)
    return centred * m.rsqrt(m.mean(m.square(centred), axes, True) + eps)


def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    unit = standardized(input, tuple(range(-np.size(normalized_shape), 0)), eps)
    unit = unit if weight is None else unit * weight
    return unit if bias is None else unit + bias


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    grouped = shapes.reshape(input, input.shape[0], num_groups, -1)
    unit = shapes.reshape(standardized(grouped, -1, eps), input.shape)
    return bias_add(unit if weight is None else unit * _by_channel(weight, input), bias)


def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    return m.sum(x1 * x2, dim) / m.clamp(m.norm(x1, 2, dim) * m.norm(x2, 2, dim), eps)


def windows(
    x: Any,
    kernel: Any,
    stride: Any,
    pad_mode: str,
    padding: Any = 0,
    dilation: Any = 1,
    fill: float = 0,
) -> Any:
    """To (rows, channels, places of the output, places in a window); a place has its axes."""
    count = x.ndim - 2
    kernel, stride, dilation = (np.broadcast_to(each, count) for each in (kernel, stride, dilation))
    lengths, spans = np.array(x.shape[2:]), dilation * (kernel - 1) + 1
    if (mode := pad_mode.lower()) not in ("same", "valid", "pad") or (
        mode != "pad" and np.any(padding)
    ):
        raise ValueError(f"pad_mode {pad_mode!r}: use same or valid, or pad with a padding")
    widths = (
        np.reshape(padding, (count, 2))
        if np.size(padding) == 2 * count
        else np.broadcast_to(padding, count)[:, None].repeat(2, 1)
    )
    if mode == "same":
        total = np.maximum((-(-lengths // stride) - 1) * stride + spans - lengths, 0)
        widths = np.stack([total // 2, total - total // 2], axis=1)
    x = shapes.pad(x, widths[::-1].ravel().tolist(), value=fill) if widths.any() else x
    places = np.indices(
        (*(lengths + widths.sum(axis=1) - spans) // stride + 1, *kernel), sparse=True
    )
    index = (places[n] * stride[n] + places[count + n] * dilation[n] for n in range(count))
    found = shapes.getitem(x, (slice(None), slice(None), *index))
    return shapes.flatten(found, start_dim=2 + count)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    pad_mode: str = "valid",
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    found = windows(input, weight.shape[2:], stride, pad_mode, padding, dilation)
    rows, places, taps = input.shape[0], found.shape[2:-1], found.shape[-1]
    by_group = shapes.reshape(found, rows, groups, weight.shape[1], -1, taps)
    filters = shapes.reshape(weight, groups, -1, weight.shape[1], taps)
    return bias_add(
        shapes.reshape(m.einsum("ngcpk,gock->ngop", by_group, filters), rows, -1, *places), bias
    )


def max_pool(
    x: Any, kernel_size: Any, stride: Any, pad_mode: str, padding: Any = 0, dilation: Any = 1
) -> Any:
    return m.max(windows(x, kernel_size, stride, pad_mode, padding, dilation, -math.inf), -1)[0]


def avg_pool(
    x: Any,
    kernel_size: Any,
    stride: Any,
    pad_mode: str,
    padding: Any = 0,
    count_include_pad: bool = True,
) -> Any:
    """What `same` pads with never counts."""
    fill = float(count_include_pad and pad_mode == "pad")
    counts = windows(
        np.ones((1, 1, *x.shape[2:]), x.dtype), kernel_size, stride, pad_mode, padding, fill=fill
    )
    return m.sum(windows(x, kernel_size, stride, pad_mode, padding), -1) / m.sum(counts, -1)


def max_pool2d(
    x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Any:
    return max_pool(x, kernel_size, stride or kernel_size, "pad", padding, dilation)


def avg_pool2d(
    input_x: Any,
    kernel_size: Any = 1,
    stride: Any = 1,
    padding: Any = 0,
    *,
    count_include_pad: bool = True,
) -> Any:
    return avg_pool(input_x, kernel_size, stride, "pad", padding, count_include_pad)


def adaptive_avg_pool2d(input: Any, output_size: Any) -> Any:
    for axis, count in enumerate(np.broadcast_to(output_size, input.ndim - 2).tolist(), 2):
        length = input.shape[axis]
        places, bins = np.arange(length)[:, None], np.arange(count := count or length)
        is_in = (bins * length // count <= places) & (places < -(-(bins + 1) * length // count))
        shares = (is_in / is_in.sum(axis=0)).astype(input.dtype)
        input = shapes.swapaxes(m.matmul(shapes.swapaxes(input, axis, -1), shares), axis, -1)
    return input


conv1d = conv3d = conv2d
max_pool1d, avg_pool1d, adaptive_avg_pool1d = max_pool2d, avg_pool2d, adaptive_avg_pool2d
