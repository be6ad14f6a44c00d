"""The losses that are written with other functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipesim.nn import checks
from pipesim.nn.functional import arithmetic as m
from pipesim.nn.functional import neural, shapes
from pipesim.runtime.precision import is_float, wide_dtype


def reduced(terms: Any, reduction: str) -> Any:
    how = checks.choice(reduction, "reduction", ("mean", "sum", "none"))
    return terms if how == "none" else getattr(m, how)(_wide(terms))


def _wide(x: Any) -> Any:
    return shapes.cast(x, wide_dtype(x.dtype)) if x.dtype.itemsize < 4 else x


def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return reduced(m.square(m.sub(_wide(input), target)), reduction)


def l1_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return reduced(m.abs(m.sub(input, target)), reduction)


def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Any:
    gap = m.abs(m.sub(input, target))
    return reduced(m.where(gap < delta, gap * gap / 2, delta * (gap - delta / 2)), reduction)


def smooth_l1_loss(input: Any, target: Any, beta: float = 1.0, reduction: str = "none") -> Any:
    return huber_loss(input, target, reduction, beta) / beta


def binary_cross_entropy(
    logits: Any, labels: Any, weight: Any = None, reduction: str = "mean"
) -> Any:
    """As in MindSpore, `logits` are probabilities."""
    terms = -(labels * m.log(logits + 1e-12) + (1 - labels) * m.log(1 - logits + 1e-12))
    return reduced(terms if weight is None else terms * weight, reduction)


def binary_cross_entropy_with_logits(
    logits: Any, label: Any, weight: Any = None, pos_weight: Any = None, reduction: str = "mean"
) -> Any:
    positive = label if pos_weight is None else label * pos_weight
    terms = neural.softplus(-logits) * positive + neural.softplus(logits) * (1 - label)
    return reduced(terms if weight is None else terms * weight, reduction)


def kl_div(logits: Any, labels: Any, reduction: str = "mean") -> Any:
    """`logits` are logarithms of probabilities."""
    terms = m.mul(labels, m.sub(m.log(m.where(labels > 0, labels, 1)), logits))
    return m.sum(terms) / len(terms) if reduction == "batchmean" else reduced(terms, reduction)


def class_axis_of(logits: tuple[int, ...], labels: tuple[int, ...], stated: int | None) -> int:
    if stated is not None:
        return stated
    is_second = len(logits) > 2 and labels in ((logits[0], *logits[2:]), logits)
    if is_second and labels == logits[:-1]:
        raise ValueError(
            f"logits of shape {logits} may have their classes on axis 1 or on the last; "
            "say which with CrossEntropyLoss(class_axis=1) or class_axis=-1"
        )
    return 1 if is_second else -1


def nll_loss(
    inputs: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    class_axis: int | None = 1,
) -> Any:
    """`target` has class indices, or probabilities in the shape of `inputs`."""
    axis = class_axis_of(inputs.shape, target.shape, class_axis if inputs.ndim > 1 else -1)
    logs = shapes.movedim(inputs, axis, -1)
    weights = np.asarray(np.ones(logs.shape[-1]) if weight is None else weight, logs.dtype)
    if is_float(target.dtype):
        shares, counted = shapes.movedim(target, axis, -1), 1
    else:
        shares, counted = (
            shapes.cast(neural.one_hot(target, len(weights)), logs.dtype),
            target != ignore_index,
        )
    smoothed = shares * (1 - label_smoothing) + label_smoothing / len(weights)
    terms = m.mul(-m.sum(m.where(smoothed > 0, logs, 0) * smoothed * weights, -1), counted)
    if reduction != "mean" or is_float(target.dtype):
        return reduced(terms, reduction)
    total = m.sum(m.mul(m.sum(shares * weights, -1), counted))
    return m.sum(terms) / m.where(total > 0, total, 1)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    class_axis: int | None = 1,
) -> Any:
    axis = class_axis_of(input.shape, target.shape, class_axis if input.ndim > 1 else -1)
    how = weight, ignore_index, reduction, label_smoothing
    return nll_loss(neural.log_softmax(_wide(input), axis), target, *how, class_axis=axis)
