"""Mixed precision, clipping, sharding and the context's keys, as the devices really run them."""

import math
from collections import Counter

import numpy as np
import pytest

from pipesim import nn
from pipesim.graph.tasks import Kind
from pipesim.runtime.devices import Device
from pipesim.runtime.messages.transport import InProcessTransport
from pipesim.runtime.precision import bfloat16
from tests.nn.stacks import context, largest_error, per_token, ragged_batch, transformer, unsplit

SMALL = {"layers": 2}
BATCH = ragged_batch(8)


def step_of(net, optimizer=nn.SGD, **options):
    piped = nn.PipelineCell(per_token(net.place([1, 1])), 2)
    return nn.TrainOneStepCell(piped, optimizer(net.trainable_params()), **options)


def bytes_moved(execution, device=(0, 0, 0)):
    moved = Counter()
    for entry in execution.reports[Device(*device)].traffic:
        moved[entry.purpose, entry.operation] += entry.size_bytes
    return moved


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_adam_on_shards_follows_one_device(zero):
    tied = SMALL | {"tied_embeddings": True}
    net, plain = transformer(changes=tied, tp=2), transformer(changes=tied)
    step = step_of(net, nn.Adam, context=context(8, zero))
    alone = nn.TrainOneStepCell(per_token(plain), nn.Adam(plain.trainable_params()))
    for _ in range(3):
        assert step(*BATCH) == pytest.approx(alone(*BATCH), rel=1e-11)
    assert largest_error(step.state_dict(), alone.state_dict()) < 1e-9


def test_each_level_shards_more_and_moves_more():
    moved, weights = {}, {}
    for zero in range(4):
        step = step_of(transformer(changes=SMALL), nn.Adam, context=context(4, zero))
        step(*BATCH)
        moved[zero], weights[zero] = bytes_moved(step.execution), step.device_weights[Device()]
    size = sum(weight.master.nbytes for weight in weights[0].values())
    scatter, gather = ("reduce", "reduce_scatter"), ("gather", "all_gather")
    assert moved[0]["reduce", "all_reduce"] == size
    assert [moved[zero][scatter] / size for zero in range(4)] == [0, 1, 2, 2]
    assert [moved[zero][gather] / size for zero in range(4)] == [0, 1, 1, 4]
    assert sum(w.state["moment1"].nbytes for w in weights[1].values()) == size / 2
    assert all(weight.working is None for weight in weights[3].values())


def test_threshold_and_shard_group():
    net = transformer(changes=SMALL)
    step = step_of(net, context=context(8, zero=1, group=2, threshold=1))
    weights = step.device_weights
    sharded = {name for name, weight in weights[Device()].items() if weight.sharded}
    assert sharded == {n for n in weights[Device()] if net.parameters_dict()[n].size * 8 >= 1024}
    starts = [
        weights[Device(0, replica)]["embedding.weight"].owned[0].start for replica in range(4)
    ]
    assert starts == [0, 8, 0, 8]


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ({}, [10]),
        ({"all_reduce_fusion_config": [1, 3]}, [6, 2, 2]),
        ({"comm_fusion": {"openstate": False}}, [1] * 10),
        ({"comm_fusion": {"allreduce": {"mode": "size", "config": 2**-8}}}, [6, 4]),
    ],
)
def test_each_bucket_is_one_task_and_one_message(keys, counts):
    step = step_of(transformer(changes=SMALL), context=context(4, **keys))
    step(*BATCH)
    assert [len(bucket) for bucket in step.runner.plan.buckets[0]] == counts
    sent = [t for t in step.execution.reports[Device()].traffic if t.purpose == "reduce"]
    assert [(t.task.kind, t.task.index) for t in sent] == [
        (Kind.REDUCE, n) for n in range(len(counts))
    ]


def test_parameters_can_name_their_bucket():
    parameters = [nn.Parameter(np.zeros(1), name) for name in "abc"]
    sizes = dict.fromkeys("abc", 2**30)
    assert nn.DistributedGradReducer(parameters, fusion_type=2).buckets(sizes, context()) == [
        ("c", "b", "a")
    ]
    parameters[1].comm_fusion = 1
    assert nn.DistributedGradReducer(parameters).buckets(sizes, context()) == [("c", "a"), ("b",)]


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 0.02), ("bf16", 0.15)])
def test_half_precision_keeps_float32_masters_and_halves_the_transfers(dtype, tolerance):
    full, half = (step_of(transformer(changes=SMALL, dtype="fp32")) for _ in range(2))
    half.network.to_float(dtype)
    full(*BATCH), half(*BATCH)
    assert 1e-5 < largest_error(half.execution.gradients, full.execution.gradients) < tolerance
    weight = half.device_weights[Device()]["embedding.weight"]
    assert (weight.master.dtype, weight.data.itemsize) == (np.float32, 2)
    for device, purpose in (((0, 0, 0), "activation"), ((1, 0, 0), "gradient")):
        sizes = [bytes_moved(step.execution, device)[purpose, "send"] for step in (half, full)]
        assert 2 * sizes[0] == sizes[1] > 0


