"""The wrappers, step cells and reducers against MindSpore's recorded results."""

import numpy as np
import pytest

from pipesim import nn
from tests.nn.goldens import GOLDENS, assert_close, assert_same_outcome, cases
from tests.nn.stacks import context

FIXTURES = GOLDENS["fixtures"]
X, Y = np.float32(FIXTURES["x"]), np.float32(FIXTURES["y"])
LABELS = np.int32(FIXTURES["labels"])


class Net(nn.Cell):
    """Written as for MindSpore."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = map(self.dense, ("fc1", "fc2", "fc3"))
        self.tanh, self.relu = nn.Tanh(), nn.ReLU()

    @staticmethod
    def dense(name):
        weight, bias = (np.float32(FIXTURES["weights"][f"{name}.{k}"]) for k in ("weight", "bias"))
        return nn.Dense(*weight.shape[::-1], weight_init=weight, bias_init=bias)

    def construct(self, x):
        return self.fc3(self.relu(self.fc2(self.tanh(self.fc1(x)))))


def wrapper(name):
    return getattr(nn, name.split(".")[-1])


def assert_weights(net, expected):
    assert list(net.parameters_dict()) == list(expected)
    for name, parameter in net.parameters_dict().items():
        assert parameter.asnumpy().dtype == np.float32
        assert_close(parameter.asnumpy(), expected[name])


@pytest.mark.parametrize("staged", [False, True])
@cases("train_one_step/", "micro/", "graph_mode/", "data_parallel/")
def test_step(case, staged):
    given, expected, net = case["inputs"], case["expected"], Net()
    loss_type, labels = (nn.MSELoss, Y) if given["loss"] == "mse" else (nn.CrossEntropyLoss, LABELS)
    cell = nn.WithLossCell(net, loss_type(reduction=given.get("reduction", "mean")))
    for name, count in given.get("wrappers", ()):
        cell = wrapper(name)(cell, count)
    if staged:  # which MindSpore cannot run on a CPU, but which must not change a number
        net.fc2.pipeline_stage = 1
        if not isinstance(cell, nn.PipelineCell):
            cell = nn.PipelineCell(cell, 1)
        cell.schedule = "1f1b"
    devices = given.get("ranks", 1) * (1 + staged)
    keys = context(devices, gradients_mean=given.get("gradients_mean", False))
    optimizer = nn.SGD(net.trainable_params(), learning_rate=0.1)
    step = nn.TrainOneStepCell(cell, optimizer, given.get("sens"), True, context=keys)

    loss, gradients = step(X, labels)

    assert_close(loss, expected["loss"])
    assert list(gradients) == list(expected["grads"])
    for name, gradient in gradients.items():
        assert gradient.dtype == np.float32
        assert_close(gradient, expected["grads"][name])
    assert_weights(net, expected["weights_after"])


@cases("forward/")
def test_outputs_without_a_loss_are_summed(case):
    given = case["inputs"]
    cell = wrapper(given["wrapper"])(Net(), given["n"]) if given else Net()
    assert_close(cell(X), case["expected"]["output"])


@cases("micro_batch/slices")
def test_micro_batches_are_contiguous_blocks(case):
    seen = []

    class Watch(nn.Cell):
        is_loss = True

        def forward(self, x, labels):
            seen.append([x.tolist(), labels.tolist()])
            return x.sum(), None

    nn.GradAccumulationCell(Watch(), case["inputs"]["micro_size"])(X, LABELS)
    assert seen == case["expected"]


@cases("micro_batch/labels_not_divisible")
def test_every_input_must_divide(case):
    cell = nn.PipelineCell(nn.WithLossCell(Net(), nn.MSELoss()), case["inputs"]["micro_size"])
    with pytest.raises(ValueError, match="input 1 has 6 rows"):
        cell(X, Y[: case["inputs"]["rows"][1]])


@cases("stage_config/")
def test_only_the_named_cell_gets_a_stage(case):
    net = Net()
    nn.PipelineCell(nn.WithLossCell(net, nn.MSELoss()), 2, case["inputs"]["stage_config"])
    stages = {name: getattr(net, name).pipeline_stage for name in case["expected"]}
    assert stages == case["expected"]


# Without a sharded optimizer, MindSpore on a CPU never fills its buffers; pipesim always does.
@cases(*(f"grad_accu_step/sens={sens}/opt_shard=True" for sens in (None, 1.0, 0.5)))
def test_accumulating_step(case):
    net, given = Net(), case["inputs"]
    cell = nn.GradAccumulationCell(nn.WithLossCell(net, nn.MSELoss()), given["micro_size"])
    step = nn.TrainGradAccuStepCell(cell, nn.SGD(net.trainable_params(), 0.1), given["sens"])
    assert_close(step(X, Y), case["expected"]["loss"])
    assert_weights(net, case["expected"]["weights_after"])
    (weights,) = step.device_weights.values()
    assert not any(weight.has_sum or weight.gradient is not None for weight in weights.values())


@cases("loss_scale_step/")
def test_loss_scale_step(case):
    net, given = Net(), case["inputs"]
    scale = given["scale"]
    sense = {
        "dynamic": nn.DynamicLossScaleUpdateCell(scale, 2, given["scale_window"]),
        "fixed": nn.FixedLossScaleUpdateCell(scale),
        "tensor": np.float32(scale),
    }[given["scale_sense"]]
    optimizer = nn.Momentum(net.trainable_params(), **given["hyper"])
    step = nn.TrainOneStepWithLossScaleCell(nn.WithLossCell(net, nn.MSELoss()), optimizer, sense)
    for is_inf, expected in zip(given["y00_is_inf"], case["expected"]["steps"], strict=True):
        y = Y.copy()
        y[0, 0] = np.inf if is_inf else y[0, 0]
        loss, overflow, returned_scale = step(X, y)
        assert_close(loss, expected["loss"])
        assert overflow == expected["overflow"]
        assert returned_scale == expected["returned_scale"]
        assert step.scale_sense.asnumpy() == expected["scale_after"]
        assert optimizer.global_step == expected["global_step"]
        assert_close(net.fc3.bias.asnumpy(), expected["fc3.bias"])


@cases("distributed_grad_reducer/")
def test_distributed_reducer(case):
    given = case["inputs"]
    grads = [[np.float32(gradient) for gradient in own] for own in given["grads_by_rank"]]
    parameters = [
        nn.Parameter(gradient, f"p{number}", layerwise_parallel=layerwise)
        for number, (gradient, layerwise) in enumerate(
            zip(grads[0], given["layerwise_parallel"], strict=True)
        )
    ]
    first, second = nn.DistributedGradReducer(parameters, given["mean"], given["degree"])(grads)
    assert [gradient.tolist() for gradient in first] == case["expected"]["rank0"]
    assert [second[0].tolist(), second[1].tolist()] == [first[0].tolist(), [30.0]]


@cases("pipeline_grad_reducer/nn/", "pipeline_grad_reducer/parallel.nn/opt_shard=True")
def test_pipeline_reducer(case):
    given, expected = case["inputs"], case["expected"]
    parameter = nn.Parameter(np.zeros(2, np.float32), "w")
    reducer = nn.PipelineGradReducer([parameter], given["scale_sense"], given["opt_shard"])
    (buffer,) = reducer.accu_grads
    buffer.set_data(np.float32(given["accu_grads_preload"]))
    assert_close(reducer([np.float32(given["grads"])])[0], expected["returned"])
    assert buffer.name == "accu_grads.w"
    assert buffer.asnumpy().tolist() == [0, 0]  # where MindSpore turns an inf into a NaN


@cases(
    *("error/nn.PipelineCell", "error/Pipeline(", "error/GradAccumulationCell"),
    *("error/nn.MicroBatchInterleaved", "error/nn.TrainOneStep", "error/nn.DistributedGrad"),
)
def test_exception_types(case):
    net = Net()
    assert_same_outcome(
        case,
        nn=nn,
        Pipeline=nn.Pipeline,
        GradAccumulationCell=nn.GradAccumulationCell,
        Tensor=np.float32,
        net=net,
        loss_net=nn.WithLossCell(net, nn.MSELoss()),
        params=net.trainable_params(),
        opt=nn.SGD(net.trainable_params()),
        x=X,
        y=Y,
    )
