"""The losses. They compute in at least float32, so a large loss scale does not overflow in them."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.builder import Builder
from pipesim.nn.cell import Cell
from pipesim.nn.functional.losses import class_axis_of, cross_entropy, mse_loss
from pipesim.nn.tape.recording import needs_gradient, operand_of, recorded
from pipesim.nn.tape.replay import Machine, Replay
from pipesim.runtime.blocks import Labels, Pending
from pipesim.runtime.devices import cut, whole
from pipesim.runtime.messages.lockstep import Group, run_alone
from pipesim.runtime.precision import Array, is_float, like, wide, wide_dtype

REDUCTIONS = ("mean", "sum", "none", "token_mean")


class Loss(Cell):
    """`token_mean` is `mean` on one batch. Wrappers weight each part of a batch by its `count`."""

    is_loss = True

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = checks.choice(reduction, "reduction", REDUCTIONS)

    def count(self, labels: Labels) -> float:
        """How many terms the mean is taken over."""
        return labels[0].size

    def _reduce(self, terms: Array, labels: Labels) -> tuple[Array, float]:
        """The loss, and its derivative by each term."""
        if self.reduction == "none":
            return terms, 1.0
        share = 1.0 if self.reduction == "sum" else 1 / (self.count(labels) or 1)
        return np.asarray(terms.sum() * share), share


class MSELoss(Loss):
    def construct(self, *inputs: Any) -> Any:
        if len(inputs) == 2 and needs_gradient(operand_of(inputs[1])):
            return mse_loss(inputs[0], inputs[1], self.reduction)
        return super().construct(*inputs)

    def forward(self, x: Array, /, *labels: Array) -> tuple[Array, Any]:
        if len(labels) != 1:
            raise TypeError(f"MSELoss takes one array of labels, not {len(labels)}")
        target = labels[0] if is_float(labels[0].dtype) else labels[0].astype(wide_dtype(x.dtype))
        error = wide(x) - wide(target)
        if error.shape != x.shape:
            raise ValueError(f"labels of shape {labels[0].shape} do not fit outputs of {x.shape}")
        loss, share = self._reduce(error * error, (error,))
        return loss, (error, share, x.dtype)

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Array, None]:
        error, share, dtype = saved
        return (error * (2 * share * dy)).astype(dtype, copy=False), None


class CrossEntropyLoss(Loss):
    """Takes logits, class indices or probabilities, and optionally a mask.

    The classes are on axis 1, as in MindSpore, or on the last. Where neither the shapes nor the
    layer that made the logits tell which, `class_axis` must.

    Labels equal to `ignore_index`, and those where the mask is 0, count in neither sum nor mean.
    `weight` says how much a label of each class counts.
    """

    def __init__(
        self,
        weight: ArrayLike | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        class_axis: int | None = None,
    ) -> None:
        super().__init__(reduction)
        self.label_smoothing = checks.number(label_smoothing, "label_smoothing", below=1)
        if label_smoothing and reduction == "token_mean":
            raise InputError("does not go with token_mean; use mean or sum", key="label_smoothing")
        self.class_axis = class_axis
        self.has_script = self.has_script or bool(label_smoothing)
        self.class_weights = None if weight is None else np.array(weight, np.float64)
        self.ignore_index = ignore_index

    def along(self, class_axis: int) -> CrossEntropyLoss:
        settled = copy.copy(self)
        settled.class_axis = class_axis
        return settled

    def construct(self, *inputs: Any) -> Any:
        axis = (
            getattr(inputs[0], "feature_axis", None) if self.class_axis is None else self.class_axis
        )
        if len(inputs) == 2 and (
            self.label_smoothing or is_float(getattr(inputs[1], "dtype", np.dtype(int)))
        ):
            how = self.ignore_index, self.reduction.removeprefix("token_"), self.label_smoothing
            return cross_entropy(inputs[0], inputs[1], self.class_weights, *how, class_axis=axis)
        if self.label_smoothing:
            raise TypeError(f"label_smoothing takes no mask; mark padding with {self.ignore_index}")
        if axis == self.class_axis or axis is None or inputs[0].ndim < 3:
            return Cell.construct(self, *inputs)
        return Cell.construct(
            vars(self).setdefault("_along", {}).setdefault(axis, self.along(axis)), *inputs
        )

    def term_weights(self, labels: Labels) -> Array:
        counted: Array = labels[0] != self.ignore_index
        if self.class_weights is not None:
            counted = counted * self.class_weights.take(labels[0], mode="clip")
        return counted * labels[1] if len(labels) > 1 else counted

    def count(self, labels: Labels) -> float:
        if is_float(labels[0].dtype):  # in proportion to the rows, which is all that wrappers need
            return labels[0].size
        return float(self.term_weights(labels).sum(dtype=np.float64))

    def forward(self, x: Array, /, *labels: Array) -> tuple[Array, Any]:
        axis = class_axis_of(x.shape, labels[0].shape if labels else (), self.class_axis)
        if len(labels) == 1 and labels[0].shape == x.shape and is_float(labels[0].dtype):
            how: dict[str, Any] = {
                "weight": self.class_weights,
                "reduction": "none",
                "class_axis": axis,
            }
            part = recorded(partial(cross_entropy, target=labels[0], **how), [wide(x)])
            replay = Replay(part, Machine(Builder()))
            (terms,), kept = run_alone(replay.forward([wide(x)], ()))
            (slopes,) = run_alone(replay.backward(kept, [np.ones_like(terms)], []))
            loss, share = self._reduce(terms, (terms,))
            shares = np.full_like(terms, share)
            return loss, (np.moveaxis(slopes, axis, -1), shares, np.empty(0, x.dtype), axis)
        loss, saved = run_alone(
            self.forward_split(np.moveaxis(x, axis, -1), labels, Group(), x.shape[axis])
        )
        return loss, (*saved[:3], axis)

    async def forward_split(
        self, x: Array, labels: Labels, group: Group, classes: int
    ) -> tuple[Array, Any]:
        """`x` has this device's classes. The group exchanges three numbers a token, not logits."""
        self.check(x, labels, classes)
        (own,) = cut(whole((classes,)), 0, group.index, len(group))
        logits = wide(x)
        weights = self.term_weights(labels).astype(logits.dtype)
        is_own = (labels[0] >= own.start) & (labels[0] < own.stop)
        column = np.where(is_own, labels[0] - own.start, 0)[..., None]
        shifted = logits - (await group.all_max(logits.max(axis=-1), "tensor"))[..., None]
        picked = np.take_along_axis(shifted, column, axis=-1)[..., 0] * is_own
        picked = await group.all_reduce(picked, "tensor")
        slopes = np.exp(shifted, out=shifted)
        total = await group.all_reduce(slopes.sum(axis=-1), "tensor")
        slopes /= total[..., None]
        at_label = np.take_along_axis(slopes, column, axis=-1)
        np.put_along_axis(slopes, column, at_label - is_own[..., None], axis=-1)
        loss, share = self._reduce((np.log(total) - picked) * weights, labels)
        return loss, (slopes, weights * share, np.empty(0, x.dtype), -1)

    def backward_input(self, saved: Any, dy: Array, /) -> tuple[Array, None]:
        slopes, weights, logits, axis = saved
        return np.moveaxis(like(slopes * (weights * dy)[..., None], logits), -1, axis), None

    def check(self, x: Array, labels: Labels, classes: int) -> None:
        if len(labels) not in (1, 2) or labels[0].dtype.kind not in "iu":
            raise TypeError("CrossEntropyLoss takes integer class indices, and optionally a mask")
        for given in labels:
            if given.shape != x.shape[:-1]:
                problem = f"logits of shape {x.shape} need labels and a mask of {x.shape[:-1]}"
                raise ValueError(f"{problem}, not {given.shape}")
        if self.class_weights is not None and self.class_weights.shape != (classes,):
            raise ValueError(f"weight has shape {self.class_weights.shape}; give {classes} numbers")
        counted = labels[0][self.term_weights(labels) != 0]
        if (outside := counted[(counted < 0) | (counted >= classes)]).size:
            problem = f"label {outside[0]} is not in 0..{classes - 1}"
            raise ValueError(f"{problem}; mark padding with {self.ignore_index}")


class SplitCrossEntropy:
    """The block for logits that tensor parallelism has divided by class."""

    def __init__(self, loss: CrossEntropyLoss, group: Group, classes: int) -> None:
        self.loss, self.group, self.classes = loss, group, classes

    async def forward(self, x: Any, labels: Labels) -> tuple[Any, Any]:
        return await self.loss.forward_split(x, labels, self.group, self.classes)

    async def backward(self, saved: Any, dy: Any, pending: list[Pending]) -> Any:
        return self.loss.backward_input(saved, dy)[0]