def test_updates_too_small_for_a_half_add_up_in_the_master():
    layer = nn.Dense(1, 1, np.ones((1, 1), bfloat16), has_bias=False)
    step = nn.TrainOneStepCell(layer, nn.SGD(layer.trainable_params(), 2**-12))
    for _ in range(32):
        step(np.ones((1, 1), bfloat16))
    assert layer.weight.asnumpy().dtype == bfloat16
    assert float(layer.weight) == 1 - 2**-7


@pytest.mark.parametrize(
    ("keys", "reduce_itemsize", "tensor_itemsize"),
    [
        ({}, 4, 2),
        ({"gradient_fp32_sync": False}, 2, 2),
        ({"gradient_fp32_sync": False, "force_fp32_communication": True}, 4, 4),
    ],
)
def test_precision_on_the_wire(keys, reduce_itemsize, tensor_itemsize):
    sizes = {}

    class Watching(InProcessTransport):
        def collective(self, call, arrays):
            if call.group[0].rank == 0:
                sizes.setdefault(call.purpose, set()).add(arrays[0].itemsize)
            return super().collective(call, arrays)

    net = transformer(changes=SMALL, dtype="fp32", tp=2).to_float("fp16")
    keys = context(8, parallel_mode="semi_auto_parallel", **keys)
    step_of(net, context=keys, gradient_dtype="fp16", transport=Watching())(*BATCH)
    assert (sizes["reduce"], sizes["tensor"]) == ({reduce_itemsize}, {tensor_itemsize})


def test_a_loss_scale_rescues_gradients_that_underflow():
    def moved_by(scale):
        layer = nn.Dense(1, 1, "zeros", has_bias=False).to_float("fp16")
        cell = nn.WithLossCell(layer, nn.MSELoss())
        optimizer = nn.SGD(layer.trainable_params(), 1.0)
        nn.TrainOneStepWithLossScaleCell(cell, optimizer, np.float32(scale))([[1.0]], [[2.0**-30]])
        return float(layer.weight)

    assert (moved_by(1), moved_by(2**20)) == (0, 2**-29)


@pytest.mark.parametrize("zero", [0, 3])
def test_an_overflow_on_one_device_makes_all_skip_the_step(zero):
    class Faulty(InProcessTransport):
        is_broken = True

        def receive(self, source, target, tag):
            array = super().receive(source, target, tag)
            is_hit = self.is_broken and (target, tag.purpose) == (Device(0, 1), "gradient")
            return array * np.inf if is_hit else array

    net, transport = transformer(changes=SMALL).place([1, 1]), Faulty()
    step = nn.TrainOneStepWithLossScaleCell(
        nn.PipelineCell(per_token(net), 2),
        nn.Adam(net.trainable_params()),
        nn.DynamicLossScaleUpdateCell(8, 2, 100),
        context=context(4, zero),
        transport=transport,
    )
    before = step.state_dict()
    assert step(*BATCH)[1:] == (True, 4)
    assert math.isfinite(step.execution.local_norms[1])  # that rank saw nothing wrong itself
    assert all(report.overflow for report in step.execution.reports.values())
    np.testing.assert_equal(step.state_dict(), before)
    transport.is_broken = False
    assert step(*BATCH)[1:] == (False, 4)
    assert (
        largest_error(step.execution.gradients, unsplit(transformer(changes=SMALL), *BATCH)[1])
        < 1e-12
    )


def test_the_norm_counts_every_element_once():
    tied = SMALL | {"tied_embeddings": True}
    step = step_of(
        transformer(changes=tied, tp=2), context=context(16, 1, 2, 1), clip_norm=math.inf
    )
    step(*BATCH)
    squares = [0.0, 0.0]
    for name, gradient in unsplit(transformer(changes=tied), *BATCH)[1].items():
        squares[name.startswith(("layers.1", "norm"))] += np.sum(gradient**2)
    assert step.execution.local_norms == pytest.approx(np.sqrt(squares), rel=1e-12)
    assert step.execution.norm == pytest.approx(math.sqrt(sum(squares)), rel=1e-12)


def rows_net(**options):
    """Its output, and its weight's gradient, is the sum of the rows that it sees."""
    layer = nn.Dense(1, 1, nn.Parameter(np.ones((1, 1)), **options), has_bias=False)
    return layer, 2.0 ** np.arange(4)[:, None]


