import numpy as np
import pytest

from pipesim import nn
from tests.nn.stacks import context

X, Y = np.random.default_rng(0).normal(size=(2, 8, 6))


def network():
    """One cell drops in two places."""
    drop = nn.Dropout(p=0.3)
    dense = [nn.Dense(6, 6, dtype=np.float64) for _ in range(2)]
    net = nn.SequentialCell(dense[0], drop, nn.Tanh(), dense[1], drop).set_train()
    return nn.WithLossCell(net, nn.MSELoss(reduction="token_mean"))


def test_it_drops_only_in_training_and_keeps_the_mean():
    drop, ones = nn.Dropout(0.75), np.ones((100, 100), np.float16)
    assert np.array_equal(drop(ones), ones)
    first, second = drop.set_train()(ones), drop(ones)
    assert set(first.flat) == {0, np.float16(4 / 3)}
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.02)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.25**2, abs=0.02)


def test_rows_uses_and_steps_have_their_own_masks_and_the_gradient_follows_them():
    drop, layer = nn.Dropout(p=0.5), nn.Dense(1, 2000, np.ones((2000, 1)), has_bias=False)
    cell = nn.value_and_grad(nn.SequentialCell(layer, drop, drop).set_train())
    (y, (gradient,)), (later, _) = cell(np.ones((2, 1))), cell(np.ones((2, 1)))
    assert np.mean(y > 0) == pytest.approx(1 / 4, abs=0.03)
    for other in (y[::-1], later):
        assert np.mean(y * other > 0) == pytest.approx(1 / 16, abs=0.02)
    assert np.array_equal(gradient[:, 0], y.sum(axis=0))
    assert np.all(cell.set_train(False).evaluate(np.ones((2, 1))) == 1)


@pytest.mark.parametrize("full_batch", [False, True])
def test_no_layout_and_no_recomputation_changes_a_mask(full_batch):
    plain = nn.value_and_grad(network())
    sliced = nn.MicroBatchInterleaved(network().recompute())
    piped = nn.PipelineCell(sliced, 2, {"network._backbone.3": 1}, schedule="zb-h1")
    piped = nn.value_and_grad(piped, context=context(4, full_batch=full_batch))
    for _ in range(2):
        (loss, gradients), (expected, references) = piped(X, Y), plain(X, Y)
        for actual, reference in zip((loss, *gradients), (expected, *references), strict=True):
            np.testing.assert_allclose(actual, reference, atol=1e-14)


def test_tensor_shards_draw_their_own_masks():
    wide = nn.Dense(1, 200, "ones", has_bias=False)
    split = nn.TensorParallel(wide, nn.Dropout(p=0.5), nn.Dense(200, 1, "ones"), tp=2)
    gradient = nn.value_and_grad(split.set_train())(np.ones((1, 1)))[1][0]
    assert 0.3 < np.mean(gradient[:100] == gradient[100:]) < 0.7


@pytest.mark.parametrize("arguments", [{"p": 1}, {"p": -0.1}, {"keep_prob": 0}, {"keep_prob": 2}])
def test_a_probability_out_of_range_is_refused(arguments):
    with pytest.raises(ValueError, match="out of range"):
        nn.Dropout(**arguments)
