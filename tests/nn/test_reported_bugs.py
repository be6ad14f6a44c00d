"""State that stages share, in the cases that users of other frameworks reported as wrong."""

import math

import numpy as np
import pytest

from pipesim import nn
from tests.nn.stacks import context


class Inject(nn.Cell):
    """Passes its input on. Its weight's gradient is the sum of one column of that input."""

    def __init__(self, weight, column):
        super().__init__()
        self.weight, self.column = weight, column

    def forward(self, x):
        return x, x

    def backward_input(self, x, dy):
        return dy, x

    def backward_weight(self, x):
        return {"weight": np.full(self.weight.shape, x[:, self.column].sum())}


def two_stages(size, tied, kind=nn.TrainOneStepCell, **options):
    first = nn.Parameter(np.zeros(size), "first")
    last = first if tied else nn.Parameter(np.zeros(size), "last")
    net = nn.SequentialCell(Inject(first, 0), Inject(last, 1))
    piped = nn.PipelineCell(net, 1, {"1": 1}, schedule="1f1b")
    return kind(piped, nn.SGD(net.trainable_params(), 1.0), **options)


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_a_tied_gradient_is_averaged_once_on_both_copies(zero):
    """NVIDIA/Megatron-LM#844 got g0 + (g2 + g3) / 2 with a sharded optimizer."""
    g0, g1, g2, g3 = 1.0, 10.0, 100.0, 1000.0
    step = two_stages(2, tied=True, context=context(4, zero, gradients_mean=True))
    step(np.array([[g0, g2], [g1, g3]]))
    reports = step.execution.reports.values()
    held = {value for r in reports for value in r.gradients["0.weight"].array.tolist()}
    assert (len(reports), held) == (4, {(g0 + g1 + g2 + g3) / 2})


def test_a_tied_weight_counts_once_in_the_norm():
    """NVIDIA/Megatron-LM#7227 got 40, which is √2 times too much."""
    step = two_stages(200, tied=True, clip_norm=math.inf)
    step(np.ones((1, 2)))
    assert step.execution.norm == pytest.approx(28.284, abs=1e-3)


def test_all_stages_clip_by_one_factor():
    """pytorch/torchtitan#596: the norm is the root of the sum of the stages' squared norms."""
    step = two_stages(1, tied=False, clip_norm=1.0)
    step(np.array([[3.0, 4.0]]))
    assert (step.execution.local_norms, step.execution.norm) == ((3, 4), 5)
    assert [float(weight) for weight in step.weights] == pytest.approx([-0.6, -0.8])


def test_one_stages_overflow_halves_the_scale_of_both():
    """NVIDIA-NeMo/Megatron-Bridge#5591 went from 8 to the scales [4, 8]."""
    rule = nn.DynamicLossScaleUpdateCell(8, 2, 100)
    step = two_stages(1, False, nn.TrainOneStepWithLossScaleCell, scale_sense=rule)
    assert step(np.array([[np.inf, 1.0]]))[1:] == (True, 4)
    assert [report.overflow for report in step.execution.reports.values()] == [True, True]
    assert [float(weight) for weight in step.weights] == [0, 0]
