"""The rules by which a loss scale follows overflows, and the managers that hand them out."""

from __future__ import annotations

import numpy as np

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.parameter import Parameter
from pipesim.runtime.precision import Array


class LossScaleUpdateCell:
    """Like MindSpore's, the update cells check no argument; the managers do."""

    def __init__(self, loss_scale_value: float) -> None:
        self.loss_scale_value = loss_scale_value

    def get_loss_scale(self) -> float:
        """The scale to start from."""
        return self.loss_scale_value

    def next_scale(self, scale: float, overflow: bool) -> float:
        """The scale after one more step."""
        return scale

    def __call__(self, loss_scale: Array | Parameter, overflow: bool) -> bool:
        """Return the flag."""
        return bool(overflow)


class FixedLossScaleUpdateCell(LossScaleUpdateCell):
    """Leaves the scale alone."""


class DynamicLossScaleUpdateCell(LossScaleUpdateCell):
    """Shrinks the scale on an overflow, down to 1, and grows it after a window of clean steps."""

    def __init__(self, loss_scale_value: float, scale_factor: float, scale_window: int) -> None:
        super().__init__(loss_scale_value)
        self.scale_factor = scale_factor
        self.scale_window = scale_window
        self.cur_iter = 1
        self.last_overflow_iter = 0  # also moves when the scale grows

    def __call__(self, loss_scale: Array | Parameter, overflow: bool) -> bool:
        """Change `loss_scale` in place, and return the flag."""
        if not isinstance(loss_scale, (np.ndarray, Parameter)):
            raise TypeError("loss_scale: is changed in place, so pass an array: np.array(1024.0)")
        scale = self.next_scale(np.asarray(loss_scale).item(), bool(overflow))
        if isinstance(loss_scale, Parameter):
            loss_scale.set_data(np.full(loss_scale.shape, scale))
        else:
            loss_scale[...] = scale
        return bool(overflow)

    def next_scale(self, scale: float, overflow: bool) -> float:
        grows = self.cur_iter - self.last_overflow_iter >= self.scale_window
        if overflow or grows:
            scale = max(scale / self.scale_factor, 1.0) if overflow else scale * self.scale_factor
            self.last_overflow_iter = self.cur_iter
        self.cur_iter += 1
        with np.errstate(over="ignore"):  # the scale is a float32, with no ceiling
            return float(np.float32(scale))


class FixedLossScaleManager:
    def __init__(self, loss_scale: float = 128.0, drop_overflow_update: bool = True) -> None:
        self._scale = _at_least_one(loss_scale, "loss_scale")
        self._drops = checks.flag(drop_overflow_update, "drop_overflow_update")

    def get_loss_scale(self) -> float:
        return self._scale

    def get_drop_overflow_update(self) -> bool:
        return self._drops

    def update_loss_scale(self, overflow: bool) -> None:
        """A fixed scale stays as it is."""

    def get_update_cell(self) -> FixedLossScaleUpdateCell | None:
        """None if overflowed steps are kept: the optimizer's `loss_scale` then unscales."""
        return FixedLossScaleUpdateCell(self._scale) if self._drops else None


class DynamicLossScaleManager:
    def __init__(
        self, init_loss_scale: float = 2**24, scale_factor: float = 2, scale_window: int = 2000
    ) -> None:
        self.loss_scale = _at_least_one(init_loss_scale, "init_loss_scale")
        self.scale_factor = checks.number(scale_factor, "scale_factor", positive=True)
        self.scale_window = checks.whole(scale_window, "scale_window")
        self._rule = self.get_update_cell()

    def get_loss_scale(self) -> float:
        return self.loss_scale

    def get_drop_overflow_update(self) -> bool:
        return True

    def update_loss_scale(self, overflow: bool) -> None:
        self.loss_scale = self._rule.next_scale(self.loss_scale, overflow)

    def get_update_cell(self) -> DynamicLossScaleUpdateCell:
        return DynamicLossScaleUpdateCell(self.loss_scale, self.scale_factor, self.scale_window)


def _at_least_one(value: float, name: str) -> float:
    if checks.number(value, name) < 1:
        raise InputError(f"{value} is below 1; use 1 or more, such as 1024", key=name)
    return float(value)
