"""Functions, operator classes and cells give PyTorch's values and gradients."""

import numpy as np
import pytest

from pipesim import nn
from pipesim.nn import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(0, 3, (2, 2, 4, 6))
PICKS, PAIRS = np.array([3, 0, 3]), np.array([[1, 2], [0, 3], [1, 2]])
PLACES = RANDOM.permuted(np.tile(np.arange(6), (2, 4, 1)), axis=2)[..., :3].copy()
LABELS, SHARES = RANDOM.integers(4, size=(2, 6)), RANDOM.uniform(0.1, 0.9, X.shape)
picks, places, labels, shares = map(torch.tensor, (PICKS, PLACES, LABELS, SHARES))

ACTIVATIONS = "relu gelu elu selu hardtanh relu6 hardsigmoid hardswish mish logsigmoid softsign glu"
# These take the same arguments in both, so one function of `ops` or `torch` says each.
ALIKE = {
    "log2, log10, erfc": lambda m, x, y: m.log2(x * x) + m.log10(y * y) + m.erfc(x / 3),
    "lerp": lambda m, x, y: m.lerp(x, y, 0.3),
    "clamp": lambda m, x, y: m.clamp(x, -1, 2) + m.clamp(y, max=0.5),
    "any, all": lambda m, x, y: x * m.any(x > 4, 1, True) + y * m.all(y > -4, 2, True),
    "argmin, argsort": lambda m, x, y: x * m.argmin(x, 1, True) + m.argsort(y, 1),
    "min": lambda m, x, y: m.min(x, 1)[0] * m.min(y, -2)[1],
    "sort": lambda m, x, y: m.sort(x, 1, descending=True)[0] * m.sort(y)[1],
    "topk": lambda m, x, y: m.topk(x, 2)[0] * m.topk(y, 2, -1, False)[1],
    "norm": lambda m, x, y: m.norm(x, 1, 1) + m.norm(y, np.inf, 1) + m.norm(x) + m.norm(y, 3, -2),
    "logsumexp": lambda m, x, y: m.logsumexp(x, 1) + m.logsumexp(y, (1, 2), True)[0],
    "cumprod": lambda m, x, y: m.cumprod(x, -2),
    "outer": lambda m, x, y: m.outer(x[0, 0], y[0, :, 0]),
    "addmm": lambda m, x, y: m.addmm(x[0, :, :4], x[1], y[0].T, beta=0.5, alpha=2),
    "inverse": lambda m, x, y: m.inverse(x[..., :4]),
    "unsqueeze, stack": lambda m, x, y: m.stack([x, y], -2) + m.unsqueeze(y, 2),
    "chunk, unbind": lambda m, x, y: m.chunk(x, 4, 2)[-1] * m.unbind(y, 1)[2][:, None, :2],
    "masked_select": lambda m, x, y: m.masked_select(x, y[0] > 0),
    "nonzero": lambda m, x, y: m.nonzero(y > 4) * x[0, 0, :3],
    "flip, roll": lambda m, x, y: m.flip(x, (0, 2)) + m.roll(y, (1, -2), (1, 2)) + m.roll(x, 5),
    "tile": lambda m, x, y: m.tile(x, (2, 1, 1, 3)) + m.tile(y, (3,)),
    "diagonal": lambda m, x, y: m.diagonal(x, 1, 1, 2) + m.diagonal(y, -1, -1, -2),
    "made": lambda m, x, y: x[0] * m.eye(4, 6) + m.arange(1, 12, 2) + m.linspace(0, 5, 6),
    "zeros": lambda m, x, y: x + m.zeros((4, 1)) + m.zeros_like(y),
}
PAIRED = {
    **{
        name: (lambda x, y, n=name: getattr(ops, n)(x), lambda x, y, n=name: getattr(F, n)(x))
        for name in ACTIVATIONS.split()
    },
    **{
        name: (lambda x, y, f=f: f(ops, x, y), lambda x, y, f=f: f(torch, x, y))
        for name, f in ALIKE.items()
    },
    "GeLU": (lambda x, y: ops.GeLU()(x), lambda x, y: F.gelu(x, approximate="tanh")),
    "LeakyReLU": (lambda x, y: nn.LeakyReLU()(x), lambda x, y: F.leaky_relu(x, 0.2)),
    "PReLU": (lambda x, y: nn.PReLU(4)(x), lambda x, y: F.leaky_relu(x, 0.25)),
    "prelu": (lambda x, y: ops.prelu(x, y[0, :, 0]), lambda x, y: F.prelu(x, y[0, :, 0])),
    "std": (
        lambda x, y: ops.std(x, 1) + ops.var(y, 1, 1),
        lambda x, y: x.std(1, correction=0) + y.var(1),
    ),
    "dot": (lambda x, y: ops.dot(x, y.mT), lambda x, y: torch.tensordot(x, y, ([2], [2]))),
    "BatchMatMul": (lambda x, y: ops.BatchMatMul(True)(x, y), lambda x, y: x.mT @ y),
    "dense": (
        lambda x, y: ops.dense(x, y[0], y[1, :, 0]),
        lambda x, y: F.linear(x, y[0], y[1, :, 0]),
    ),
    "embedding": (lambda x, y: ops.embedding(PICKS, x[0]), lambda x, y: F.embedding(picks, x[0])),
    "layer_norm": (
        lambda x, y: ops.layer_norm(x, (4, 6), y[0], y[1]),
        lambda x, y: F.layer_norm(x, (4, 6), y[0], y[1]),
    ),
    "cosine_similarity": (ops.cosine_similarity, F.cosine_similarity),
    "BatchNorm": (
        lambda x, y: nn.BatchNorm1d(4, dtype=np.float64).set_train()(x),
        lambda x, y: F.batch_norm(x, None, None, training=True),
    ),
    "max_pool2d": (
        lambda x, y: ops.max_pool2d(x[None], 3, 2, 1),
        lambda x, y: F.max_pool2d(x[None], 3, 2, 1),
    ),
    "avg_pool2d": (
        lambda x, y: ops.avg_pool2d(x[None], 3, 2, 1),
        lambda x, y: F.avg_pool2d(x[None], 3, 2, 1),
    ),
    "AvgPool2d": (
        lambda x, y: nn.AvgPool2d(3, 1, "same")(x[None]),
        lambda x, y: F.avg_pool2d(x[None], 3, 1, 1, count_include_pad=False),
    ),
    "adaptive_avg_pool2d": (
        lambda x, y: ops.adaptive_avg_pool2d(x[None], (3, 4)),
        lambda x, y: F.adaptive_avg_pool2d(x[None], (3, 4)),
    ),
    "index_select": (lambda x, y: ops.index_select(x, 1, PICKS), lambda x, y: x[:, picks]),
    "gather_nd": (lambda x, y: ops.gather_nd(x, PAIRS), lambda x, y: x[PAIRS[:, 0], PAIRS[:, 1]]),
    "scatter": (
        lambda x, y: ops.scatter(x, 2, PLACES, y),
        lambda x, y: x.scatter(2, places, y[..., :3]),
    ),
    "index_add": (
        lambda x, y: ops.index_add(x, PICKS, y[:, :3], 1),
        lambda x, y: x.index_add(1, picks, y[:, :3]),
    ),
    "scatter_nd, unsorted_segment_sum": (
        lambda x, y: (
            ops.scatter_nd(PICKS[:, None], x[0, :3], (4, 6))
            + ops.unsorted_segment_sum(y[0, :3], PICKS, 4)
        ),
        lambda x, y: (0 * x[0]).index_add(0, picks, (x + y)[0, :3]),
    ),
    "mse_loss": (ops.mse_loss, F.mse_loss),
    "L1Loss": (nn.L1Loss("sum"), torch.nn.L1Loss(reduction="sum")),
    "HuberLoss": (nn.HuberLoss(delta=2), torch.nn.HuberLoss(delta=2)),
    "SmoothL1Loss": (nn.SmoothL1Loss(2), torch.nn.SmoothL1Loss(beta=2, reduction="none")),
    "BCELoss": (
        lambda x, y: nn.BCELoss(SHARES)(ops.sigmoid(x), SHARES),
        lambda x, y: F.binary_cross_entropy(x.sigmoid(), shares, shares),
    ),
    "BCEWithLogitsLoss": (
        lambda x, y: nn.BCEWithLogitsLoss(pos_weight=SHARES[0, 0])(x, SHARES),
        lambda x, y: F.binary_cross_entropy_with_logits(x, shares, pos_weight=shares[0, 0]),
    ),
    "KLDivLoss": (
        lambda x, y: nn.KLDivLoss("batchmean")(x, SHARES),
        lambda x, y: F.kl_div(x, shares, reduction="batchmean"),
    ),
    "NLLLoss": (
        lambda x, y: nn.NLLLoss(SHARES[0, :, 0], 1)(x, LABELS),
        lambda x, y: F.nll_loss(x, labels, shares[0, :, 0], ignore_index=1),
    ),
    "SoftmaxCrossEntropyWithLogits": (
        lambda x, y: nn.SoftmaxCrossEntropyWithLogits(True)(x[0].T, LABELS[0]),
        lambda x, y: F.cross_entropy(x[0].T, labels[0], reduction="none"),
    ),
}


