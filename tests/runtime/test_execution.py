"""Devices share no memory, follow the simulator's order, and hold what it says they hold."""

from itertools import combinations

import numpy as np
import pytest

import pipesim
from pipesim import nn
from pipesim.graph.tasks import Kind
from pipesim.resolve import simulate_job
from pipesim.runtime.devices import Grid
from pipesim.runtime.ledger import buffer_bytes
from pipesim.runtime.messages.lockstep import Group, Lockstep
from pipesim.runtime.messages.transport import InProcessTransport
from pipesim.runtime.worker import Worker
from pipesim.schedule.catalog import FAMILIES
from tests.nn.stacks import context, per_token, ragged_batch, transformer


def test_a_buffer_counts_once_however_many_views_it_has():
    first, second = np.zeros(10), np.zeros((2, 3), np.float32)
    assert buffer_bytes([first[:1], {"a": (first, None, 3)}, second.T[1:]]) == 80 + 24


@pytest.mark.parametrize("name", [name for name in FAMILIES if not FAMILIES[name].splits])
def test_order_and_peak_bytes_are_the_simulators(name):
    costs = {"forward": 1, "backward_input": 2, "backward_weight": 1, "transfer": 0.3}
    settings = {"parallel": {"pp": 2}, "training": {"microbatches": 4}, "costs": costs}
    result = simulate_job(pipesim.load(settings | {"schedules": name}).jobs[0])
    timeline, stages = result.timeline, result.schedule.stages
    net = nn.SequentialCell([nn.Dense(4, 4, dtype="fp64") for _ in range(stages)])
    piped = nn.PipelineCell(net, 4, {str(s): s for s in range(stages)}, schedule=timeline)
    cell = nn.value_and_grad(piped)
    cell(np.ones((4, 4)))

    simulated = timeline.graph.tasks(timeline.execution_order())
    passes = [task for task in simulated if task.kind <= Kind.WEIGHT_GRAD]
    assert [task for task in cell.execution.order if task.kind <= Kind.WEIGHT_GRAD] == passes
    # A Dense keeps its input, and from its input gradient on also the output's gradient.
    change = {Kind.FORWARD: 32, Kind.BACKWARD: -32, Kind.INPUT_GRAD: 32, Kind.WEIGHT_GRAD: -64}
    rows = [[change[task.kind] for task in passes if task.rank == rank] for rank in range(2)]
    assert cell.execution.peak_bytes == tuple(np.cumsum(row).max() for row in rows)


def test_recomputation_keeps_only_each_layers_input():
    def held(recompute):
        net = transformer().place([1, 2, 1])
        for layer in net.layers:
            layer.recompute(recompute)
        cell = nn.value_and_grad(nn.PipelineCell(per_token(net), 3))
        cell(*ragged_batch(3))
        return cell.execution.largest_change(Kind.FORWARD, 1, piece=0)[1]

    assert held(True) == 2 * 4 * 8 * 8 < held(False) / 10


def test_no_two_devices_share_an_array():
    net = transformer(changes={"layers": 1, "tied_embeddings": True}, tp=2).place([1, 0])
    optimizer = nn.Adam(net.trainable_params())
    step = nn.TrainOneStepCell(nn.PipelineCell(per_token(net), 2), optimizer, context=context(8, 1))
    step(*ragged_batch(4))
    arrays = [
        [array for w in weights.values() for array in (w.master, w.data, *w.state.values())]
        + [piece.array for piece in step.execution.reports[device].gradients.values()]
        for device, weights in step.device_weights.items()
    ]
    for one, other in combinations(arrays, 2):
        assert not any(np.may_share_memory(a, b) for a in one for b in other)


def test_a_collective_that_a_device_never_joins_is_an_error():
    devices = Grid(dp=2).devices
    with (
        pytest.raises(RuntimeError, match="replica 1, tensor shard 0 never joined the all_reduce"),
        Lockstep(InProcessTransport(), devices) as lockstep,
    ):
        lockstep.submit(devices[0], Group(devices).all_reduce(np.ones(1), "reduce"))


def test_with_megatrons_sequence_parallelism_two_devices_each_keep_half():
    def held(**options):
        cell = nn.value_and_grad(
            nn.PipelineCell(per_token(transformer(**options).place([1, 2, 1])), 3)
        )
        cell(*ragged_batch(3))
        return cell.execution.largest_change(Kind.FORWARD, 1, piece=0)[1]

    assert 2 * held(tp=2, sequence_parallel=True, regather_inputs=True) == held()
    assert held() < 2 * held(tp=2, sequence_parallel=True) < 2 * held(tp=2)


def test_a_whole_backward_sends_its_gradient_only_at_its_end(monkeypatch):
    """Sent earlier, the step would run faster than the schedule that was simulated."""
    sent_after, added = [], []
    send, add = Worker._send, Worker._add_weight_gradients

    def count(worker, stage, pending):
        added.extend([stage] * stage)
        return add(worker, stage, pending)

    def record(worker, purpose, stage, task, slices):
        if purpose == "gradient":
            sent_after.append(len(added))
        send(worker, purpose, stage, task, slices)

    monkeypatch.setattr(Worker, "_send", record)
    monkeypatch.setattr(Worker, "_add_weight_gradients", count)
    net = nn.SequentialCell({"a": nn.Dense(2, 2), "b": nn.Dense(2, 2)})
    stages = {"_backbone.a": 0, "_backbone.b": 1}
    piped = nn.PipelineCell(nn.WithLossCell(net, nn.MSELoss()), 3, stage_config=stages)
    nn.TrainOneStepCell(piped, nn.SGD(net.trainable_params()))(*np.ones((2, 3, 2), np.float32))
    assert sent_after == [1, 2, 3]
