"""The promise: however a step is laid out, it is the step of one device on the whole batch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipesim import nn
from pipesim.schedule.catalog import FAMILIES, generate
from pipesim.schedule.shape import Shape
from tests.nn.stacks import (
    VARIANTS,
    context,
    largest_error,
    per_token,
    ragged_batch,
    transformer,
    unsplit,
)

IN_ORDER = [name for name, family in FAMILIES.items() if not (family.splits or family.two_way)]


@st.composite
def layouts(draw):
    name = draw(st.sampled_from([name for name in FAMILIES if not FAMILIES[name].splits]))
    family = FAMILIES[name]
    pp, chunks = (
        draw(st.integers(1, 3)),
        draw(st.integers(1, 2)) if family.any_chunks else family.chunks,
    )
    pp = 2 if family.two_way else pp
    microbatches = 2 * pp if name.startswith("dualpipe") else draw(st.integers(1, 4))
    homes = draw(st.lists(st.integers(0, pp * chunks - 1), min_size=2, max_size=2))
    dp = draw(st.sampled_from([1, 2, 2, 4]))
    return {
        "schedule": generate(name, Shape(pp, chunks, microbatches)),
        "layers_per_stage": np.bincount(homes, minlength=pp * chunks).tolist(),
        "dp": dp,
        "tp": draw(st.integers(1, 2)),
        "sequence_parallel": draw(st.booleans()),
        "regather_inputs": draw(st.booleans()),
        "slices": draw(st.integers(1, 2)),
        "variant": draw(st.sampled_from(list(VARIANTS))),
        "tied": draw(st.booleans()),
        "recompute": draw(st.sampled_from(["none", "selective", "full"])),
        "keys": {
            "zero": draw(st.integers(0, 3)),
            "group": draw(st.sampled_from([-1, 2])),
            "threshold": draw(st.integers(0, 1)),
            "full_batch": draw(st.booleans()),
            "all_reduce_fusion_config": draw(st.sampled_from([[], [1, 4]])),
        },
    }


@settings(max_examples=30)
@given(layouts())
def test_any_layout_gives_the_gradients_and_update_of_the_whole_batch(layout):
    schedule, changes = layout["schedule"], {"layers": 2, "tied_embeddings": layout["tied"]}
    options = {key: layout[key] for key in ("tp", "sequence_parallel", "regather_inputs")}
    net = transformer(layout["variant"], changes, **options).place(layout["layers_per_stage"])
    for layer in net.layers:
        layer.recompute(layout["recompute"] == "full")
        layer.attention.core.recompute(layout["recompute"] == "selective")
    sliced = nn.MicroBatchInterleaved(per_token(net), layout["slices"])
    step = nn.TrainOneStepCell(
        nn.PipelineCell(sliced, schedule.microbatches, schedule=schedule),
        nn.SGD(net.trainable_params(), 0.1),
        return_grad=True,
        clip_norm=0.5,
        context=context(schedule.ranks * layout["dp"] * layout["tp"], **layout["keys"]),
    )
    batch = ragged_batch(layout["dp"] * schedule.microbatches * layout["slices"])
    plain = transformer(layout["variant"], changes)
    expected_loss, expected = unsplit(plain, *batch)

    loss, gradients = step(*batch)

    assert largest_error(gradients, expected) < 1e-12
    assert loss == pytest.approx(expected_loss, rel=1e-13)
    nn.SGD(plain.trainable_params(), 0.1)(nn.clip_by_global_norm(expected.values(), 0.5))
    updated = plain.parameters_dict()
    for shards in step.shards().values():  # every copy, and not only the first
        for name, piece in shards.items():
            np.testing.assert_allclose(piece.array, updated[name].data[piece.region], atol=1e-13)
    assert step.evaluate(*batch) == pytest.approx(per_token(plain)(*batch), rel=1e-12)


@pytest.mark.parametrize("name", IN_ORDER)
def test_a_schedule_that_keeps_micro_batches_in_order_changes_no_bit(name):
    batch, changes = ragged_batch(4), {"tied_embeddings": True}
    plain = nn.value_and_grad(nn.GradAccumulationCell(per_token(transformer(changes=changes)), 4))
    stages = 2 * FAMILIES[name].chunks
    net = transformer(changes=changes).place([4 // stages] * stages)
    piped = nn.value_and_grad(nn.PipelineCell(per_token(net), 4, schedule=name))
    np.testing.assert_equal(piped(*batch), plain(*batch))
    assert piped.stack.grid == (2, 1, 1)


def test_a_mean_of_means_is_wrong_on_ragged_batches():
    batch = ragged_batch(4)
    net = transformer()
    means = nn.GradAccumulationCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), 4)
    step = nn.TrainGradAccuStepCell(means, nn.SGD(net.trainable_params()), return_grad=True)
    assert largest_error(step(*batch)[1], unsplit(transformer(), *batch)[1]) > 0.01


def test_nothing_divides_a_loss_per_token_again():
    batch, net = ragged_batch(8), transformer().place([2, 2])
    step = nn.TrainGradAccuStepCell(
        nn.PipelineCell(per_token(net), 2),
        nn.SGD(net.trainable_params()),
        return_grad=True,
        context=context(4, gradients_mean=True),
    )
    assert largest_error(step(*batch)[1], unsplit(transformer(), *batch)[1]) < 1e-12


def test_a_mask_equals_ignored_labels_and_a_micro_batch_may_be_all_padding():
    tokens, labels = ragged_batch(4)
    labels[1] = -100
    cell = nn.value_and_grad(nn.GradAccumulationCell(per_token(transformer()), 4))
    cell(tokens, np.maximum(labels, 0), labels >= 0)
    assert (
        largest_error(cell.execution.gradients, unsplit(transformer(), tokens, labels)[1]) < 1e-12
    )
