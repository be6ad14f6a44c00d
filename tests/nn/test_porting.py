"""Programs written as MindSpore's documentation writes them."""

import copy
import pickle

import numpy as np
import pytest

from pipesim import nn

X, Y = np.random.default_rng(0).normal(size=(2, 8, 3)).astype(np.float32)


def mlp():
    return nn.SequentialCell({"fc1": nn.Dense(3, 4), "act": nn.Tanh(), "fc2": nn.Dense(4, 3)})


def with_loss(net):
    return nn.WithLossCell(net, nn.MSELoss())


class Holder(nn.Cell):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def construct(self, x):
        return self.net(x)


def test_the_pipeline_tutorial():
    class Network(nn.Cell):
        def __init__(self):
            super().__init__()
            self.flatten = nn.Flatten()
            self.layer1 = nn.Dense(6, 4, "HeUniform", "zero", True, "relu", np.float64)
            self.layer2 = nn.Dense(4, 3, weight_init="xavieruniform", dtype=np.float64)

        def construct(self, x):
            return self.layer2(self.layer1(self.flatten(x)))

    data, label = np.stack([X, Y], axis=1), np.arange(8) % 3
    net, loss_fn = Network(), nn.CrossEntropyLoss()
    weights = net.set_train().set_grad().trainable_params(recurse=True)
    whole = nn.value_and_grad(lambda x, y: loss_fn(net(x), y), None, weights, has_aux=False)
    expected = whole(data, label)[1]

    piped = nn.AutoParallel(nn.Pipeline(nn.WithLossCell(net, loss_fn), 4, {"_backbone.layer2": 1}))
    piped.pipeline(stages=2)
    piped.full_batch = True
    reducer = nn.PipelineGradReducer(piped.set_train().trainable_params(), scale_sense=4)
    grad_fn = nn.value_and_grad(lambda *inputs: piped(*inputs), None, weights)
    for gradient, reference in zip(reducer(grad_fn(data, label)[1]), expected, strict=True):
        np.testing.assert_allclose(gradient, reference, atol=1e-14)
    assert (grad_fn.stack.grid.pp, grad_fn.stack.context.full_batch) == (2, True)


def test_cells_added_later_are_named_by_their_whole_path():
    outer = Holder(nn.CellList())
    outer.other = nn.SequentialCell()
    outer.net.append(nn.Dense(3, 3, has_bias=False))
    outer.other.extend([nn.Dense(3, 3, has_bias=False)])
    assert list(outer.parameters_dict()) == ["net.0.weight", "other.0.weight"]
    model = nn.Transformer({"layers": 2, "hidden": 8, "heads": 2, "vocab": 8})
    model.layers[1].mlp = nn.Dense(8, 8)
    assert model.layers[1].mlp.weight.name == "layers.1.mlp.weight"


@pytest.mark.parametrize("renamed_at", [0, 1])
def test_an_outer_cell_may_rename_parameters_that_are_in_training(renamed_at):
    nets = [mlp(), mlp()]
    steps = [nn.TrainOneStepCell(with_loss(n), nn.Adam(n.trainable_params(), 0.1)) for n in nets]
    assert steps[0].evaluate(X, Y) == steps[1].evaluate(X, Y)
    for number in range(3):
        if number == renamed_at:
            Holder(nets[0])
        assert steps[0](X, Y) == steps[1](X, Y)
    assert "moment1.net.fc1.weight" in steps[0].state_dict()


def test_a_slice_shares_its_cells_and_their_names():
    net = mlp()
    assert np.array_equal(net[2](net[:2](X)), net(X))
    assert [p.name for p in net[1:].trainable_params()] == ["fc2.weight", "fc2.bias"]


def test_arithmetic_in_construct_can_be_evaluated_inside_other_cells():
    class Doubling(nn.Cell):
        def construct(self, x):
            return x + x

    loss = with_loss(nn.SequentialCell(Doubling()))(data=X, label=Y)
    assert loss == pytest.approx(np.mean((2 * X - Y) ** 2))


