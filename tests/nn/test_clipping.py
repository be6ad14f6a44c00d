import numpy as np

from pipesim.nn.training import clipping
from tests.nn.goldens import assert_close, assert_same_outcome, cases


@cases("clip_by_global_norm/")
def test_clipping_is_mindspores(case):
    arrays = [np.array(values, np.float32) for values in case["inputs"]["x"]]
    clipped = clipping.clip_by_global_norm(arrays, case["inputs"]["clip_norm"])
    for actual, expected in zip(clipped, case["expected"], strict=True):
        assert actual.dtype == np.float32
        assert_close(actual, expected)


@cases("error/ops.clip_by_global_norm")
def test_errors_are_mindspores(case):
    assert_same_outcome(case, ops=clipping, x=np.ones(3))


def test_half_precision_squares_do_not_overflow():
    (clipped,) = clipping.clip_by_global_norm([np.array([30000, 40000], np.float16)])
    np.testing.assert_allclose(clipped, [0.6, 0.8], rtol=1e-3)