@pytest.mark.parametrize(
    ("keys", "seen"),
    [
        ({}, 1 + 2),
        ({"global_rank": 1}, 4 + 8),
        ({"full_batch": True}, 1 + 4),
        ({"dataset_strategy": "full_batch", "global_rank": 1}, 2 + 8),
        ({"dataset_strategy": ((2, 1),)}, 1 + 2),
    ],
)
def test_which_rows_a_replica_gets(keys, seen):
    layer, x = rows_net()
    cell = nn.value_and_grad(nn.GradAccumulationCell(layer, 2), context=context(2, **keys))
    assert [value.item() for value in (cell(x)[0], cell.execution.gradients["weight"])] == [
        seen,
        15,
    ]


def test_a_layerwise_parameter_is_neither_summed_nor_scaled():
    layer, x = rows_net(layerwise_parallel=True)
    keys = context(2, gradients_mean=True)
    step = nn.TrainOneStepCell(layer, nn.SGD(layer.trainable_params(), 1.0), context=keys)
    step(x)
    assert [weights["weight"].master.item() for weights in step.device_weights.values()] == [
        1 - 3,
        1 - 12,
    ]


@pytest.mark.parametrize(("broadcast", "second_loss"), [(False, 5 * 12), (True, 12)])
def test_parameter_broadcast_starts_all_replicas_from_the_first(broadcast, second_loss):
    layer, x = rows_net()
    keys = context(2, parameter_broadcast=broadcast, global_rank=1)
    step = nn.TrainOneStepCell(layer, nn.SGD(layer.trainable_params()), context=keys)
    step.device_weights[Device(0, 1)]["weight"].store(np.array([[5.0]]))
    assert step(x).sum() == second_loss


@pytest.mark.parametrize("broadcast", [False, True])
def test_pipeline_result_broadcast(broadcast):
    net = transformer(changes=SMALL, tp=2).place([1, 1])
    piped = nn.PipelineCell(net, 1, schedule="1f1b")
    parallel = nn.AutoParallel(piped)
    parallel.pipeline(stages=2, output_broadcast=broadcast)
    np.testing.assert_allclose(parallel(BATCH[0]), net(BATCH[0]), atol=1e-13)
    assert (piped.execution.reports[Device()].loss is not None) == broadcast


def test_reducers_in_a_step_and_in_a_loop_of_ones_own():
    layer, x = rows_net()
    cell, parameters = nn.GradAccumulationCell(layer, 2), layer.trainable_params()
    step = nn.TrainOneStepCell(cell, nn.SGD(parameters, 0.0), return_grad=True, context=context(2))
    step.grad_reducer = nn.DistributedGradReducer(parameters, mean=True, degree=5)
    assert step(x)[1]["weight"].item() == 3
    step.grad_reducer = reducer = nn.PipelineGradReducer(parameters, scale_sense=2.0)
    assert step(x)[1]["weight"].item() == 7.5
    differentiate = nn.value_and_grad(cell, None, parameters)
    differentiate(x)
    assert reducer(differentiate(x)[1])[0].item() == 15  # two calls, added up and halved
    assert reducer(differentiate(x)[1])[0].item() == 7.5


def test_what_the_user_changes_between_steps_reaches_the_devices():
    net, plain = transformer(changes=SMALL), transformer(changes=SMALL)
    step = step_of(net, nn.Adam, context=context(4, zero=1))
    alone = nn.TrainOneStepCell(per_token(plain), nn.Adam(plain.trainable_params()))
    for cell, network in ((step, net), (alone, plain)):
        cell(*BATCH)
        network.head.weight.set_data(2 * network.head.weight.asnumpy())
        cell.optimizer([np.ones(p.shape) for p in cell.weights])
    other = step_of(net, lambda _: step.optimizer, context=context(4, zero=3))
    for cell in (step, other, step):
        assert cell(*BATCH) == pytest.approx(alone(*BATCH), rel=1e-10)
    resumed = step_of(transformer(changes=SMALL, tp=2, seed=1), nn.Adam)
    resumed.load_state_dict(step.state_dict())
    np.testing.assert_equal(resumed.state_dict(), step.state_dict())


def test_frozen_parameters_stay_and_a_failed_step_leaves_nothing_behind():
    net = transformer(changes=SMALL)
    net.embedding.weight.requires_grad = False
    step, before = step_of(net, context=context(4, zero=2)), net.embedding.weight.asnumpy()
    labels = BATCH[1].copy()
    labels[-1, 0] = 99
    with pytest.raises(ValueError, match="label 99"):
        step(BATCH[0], labels)
    step(*BATCH)
    expected = unsplit(transformer(changes=SMALL), *BATCH)[1]
    del expected["embedding.weight"]
    assert largest_error(step.execution.gradients, expected) < 1e-12
    np.testing.assert_equal(net.embedding.weight.asnumpy(), before)
