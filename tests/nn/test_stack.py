"""How cells become stages, and what is refused."""

import numpy as np
import pytest

from pipesim import nn
from pipesim.nn.parallel.stack import read_stack
from pipesim.schedule.catalog import generate
from pipesim.schedule.shape import Shape
from tests.nn.stacks import context, largest_error

X = np.random.default_rng(0).normal(size=(4, 3))


def dense(inputs=3, outputs=3, *weights):
    return nn.Dense(inputs, outputs, *weights, dtype="fp64")


def staged(labels, micro_size=4, **options):
    net = nn.SequentialCell([dense() for _ in labels])
    config = {str(n): label for n, label in enumerate(labels) if label is not None}
    return nn.PipelineCell(net, micro_size, config, **options)


@pytest.mark.parametrize(
    ("labels", "schedule", "name", "placement", "sizes"),
    [
        ([None, 1, None], None, "1f1b", (0, 1), [1, 2]),
        ([0, 1, 0, 1], None, "interleaved", (0, 1, 0, 1), [1, 1, 1, 1]),
        ([0, 1, 0], None, "interleaved", (0, 1, 0, 1), [1, 1, 1, 0]),
        ([0, 2], "GPipe", "gpipe", (0, 1, 2), [1, 0, 1]),
        ([0, 1, 2, 3], "zb-v", "zb-v", (0, 1, 1, 0), [1, 1, 1, 1]),
        ([0, 1, 1, 0], "zb-v", "zb-v", (0, 1, 1, 0), [1, 2, 0, 1]),
    ],
)
def test_stages_and_their_gradients(labels, schedule, name, placement, sizes):
    piped = staged(labels, schedule=schedule)
    stack = read_stack(piped)
    assert (stack.schedule_name, stack.schedule.placement) == (name, placement)
    assert [len(cells) for cells in stack.stages] == sizes
    plain = nn.GradAccumulationCell(piped.network, 4)
    np.testing.assert_equal(nn.value_and_grad(piped)(X), nn.value_and_grad(plain)(X))


def test_the_context_chooses_the_schedule():
    keys = context(pipeline_config={"pipeline_interleave": True, "pipeline_scheduler": "gpipe"})
    cell = nn.value_and_grad(staged([0, 1], 2), context=keys)
    cell(X)
    assert [str(task) for task in cell.execution.order if task.rank][:4] == [
        "1F0",
        "1F1",
        "1B0",
        "1B1",
    ]


@pytest.mark.parametrize(
    ("cell", "keys", "message"),
    [
        (staged([0, 1, 2], 2), {}, "2 micro-batches are fewer than the 3 stages"),
        (staged([0, 2]), {}, "no cell is on stage 1"),
        (staged([0, 2]), {"pipeline_stages": 2}, "use stages 0 to 1"),
        (staged([0, 1]), {"devices": 3}, "device_num: 3 is not a multiple"),
        (staged([0, 1]), {"devices": 8, "dataset_strategy": ((2, 1),)}, "there are 4 replicas"),
        (staged([0, 1]), {"global_rank": 2}, "not among the 2 devices"),
        (staged([0, 1], schedule="1f1"), {}, "did you mean 1f1b"),
        (staged([0, 1, 2], schedule="zb-v"), {}, "takes 2 stages"),
        (staged([0, 1], schedule=generate("1f1b", Shape(2, 1, 3))), {}, "has 3 micro-batches"),
        (staged([0, 1, 0], schedule="1f1b"), {}, r"go through \[0, 1, 0\]"),
        (nn.PipelineCell(nn.Residual(dense(), dense()), 2, {"1": 1}), {}, "cannot be cut"),
        (staged([0, 1], 10**9), {}, "use fewer"),
        (dense(), {"pipeline_stages": 2}, "no PipelineCell"),
    ],
)
def test_refusals(cell, keys, message):
    with pytest.raises(ValueError, match=message):
        read_stack(cell, context(**keys))


