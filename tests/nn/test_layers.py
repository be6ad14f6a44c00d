"""Every backward against central differences of its forward, and the transformer against torch."""

import tracemalloc

import numpy as np
import pytest

from pipesim import nn
from pipesim.nn.decoder.attention import AttentionCore
from pipesim.nn.layers.activations import Gated
from pipesim.nn.layers.embedding import TokenEmbedding
from pipesim.spec.model import Model
from tests.nn.stacks import VARIANTS, largest_error, per_token, ragged_batch, transformer, unsplit

RANDOM = np.random.default_rng(0)
STEP = 1e-6
X, WIDE = RANDOM.normal(size=(2, 3, 4)), RANDOM.normal(size=(2, 3, 8))
IDS, MASK = np.array([[1, 0, 1], [3, 2, 0]]), np.array([[1, 0.5, 0], [1, 1, 0]])
IN_DOUBLE = {"dtype": "fp64"}
LAYERS = {
    "dense": (nn.Dense(4, 5, **IN_DOUBLE), X),
    "dense with activation": (nn.Dense(4, 5, "HeUniform", activation="tanh", **IN_DOUBLE), X),
    "rms norm": (nn.RMSNorm(4, gamma_init=X[0, 0]), X),
    "layer norm": (nn.LayerNorm(4, gamma_init=X[0, 0], beta_init=X[0, 1]), X),
    "embedding": (nn.Embedding(4, 5, **IN_DOUBLE), IDS),
    "token embedding": (TokenEmbedding(nn.Parameter(WIDE[0].T), max_positions=4), IDS),
    "relu": (nn.ReLU(), X),
    "tanh": (nn.Tanh(), X),
    "sigmoid": (nn.Sigmoid(), X),
    "silu": (nn.SiLU(), X),
    "gelu": (nn.GELU(), X),
    "exact gelu": (nn.GELU(approximate=False), X),
    "swiglu": (Gated(nn.SiLU()), (X, X[::-1])),
    "attention": (AttentionCore(4, (1.0, 0.1), window=2), (WIDE, X, X[::-1])),
    "mse": (nn.MSELoss(), X, X[::-1]),
    "cross-entropy": (nn.CrossEntropyLoss(ignore_index=2), X, IDS),
    "weighted cross-entropy": (nn.CrossEntropyLoss([1, 2, 3, 0.5]), X, IDS),
    "masked cross-entropy": (nn.CrossEntropyLoss(reduction="none"), X, IDS, MASK),
}


def slope_along(parameter, direction, evaluate):
    start, values = parameter.asnumpy(), []
    for step in (STEP, -STEP, 0):
        parameter.set_data(start + step * direction)
        values += [evaluate()] if step else []
    return (values[0] - values[1]) / (2 * STEP)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_against_finite_differences(name):
    (layer, x, *labels), random = LAYERS[name], np.random.default_rng(1)
    y, saved = layer.forward(x, *labels)
    dy = random.normal(size=y.shape)
    dx, pending = layer.backward_input(saved, dy)

    def value(x):
        return np.sum(layer.forward(x, *labels)[0] * dy)

    if dx is not None:
        is_tuple = isinstance(x, tuple)
        xs, dxs = (x, dx) if is_tuple else ((x,), (dx,))
        for number, (given, gradient) in enumerate(zip(xs, dxs, strict=True)):
            direction = random.normal(size=given.shape)
            moved = [
                (*xs[:number], given + s * direction, *xs[number + 1 :]) for s in (STEP, -STEP)
            ]
            ahead, behind = (value(m if is_tuple else m[0]) for m in moved)
            expected = (ahead - behind) / (2 * STEP)
            assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-6)
    for path, parameter in layer.parameters_and_names():
        direction = random.normal(size=parameter.shape)
        expected = slope_along(parameter, direction, lambda: value(x))
        gradient = layer.backward_weight(pending)[path]
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_parameter_of_the_transformer_against_finite_differences(variant):
    net = transformer(variant, {"layers": 1, "dense_layers": 0})
    batch, random = ragged_batch(2), np.random.default_rng(2)
    gradients, loss = unsplit(net, *batch)[1], per_token(net)
    for parameter in net.trainable_params():
        direction = random.normal(size=parameter.shape)
        expected = slope_along(parameter, direction, lambda: loss(*batch))
        actual = np.sum(gradients[parameter.name] * direction)
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-8), parameter.name


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_transformer_has_the_parameters_that_its_model_counts(variant):
    net = transformer(variant)
    assert sum(parameter.size for parameter in net.get_parameters()) == net.model.parameters


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_token_sees_a_later_one(variant):
    net, tokens = transformer(variant), np.array([[1, 2, 3, 4], [1, 2, 3, 9]])
    first, second = net(tokens)
    np.testing.assert_allclose(first[:3], second[:3], atol=1e-13)
    assert not np.allclose(first[3], second[3])