@pytest.mark.parametrize("name", PAIRED)
def test_value_and_gradients(name):
    ours, theirs = PAIRED[name]
    inputs = [torch.tensor(array, requires_grad=True) for array in (X, Y)]
    expected = theirs(*inputs)
    np.testing.assert_allclose(ours(nn.Tensor(X), nn.Tensor(Y)), expected.detach(), 1e-7, 1e-9)
    weights = np.random.default_rng(1).normal(size=expected.shape)
    loss = (expected * torch.tensor(weights)).sum()
    wanted = torch.autograd.grad(loss, inputs, materialize_grads=True)
    found = ops.grad(lambda x, y: (ours(x, y) * weights).sum(), (0, 1))(X, Y)
    np.testing.assert_allclose(found, wanted, 1e-6, 1e-7)


def test_extremes_of_types_that_have_no_negatives():
    for values in (np.array([3, 0, 200, 1], np.uint8), np.array([True, False, True, False])):
        x = nn.Tensor(values)
        assert ops.argmin(x) == values.argmin()
        assert [int(each) for each in ops.min(x, 0)] == [values.min(), values.argmin()]
        assert ops.topk(x, 2)[0].tolist() == sorted(values, reverse=True)[:2]


def test_writing_into_a_recorded_value_moves_the_gradient():
    def function(x, y):
        z = 2 * x
        z[:, 1] = y[:, 0]
        return (z * z).sum()

    inputs = [torch.tensor(array, requires_grad=True) for array in (X, Y)]
    wanted = torch.autograd.grad(function(*inputs), inputs)
    np.testing.assert_allclose(ops.grad(function, (0, 1))(X, Y), wanted)


