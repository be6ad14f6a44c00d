"""The cells that only call a function with their options: activations, losses and a few more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pipesim.nn.cell import Cell
from pipesim.nn.functional import losses, neural, shapes
from pipesim.nn.parameter import Parameter


class PReLU(Cell):
    def __init__(self, channel: int = 1, w: Any = 0.25) -> None:
        super().__init__()
        self.w = Parameter(np.broadcast_to(np.asarray(w, np.float32), channel))

    def construct(self, x: Any) -> Any:
        return neural.prelu(x, self.w)


def _softmax_cross_entropy(logits: Any, labels: Any, sparse: bool, reduction: str) -> Any:
    labels = shapes.cast(labels, np.int64 if sparse else logits.dtype)
    return losses.cross_entropy(logits, labels, reduction=reduction, class_axis=-1)


def _cell_of(
    name: str, function: Callable[..., Any], defaults: dict[str, Any], is_loss: bool
) -> type[Cell]:
    def start(self: Any, *given: Any, **named: Any) -> None:
        Cell.__init__(self)
        if len(given) > len(defaults) or named.keys() - defaults.keys():
            raise TypeError(f"{name} takes the options ({', '.join(defaults)})")
        vars(self).update(defaults | dict(zip(defaults, given, strict=False)) | named)

    def construct(self: Any, *inputs: Any) -> Any:
        return function(*inputs, **{option: getattr(self, option) for option in defaults})

    return type(name, (Cell,), {"__init__": start, "construct": construct, "is_loss": is_loss})


_MEAN: dict[str, Any] = {"reduction": "mean"}
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "Softmax": (neural.softmax, {"axis": -1}),
    "LogSoftmax": (neural.log_softmax, {"axis": -1}),
    "GLU": (neural.glu, {"axis": -1}),
    "LeakyReLU": (neural.leaky_relu, {"alpha": 0.2}),
    "ELU": (neural.elu, {"alpha": 1.0}),
    "Hardtanh": (neural.hardtanh, {"min_val": -1.0, "max_val": 1.0}),
    "ReLU6": (neural.relu6, {}),
    "SeLU": (neural.selu, {}),
    "HSigmoid": (neural.hardsigmoid, {}),
    "HSwish": (neural.hardswish, {}),
    "Mish": (neural.mish, {}),
    "FastGelu": (neural.fast_gelu, {}),
    "LogSigmoid": (neural.logsigmoid, {}),
    "Softplus": (neural.softplus, {}),
    "Softsign": (neural.softsign, {}),
    "AdaptiveAvgPool1d": (neural.adaptive_avg_pool1d, {"output_size": 1}),
    "AdaptiveAvgPool2d": (neural.adaptive_avg_pool2d, {"output_size": 1}),
}
_LOSSES: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "L1Loss": (losses.l1_loss, _MEAN),
    "MAELoss": (losses.l1_loss, _MEAN),
    "SmoothL1Loss": (losses.smooth_l1_loss, {"beta": 1.0, "reduction": "none"}),
    "HuberLoss": (losses.huber_loss, _MEAN | {"delta": 1.0}),
    "BCELoss": (losses.binary_cross_entropy, {"weight": None} | _MEAN),
    "BCEWithLogitsLoss": (
        losses.binary_cross_entropy_with_logits,
        _MEAN | {"weight": None, "pos_weight": None},
    ),
    "KLDivLoss": (losses.kl_div, _MEAN),
    "NLLLoss": (losses.nll_loss, {"weight": None, "ignore_index": -100} | _MEAN),
    "SoftmaxCrossEntropyWithLogits": (
        _softmax_cross_entropy,
        {"sparse": False, "reduction": "none"},
    ),
}
CELLS = {
    name: _cell_of(name, *row, name in _LOSSES) for name, row in (_ACTIVATIONS | _LOSSES).items()
}
globals().update(CELLS)  # where pickle looks for them


class LossBase(Cell):
    """For a loss of the user's, whose `construct` ends in `get_loss`."""

    is_loss = True

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction

    def get_loss(self, x: Any, weights: Any = 1.0) -> Any:
        return losses.reduced(x * weights, self.reduction)