@pytest.mark.parametrize(
    ("name", "at_one"),
    [("sigmoid", 0.731059), ("silu", 0.731059), ("gelu", 0.841192), ("exact gelu", 0.841345)],
)
def test_activations_have_their_known_values(name, at_one):
    assert LAYERS[name][0](1.0) == pytest.approx(at_one, abs=1e-6)


def test_an_8b_model_allocates_nothing():
    tracemalloc.start()
    net = nn.Transformer("llama3-8b").place([4] * 8)
    step = nn.TrainOneStepCell(nn.PipelineCell(per_token(net), 32), nn.Adam(net.trainable_params()))
    grid, peak_bytes = step.stack.grid, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(p.size for p in net.get_parameters()) == Model.parse("llama3-8b").parameters
    assert grid.pp == 8 and peak_bytes < 5e6


def test_class_weights_weight_both_the_sum_and_the_count():
    logits = np.log([[0.5, 0.5], [0.75, 0.25]])
    loss = nn.CrossEntropyLoss([1, 3])(logits, [0, 1])
    assert loss == pytest.approx((np.log(2) + 3 * np.log(4)) / 4)


def torch_llama(torch, model, w, tokens):
    """Llama, and Mixtral's experts, from torch's own operators."""
    f = torch.nn.functional

    def norm(x, name):
        return f.rms_norm(x, x.shape[-1:], w[f"{name}.gamma"], 1e-5)

    def dense(x, name):
        return f.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def mlp(x, name):
        return dense(f.silu(dense(x, f"{name}.gate")) * dense(x, f"{name}.up"), f"{name}.down")

    def rotated(x):
        half = model.head_dim // 2
        angles = torch.arange(x.shape[2])[:, None] * 1e4 ** -(torch.arange(half).double() / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    x = f.embedding(tokens, w["embedding.weight"])
    for layer in (f"layers.{number}" for number in range(model.layers)):
        h = norm(x, f"{layer}.attention_norm")
        q, k, v = (
            dense(h, f"{layer}.attention.{name}")
            .unflatten(-1, (-1, model.head_dim))
            .transpose(1, 2)
            for name in "qkv"
        )
        h = f.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + dense(h.transpose(1, 2).flatten(2), f"{layer}.attention.output")
        h = norm(x, f"{layer}.mlp_norm")
        if not model.experts:
            x = x + mlp(h, f"{layer}.mlp")
            continue
        top, chosen = dense(h, f"{layer}.mlp.router").softmax(-1).topk(model.top_k)
        for expert in range(model.experts):
            gate = (top * (chosen == expert)).sum(-1, True) / top.sum(-1, True)
            x = x + gate * mlp(h, f"{layer}.mlp.experts.{expert}")
    return dense(norm(x, "norm"), "head")


@pytest.mark.parametrize("variant", ["llama", "mixtral"])
def test_pipelined_transformer_against_autograd(variant):
    torch = pytest.importorskip("torch")
    net, batch = transformer(variant, tp=2).place([3, 1]), ragged_batch(4)
    cell = nn.value_and_grad(nn.PipelineCell(per_token(net), 4))
    loss, _ = cell(*batch)
    weights = {p.name: torch.tensor(p.asnumpy(), requires_grad=True) for p in net.get_parameters()}
    tokens, labels = map(torch.tensor, batch)
    logits = torch_llama(torch, net.model, weights, tokens)
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-13)
    reference = {name: weight.grad.numpy() for name, weight in weights.items()}
    assert largest_error(cell.execution.gradients, reference) < 1e-12