@pytest.mark.parametrize("shape", [(48, 96), (32, 16, 3, 3)])
@pytest.mark.parametrize("name", ["he_normal", "he_uniform", "xavier_normal", "xavier_uniform"])
def test_named_initializers_have_torchs_spread(name, shape):
    torch.manual_seed(0)
    expected = getattr(torch.nn.init, name.replace("he", "kaiming") + "_")(torch.empty(shape))
    found = nn.Parameter(name, shape=shape).asnumpy()
    assert found.std() == pytest.approx(expected.std().item(), rel=0.06)


@pytest.mark.parametrize("reduction", ["sum", "token_mean"])
def test_a_step_takes_class_probabilities(reduction):
    dense, weights = nn.Dense(6, 6, has_bias=False, dtype=np.float64), np.arange(1.0, 7.0)
    with_loss = nn.WithLossCell(dense, nn.CrossEntropyLoss(weights, reduction=reduction))
    loss, (gradient,) = nn.value_and_grad(nn.GradAccumulationCell(with_loss, 2))(X[0], SHARES[0])
    weight = torch.tensor(dense.weight.asnumpy(), requires_grad=True)
    how = {"weight": torch.tensor(weights), "reduction": reduction.removeprefix("token_")}
    expected = F.cross_entropy(torch.tensor(X[0]) @ weight.T, shares[0], **how)
    expected.backward()
    np.testing.assert_allclose(loss, expected.item())
    np.testing.assert_allclose(gradient, weight.grad)
    np.testing.assert_allclose(with_loss(X[0], SHARES[0]), expected.item())