def test_arguments_have_mindspores_positions():
    weight = nn.Parameter(np.ones(1), "w")
    nn.Adam([weight], 0.5, 0.9, 0.999, 1e-8, False, False, 0.1)([np.zeros(1)])
    assert float(weight) == pytest.approx(0.5, abs=1e-4)  # only the decay has moved it
    assert nn.LayerNorm([2], -1, -1, "zeros", "ones")(X[:, :2]).tolist() == [[1, 1]] * 8
    assert nn.Embedding(4, 2, False, "ones")(np.array([3])).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    "call",
    [
        lambda: nn.Adam(mlp().trainable_params(), use_amsgrad=True),
        lambda: nn.LayerNorm([2], begin_norm_axis=1),
        lambda: nn.Embedding(4, 2, padding_idx=0),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(call):
    with pytest.raises(ValueError, match="not supported"):
        call()


def test_order_params_orders_the_gradients():
    weights = mlp().trainable_params()
    groups = [{"params": weights[2:], "lr": 0.5}, {"params": weights[:2]}]
    assert list(nn.SGD([*groups, {"order_params": weights}]).parameters) == weights
    with pytest.raises(ValueError, match="order_params"):
        nn.SGD([*groups, {"order_params": weights[1:]}])


def test_a_reducer_takes_parameters_without_names():
    reducer = nn.DistributedGradReducer([nn.Parameter(np.ones(1)) for _ in range(2)], mean=True)
    replicas = [[np.array([1.0]), np.array([2.0])], [np.array([3.0]), np.array([6.0])]]
    assert np.array(reducer(replicas)).tolist() == [[[2], [4]]] * 2


def test_update_cells_take_a_parameter():
    scale = nn.Parameter(np.float32(8), "scale")
    assert nn.DynamicLossScaleUpdateCell(8, 2, 100)(scale, np.True_) is True
    assert float(scale) == 4
    assert nn.FixedLossScaleUpdateCell(8)(np.float32(8), np.False_) is False


def test_integers_neither_widen_nor_round_a_result():
    assert nn.Tanh()(np.int16([1])) == pytest.approx(np.tanh(1))
    assert nn.MSELoss()(X, Y.astype(int)).dtype == np.float32


def test_slips_that_would_give_a_wrong_result_are_refused():
    with pytest.raises(TypeError, match="tuple or list"):
        nn.clip_by_global_norm(X)
    with pytest.raises(ValueError, match="empty"):
        nn.value_and_grad(with_loss(mlp()))(X[:0], Y[:0])
    with pytest.raises(ValueError, match=r"gamma has shape \(1,\)"):
        nn.RMSNorm(1)(X)


def test_a_step_cell_finds_the_parameters_behind_auto_parallel():
    net = mlp()
    step = nn.TrainOneStepCell(nn.AutoParallel(with_loss(net)), nn.SGD(net.trainable_params()))
    assert step.trainable_params() == list(step.weights) == net.trainable_params()


def test_the_network_alone_is_saved_and_loaded_under_a_pipelines_context(tmp_path):
    class Skipping(nn.SequentialCell):
        def construct(self, x):
            return x + self.fc2(self.act(self.fc1(x)))

    net, fresh = mlp(), Skipping(mlp().name_cells())
    net.fc2.bias.set_data(np.arange(3))
    nn.set_auto_parallel_context(device_num=2, pipeline_stages=2)
    try:
        nn.save_checkpoint(net, ckpt_file_name=tmp_path)
        nn.load_checkpoint(tmp_path, fresh)
    finally:
        nn.reset_auto_parallel_context()
    assert np.array_equal(fresh(X), X + net(X))


@pytest.fixture
def set_context():
    yield nn.set_auto_parallel_context
    nn.reset_auto_parallel_context()


@pytest.mark.parametrize(
    ("mode", "gradients_mean", "reducer_arguments", "factor"),
    [
        ("data_parallel", True, (), 1),
        ("data_parallel", True, (True, 2), 1),
        ("data_parallel", False, (True,), 1),
        ("data_parallel", False, (), 2),
        ("semi_auto_parallel", True, None, 1),
        ("semi_auto_parallel", True, (), 1),
    ],
)
def test_a_data_parallel_loop_divides_once(
    set_context, mode, gradients_mean, reducer_arguments, factor
):
    net = mlp()
    expected = nn.value_and_grad(with_loss(net))(X, Y)[1]
    set_context(parallel_mode=mode, device_num=2, gradients_mean=gradients_mean)
    gradients = nn.value_and_grad(with_loss(net))(X, Y)[1]
    if reducer_arguments is not None:
        gradients = nn.DistributedGradReducer(net.trainable_params(), *reducer_arguments)(gradients)
    for gradient, reference in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(gradient, factor * reference, atol=1e-6)


def test_a_second_pipeline_reducer_does_not_starve_the_first():
    net = mlp()
    first, _ = (nn.PipelineGradReducer(net.trainable_params()) for _ in range(2))
    gradients = nn.value_and_grad(with_loss(net))(X, Y)[1]
    np.testing.assert_equal(first(gradients), gradients)


def test_a_layer_that_is_not_used_is_saved_and_resumed_too(tmp_path):
    def step_with_spare(value):
        holder = Holder(mlp())
        holder.spare = nn.Dense(1, 1, value)
        return holder, nn.TrainOneStepCell(with_loss(holder), nn.SGD(holder.net.trainable_params()))

    nn.save_checkpoint(step_with_spare(3)[1], tmp_path)
    holder, step = step_with_spare(0)
    nn.load_checkpoint(tmp_path, step)
    assert float(holder.spare.weight) == 3


def test_what_a_loop_gets_back_has_asnumpy(tmp_path, set_context):
    set_context(parallel_mode=nn.ParallelMode.SEMI_AUTO_PARALLEL)
    net, x, y = mlp(), nn.Tensor(X.tolist()), nn.Tensor(Y, np.float32)
    piped, weights = nn.PipelineCell(with_loss(net), 2), net.trainable_params()
    step = nn.TrainOneStepCell(piped, nn.SGD(weights), return_grad=True)
    scaled = nn.TrainOneStepWithLossScaleCell(piped, nn.SGD(weights), nn.Tensor(8.0))
    nn.save_checkpoint(net, tmp_path)
    (loss, named), (value, gradients) = step(x, y), nn.value_and_grad(piped)(x, y)
    results = [loss, loss / 2, value, named["fc1.bias"], gradients[0], *scaled(x, y)[::2]]
    results += [net(x), net(x).mean(), piped(x, y), step.evaluate(x, y), weights[0].data]
    results += nn.clip_by_global_norm(gradients) + nn.DistributedGradReducer(weights)(gradients)
    results += [*nn.PipelineGradReducer(weights)(gradients), *nn.load_checkpoint(tmp_path).values()]
    assert {(type(r.asnumpy()), r.dtype.name) for r in results} == {(np.ndarray, "float32")}
    assert round(loss / 2, 2) == float(f"{loss / 2:.2f}")


def test_load_param_into_net_lists_what_it_left_out(tmp_path):
    net, other = mlp(), nn.SequentialCell({"fc1": nn.Dense(3, 4, 0, 0), "new": nn.Dense(4, 1)})
    nn.save_checkpoint(net, tmp_path)
    saved = nn.load_checkpoint(tmp_path)
    with pytest.raises(ValueError, match=r"new\.bias: was saved with shape"):
        nn.load_param_into_net(other, saved | {"new.bias": np.ones(2)})
    assert not other.fc1.weight.asnumpy().any()
    left_out = nn.load_param_into_net(other, saved)
    assert list(map(sorted, left_out)) == [["new.bias", "new.weight"], ["fc2.bias", "fc2.weight"]]
    assert np.array_equal(other.fc1(X), net.fc1(X))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda step: pickle.loads(pickle.dumps(step))])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_copy_of_a_step_cell_trains_on_by_itself(clone, steps_before, set_context):
    set_context(device_num=4)
    net = mlp()
    piped = nn.PipelineCell(with_loss(net), 2, {"_backbone.fc2": 1})
    step = nn.TrainOneStepCell(piped, nn.Adam(net.trainable_params(), [0.1, 0.2, 0.3, 0.4]))
    step.grad_reducer = nn.PipelineGradReducer(step.weights, 2.0)
    for _ in range(steps_before):
        step(X, Y)
    other, frozen, output = clone(step), clone(net), net(X)
    losses = [float(step(X, Y)) for _ in range(3)]
    assert [other(X, Y) for _ in range(3)] == losses and len(set(losses)) == 3
    assert np.array_equal(frozen(X), output)


