"""The parallel form of each recurrent layer against its recurrence, one token at a time."""

import numpy as np
import pytest

from pipesim import nn

X = np.random.default_rng(0).normal(size=(1, 6, 8))


def mixer(symbol, **keys):
    net = nn.Transformer(
        {"hidden": 8, "heads": 2, "vocab": 16, "layer_pattern": symbol} | keys, dtype=np.float64
    )
    assert sum(np.prod(p.shape) for p in net.get_parameters()) == net.model.parameters
    cell = net.layers[0].mixer
    inputs = [np.asarray(projection(X))[0] for projection in cell.inputs]
    return (
        cell,
        inputs,
        {name: np.asarray(getattr(cell.core, name).asnumpy()) for name in cell.core.names},
    )


def silu(x):
    return x / (1 + np.exp(-x))


def convolved(x, taps):
    return np.array(
        [np.convolve(column, own[::-1])[:6] for column, own in zip(x.T, taps, strict=True)]
    ).T


def normed(x, reduce=np.mean):
    return x / np.sqrt(reduce(x * x, -1, keepdims=True) + 1e-2)


def test_mamba():
    cell, (gate, x, b, c, step), w = mixer(
        "M", mamba={"heads": 2, "head_dim": 4, "state": 3, "groups": 1}
    )
    x, b, c = (
        silu(convolved(a, w[f"{n}_taps"]) + w[f"{n}_bias"])
        for n, a in zip("xbc", (x, b, c), strict=True)
    )
    state, outputs = np.zeros((2, 4, 3)), []
    for t, heads in enumerate(x.reshape(6, 2, 4)):
        size = np.logaddexp(0, step[t] + w["step_bias"])[:, None, None]
        state = (
            np.exp(-size * np.exp(w["log_rate"])[:, None, None]) * state
            + size * heads[..., None] * b[t]
        )
        outputs.append((state @ c[t] + w["skip"][:, None] * heads).ravel())
    expected = normed(np.array(outputs) * silu(gate)) * w["gamma"]
    np.testing.assert_allclose(cell(X)[0], cell.output(expected), atol=1e-12)


@pytest.mark.parametrize("by_channel", [False, True])
def test_the_gated_delta_rule(by_channel):
    keys = {
        "key_heads": 1,
        "key_dim": 3,
        "value_heads": 2,
        "value_dim": 4,
        "channel_decay": by_channel,
    }
    cell, (q, k, v, beta, rate, gate), w = mixer("G", delta_net=keys)
    q, k, v = (silu(convolved(a, w[f"{n}_taps"])) for n, a in zip("qkv", (q, k, v), strict=True))
    q, k, state, outputs = normed(q, np.sum), normed(k, np.sum), np.zeros((2, 4, 3)), []
    for t, values in enumerate(v.reshape(6, 2, 4)):
        rates = np.logaddexp(0, rate[t] + w["rate_bias"]).reshape(2, 1, -1)
        state = state * np.exp(-rates * np.exp(w["log_rate"])[:, None, None])
        state = (
            state + ((values - state @ k[t]) / (1 + np.exp(-beta[t]))[:, None])[..., None] * k[t]
        )
        outputs.append((normed(state @ q[t] / 3**0.5) * w["gamma"]).ravel())
    np.testing.assert_allclose(cell(X)[0], cell.output(np.array(outputs) * silu(gate)), atol=1e-12)


def test_the_gated_short_convolution():
    cell, (before, after, x), w = mixer("C")
    np.testing.assert_allclose(
        cell(X)[0], cell.output(after * convolved(before * x, w["x_taps"])), atol=1e-12
    )