def test_an_unknown_name_lists_the_cells():
    with pytest.raises(KeyError, match=r"'fc1'.*_backbone, _backbone\.fc1, _loss_fn"):
        nn.PipelineCell(
            nn.WithLossCell(nn.SequentialCell({"fc1": dense()}), nn.MSELoss()), 2, {"fc1": 0}
        )


def test_a_weight_tied_across_three_ranks_with_tensor_parallelism_and_recomputation():
    def network(tp):
        first = dense()
        wide = nn.TensorParallel(dense(3, 5), nn.GELU(), dense(5, 3), tp=tp)
        tied = [dense(3, 3, first.weight) for _ in range(2)]
        return nn.SequentialCell(nn.Residual(wide), first, *tied)

    piped = nn.PipelineCell(network(2).recompute(), 4, {"1": 1, "2": 2, "3": 3})
    split, plain = nn.value_and_grad(piped), nn.value_and_grad(network(1))
    split(X), plain(X)
    assert split.stack.grid == (4, 1, 2)
    assert largest_error(split.execution.gradients, plain.execution.gradients) < 1e-14


def test_a_layer_that_forgets_a_gradient_is_named():
    class Forgetful(nn.Dense):
        def backward_weight(self, pending):
            return {"weight": super().backward_weight(pending)["weight"]}

    with pytest.raises(ValueError, match=r"Forgetful.backward_weight .* \(3,\) under 'bias'"):
        nn.value_and_grad(Forgetful(3, 3))(X)


def test_a_construct_that_ends_in_a_loss_is_pipelined():
    class WithLoss(nn.Cell):
        def __init__(self):
            super().__init__()
            self.layers = nn.CellList([dense(), dense()])
            self.loss = nn.MSELoss()

        def construct(self, x, y):
            for layer in self.layers:
                x = layer(x)
            return self.loss(x, y)

    net = WithLoss()
    piped = nn.PipelineCell(net, 2, {"layers.1": 1})
    plain = nn.GradAccumulationCell(nn.WithLossCell(net.layers, net.loss), 2)
    np.testing.assert_equal(nn.value_and_grad(piped)(X, -X), nn.value_and_grad(plain)(X, -X))


def test_labels_without_a_loss_are_refused():
    with pytest.raises(TypeError, match="labels if it ends in a loss; got 2"):
        nn.value_and_grad(staged([0, 1]))(X, X)


def test_a_weight_that_tensor_parallelism_would_cut_two_ways_is_refused():
    inner = nn.Dense(4, 4)
    split = nn.TensorParallel(nn.Dense(4, 4), inner, tp=2)
    for outer in (nn.Dense(4, 4, inner.weight), nn.Dense(4, 4, bias_init=inner.bias)):
        with pytest.raises(ValueError, match="inside and outside tensor parallelism"):
            nn.value_and_grad(nn.SequentialCell(split, outer))(np.ones((2, 4)))
    with pytest.raises(ValueError, match="both column and row"):
        nn.TensorParallel(nn.Dense(4, 4, inner.weight), nn.Dense(4, 4), tp=2)


def test_a_loss_before_the_last_stage_is_refused():
    act = nn.ReLU()
    net = nn.SequentialCell(nn.Dense(2, 2), act, nn.Dense(2, 2), act)
    stages = {"_backbone.1": 0, "_backbone.2": 1}
    piped = nn.PipelineCell(nn.WithLossCell(net, nn.MSELoss()), 2, stages)
    with pytest.raises(ValueError, match=r"\[0, 1, 0\], and the loss must be on stage 1"):
        piped(np.ones((2, 2)), np.ones((2, 2)))


@pytest.mark.parametrize(("reduction", "words"), [("mean", "label 8 is not"), ("none", "one loss")])
def test_a_shared_vocabulary_refuses_what_it_cannot_compute(reduction, words):
    net = nn.Transformer({"layers": 2, "hidden": 8, "heads": 2, "vocab": 8}, vocab_parallel=True)
    with_loss = nn.WithLossCell(net.place([1, 1]), nn.CrossEntropyLoss(reduction=reduction))
    with pytest.raises(ValueError, match=words):
        nn.PipelineCell(with_loss, 2, schedule="1f1b")(np.ones((2, 4), int), np.full((2, 4), 8))
