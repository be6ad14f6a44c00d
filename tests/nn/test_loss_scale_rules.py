from types import SimpleNamespace

import numpy as np

from pipesim.nn.training import loss_scale
from tests.nn.goldens import assert_close, assert_same_outcome, cases


@cases("dynamic_loss_scale/")
def test_the_dynamic_scale_moves_as_mindspores(case):
    given, expected = case["inputs"], case["expected"]
    constants = [given[key] for key in ("loss_scale_value", "scale_factor", "scale_window")]
    cell = loss_scale.DynamicLossScaleUpdateCell(*constants)
    manager = loss_scale.DynamicLossScaleManager(*constants)
    scale = np.array(cell.get_loss_scale(), np.float32)
    for step, overflow in enumerate(given["overflow"]):
        assert cell(scale, overflow) == expected["returned"][step]
        assert cell.cur_iter == expected["cur_iter"][step]
        assert cell.last_overflow_iter == expected["last_overflow_iter"][step]
        assert_close(scale, expected["scale_after"][step])
        manager.update_loss_scale(overflow)
        assert_close(manager.get_loss_scale(), expected["scale_after"][step])


@cases("fixed_loss_scale")
def test_the_fixed_scale_stays(case):
    cell = loss_scale.FixedLossScaleManager(case["inputs"]["loss_scale_value"]).get_update_cell()
    scale = np.array(cell.get_loss_scale())
    returned = [cell(scale, overflow) for overflow in case["inputs"]["overflow"]]
    assert {"returned": returned, "scale_after": scale} == case["expected"]


@cases("error/nn.DynamicLossScale", "error/nn.FixedLossScale", "error/ms.amp.")
def test_errors_are_mindspores(case):
    assert_same_outcome(case, nn=loss_scale, ms=SimpleNamespace(amp=loss_scale))