def test_a_cell_in_a_container_can_be_replaced_and_printed():
    net = mlp()[1:]
    net[-1] = nn.Dense(4, 1, has_bias=False)
    assert net(np.ones((2, 4))).shape == (2, 1)
    assert str(net).startswith("SequentialCell(\n  (act): Tanh()\n  (fc2): Dense(\n    (weight)")


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_quick_start_loop_gets_its_logits(set_context, replicas):
    net, loss_fn = mlp(), nn.MSELoss(reduction="sum")

    def forward_fn(data, label):
        hidden = net.fc1(data)
        logits = net[1:](hidden)
        return loss_fn(logits, label), logits, hidden

    expected = nn.value_and_grad(nn.WithLossCell(net, loss_fn))(X, Y)[1]
    set_context(device_num=replicas)
    grad_fn = nn.value_and_grad(forward_fn, None, net.trainable_params(), has_aux=True)
    (loss, logits, hidden), gradients = grad_fn(X, Y)
    assert loss == pytest.approx(np.sum((net(X) - Y)[: 8 // replicas] ** 2))
    pairs = zip((logits, hidden, *gradients), (net(X), net.fc1(X), *expected), strict=True)
    for actual, reference in pairs:
        np.testing.assert_allclose(actual.asnumpy(), reference, atol=1e-5)
    np.testing.assert_equal(nn.value_and_grad(forward_fn, has_aux=True)(X, Y)[1], gradients)
    with pytest.raises(TypeError, match="has_aux=True"):
        nn.value_and_grad(forward_fn)(X, Y)


def test_an_embedding_has_mindspores_parameter_name():
    assert list(nn.SequentialCell(nn.Embedding(4, 2)).parameters_dict()) == ["0.embedding_table"]


def test_a_layer_sees_what_is_set_on_it_between_steps():
    class Gain(nn.Cell):
        gain = 2

        def forward(self, x):
            return x * (self.gain if self.training else 1), None

    layer = Gain()
    cell = nn.value_and_grad(layer)
    assert cell.evaluate([1.0]) == 1
    assert cell.set_train().evaluate([1.0]) == 2
    layer.gain = 3
    assert cell.evaluate([1.0]) == 3


def test_a_gradient_that_would_have_to_leave_a_pipeline_is_refused():
    piped, before = nn.PipelineCell(with_loss(mlp()), 2), nn.Dense(3, 3)
    for differentiated in (
        nn.value_and_grad(piped, 0),
        nn.value_and_grad(lambda x, y: piped(before(x), y), None, before.trainable_params()),
    ):
        with pytest.raises(TypeError, match="PipelineCell gives its inputs no gradient"):
            differentiated(X, Y)


def test_a_cell_has_the_new_parameters_of_a_tuple_whatever_their_names():
    cell = nn.Cell()
    cell.own = nn.ParameterTuple([nn.Parameter(X, name="a"), nn.Parameter(Y)])
    cell.borrowed = nn.ParameterTuple(mlp().trainable_params())
    assert [parameter.name for parameter in cell.trainable_params()] == ["a", "own_1"]


def test_a_step_that_has_recorded_its_network_is_pickled():
    net = nn.SequentialCell(nn.Dense(3, 3), nn.LeakyReLU(), nn.Dense(3, 3))
    step = nn.TrainOneStepCell(with_loss(net), nn.Adam(net.trainable_params(), 0.1))
    step(X, Y)
    twin = pickle.loads(pickle.dumps(step))
    assert [twin(X, Y) for _ in range(2)] == [step(X, Y) for _ in range(2)]


@pytest.mark.parametrize("is_piped", [False, True])
def test_a_step_moves_the_running_mean_once(is_piped):
    norm = nn.BatchNorm1d(3).set_train()
    net = nn.PipelineCell(with_loss(norm), 1) if is_piped else with_loss(norm)
    nn.value_and_grad(lambda x, y: net(x, y) * 1024)(X, Y)
    np.testing.assert_allclose(norm.moving_mean.asnumpy(), 0.1 * X.mean(axis=0), rtol=1e-5)


def test_label_smoothing_says_what_it_does_not_take():
    with pytest.raises(ValueError, match="label_smoothing: does not go with token_mean"):
        nn.CrossEntropyLoss(reduction="token_mean", label_smoothing=0.1)
    with pytest.raises(TypeError, match="takes no mask"):
        nn.CrossEntropyLoss(label_smoothing=0.1)(X, np.zeros(8, int), np.ones(8))


def test_a_subclass_builds_on_the_construct_of_a_layer():
    class Doubled(nn.Dense):
        def construct(self, x):
            return 2 * super().construct(x)

    net = Doubled(3, 3, has_bias=False)
    y = 2 * X @ net.weight.asnumpy().T
    np.testing.assert_allclose(net(X), y, rtol=1e-5)
    _, (gradient,) = nn.value_and_grad(with_loss(net))(X, Y)
    np.testing.assert_allclose(gradient, 4 * (y - Y).T @ X / Y.size, rtol=1e-4)


@pytest.mark.parametrize(
    ("base", "sizes"), [(nn.Dense, (3, 3)), (nn.LayerNorm, ((3,),)), (nn.Tanh, ())]
)
def test_a_subclass_of_a_layer_trains_the_parameters_that_it_adds(base, sizes):
    class Adapted(base):
        def __init__(self):
            super().__init__(*sizes)
            self.gain = nn.Parameter(np.array([0.5, 1, 2]))
            self.adapter = nn.Dense(3, 3, dtype=np.float64)

        def construct(self, x):
            return super().construct(x) * self.gain + self.adapter(x)

    net = nn.SequentialCell({"first": nn.Dense(3, 3, dtype=np.float64), "last": Adapted()})
    stages = {"_backbone.first": 0, "_backbone.last": 1}
    x, y = X.astype(np.float64), Y.astype(np.float64)
    piped = nn.PipelineCell(with_loss(net), 2, stage_config=stages)
    _, gradients = nn.value_and_grad(piped)(x, y)
    for parameter, gradient in zip(net.trainable_params(), gradients, strict=True):
        value, losses = parameter.asnumpy(), []
        for moved in (value + 1e-3, value - 1e-3, value):
            parameter.set_data(moved.astype(value.dtype))
            losses.append(2 * float(((net(x) - y) ** 2).mean()))  # the micro-batches' sum
        assert gradient.sum() == pytest.approx((losses[0] - losses[1]) / 2e-3, rel=1e-2, abs=1e-3)
