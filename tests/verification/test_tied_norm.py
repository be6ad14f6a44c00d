import numpy as np
import pytest

from pipesim import nn


def test_a_weight_on_two_ranks_counts_once_in_the_norm():
    """Its gradient is [[20, 0], [20, 0]]. Counting both copies would give 40."""
    first = nn.Dense(2, 2, np.eye(2), has_bias=False)
    network = nn.SequentialCell(first, nn.Dense(2, 2, first.weight, has_bias=False))
    piped = nn.PipelineCell(network, 2, {"0": 0, "1": 1})
    step = nn.TrainOneStepCell(piped, nn.SGD(network.trainable_params()), clip_norm=1.0)
    step(np.array([[4.0, 0.0], [6.0, 0.0]]))
    assert step.execution.norm == pytest.approx(28.284, abs=1e-3)
