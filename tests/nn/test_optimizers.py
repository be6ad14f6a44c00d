import numpy as np
import pytest

from pipesim import nn
from tests.nn.goldens import GOLDENS, assert_close, assert_same_outcome, cases

FIXTURES = GOLDENS["fixtures"]
X, Y = (np.array(FIXTURES[name], np.float32) for name in "xy")


def mlp():
    def dense(name):
        weight, bias = (np.float32(FIXTURES["weights"][f"{name}.{p}"]) for p in ("weight", "bias"))
        return nn.Dense(*weight.shape[::-1], weight_init=weight, bias_init=bias)

    cells = {"fc1": dense("fc1"), "tanh": nn.Tanh(), "fc2": dense("fc2"), "relu": nn.ReLU()}
    return nn.SequentialCell(cells | {"fc3": dense("fc3")})


def one(name="w"):
    return nn.Parameter(np.ones(1), name)


@cases("optimizer/")
@pytest.mark.parametrize("by_hand", [False, True])
def test_three_steps_are_mindspores(case, by_hand):
    given, net = case["inputs"], mlp()
    hyper = {k: v for k, v in given["hyper"].items() if k != "use_nesterov"}  # its CPU ignores that
    optimizer = getattr(nn, given["optimizer"])(net.trainable_params(), **hyper)
    with_loss = nn.WithLossCell(net, nn.MSELoss())
    step = nn.TrainOneStepCell(with_loss, optimizer, given["sens"])
    step = nn.value_and_grad(with_loss) if by_hand else step
    for expected in case["expected"]["losses"]:
        loss = step(X, Y)
        if by_hand:
            loss, gradients = loss
            optimizer([gradient * (given["sens"] or 1) for gradient in gradients])
        assert_close(loss, expected)
    for parameter in net.trainable_params():
        assert_close(parameter.asnumpy(), case["expected"]["weights_after"][parameter.name])


@cases("decay_filter/")
def test_decay_skips_norms(case):
    parameters = [one(name) for name in case["expected"]]
    kind = getattr(nn, case["inputs"]["optimizer"])
    kind(parameters, learning_rate=0.5, weight_decay=0.5)([np.zeros(1)] * 4)
    assert {p.name: p.asnumpy().tolist() for p in parameters} == case["expected"]


@cases("error/nn.SGD(", "error/nn.Momentum(", "error/nn.Adam")
def test_errors_are_mindspores(case):
    assert_same_outcome(case, nn=nn, net=mlp())


def test_momentum_honours_nesterov():
    weight = one()
    optimizer = nn.Momentum([weight], 0.1, 0.5, use_nesterov=True)
    optimizer([np.ones(1)])
    optimizer([np.ones(1)])
    assert float(weight) == pytest.approx(1 - 0.1 * 1.5 - 0.1 * 1.75)


def test_groups_have_their_own_rate_and_decay():
    gamma, weight = one("gamma"), one()
    groups = [{"params": [gamma], "weight_decay": 1.0}, {"params": [weight], "lr": [0.5, 0.25]}]
    optimizer = nn.SGD(groups, learning_rate=lambda step: 0.1 * (step + 1))
    for _ in range(2):
        optimizer([np.zeros(1), np.ones(1)])
    assert (float(gamma), float(weight)) == pytest.approx((0.9 * 0.8, 0.25))
    with pytest.raises(ValueError, match="lists 2 steps"):
        optimizer([np.zeros(1), np.ones(1)])
    assert float(gamma) == pytest.approx(0.9 * 0.8)


def test_the_learning_rate_can_be_read_and_changed_between_steps():
    layer = nn.Dense(1, 1, np.ones((1, 1)), has_bias=False)
    optimizer = nn.SGD(layer.trainable_params(), 0.5)
    step = nn.TrainOneStepCell(layer, optimizer)
    step([[1.0]])
    optimizer.learning_rate.set_data(0.25)
    step([[1.0]])
    optimizer.learning_rate = [0, 0, 0.125]
    assert optimizer.get_lr().asnumpy() == 0.125
    step([[1.0]])
    assert float(layer.weight) == 1 - 0.5 - 0.25 - 0.125
    assert nn.SGD([{"params": [one()], "lr": 0.3}, {"params": [one("b")]}]).get_lr() == (0.3, 0.1)
