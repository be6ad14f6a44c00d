import numpy as np
import pytest
from safetensors.numpy import load_file

from pipesim import nn
from pipesim.errors import InputError
from pipesim.nn.parallel.context import ParallelContext
from pipesim.runtime.devices import Device

MODEL = {"layers": 4, "hidden": 8, "heads": 2, "vocab": 16, "tied_embeddings": True}
BATCHES = np.random.default_rng(0).integers(16, size=(6, 8, 5))
SHARDED = {
    "enable_parallel_optimizer": True,
    "parallel_optimizer_config": {"parallel_optimizer_threshold": 0},
}


def stack(pp=1, tp=1, dp=1, seed=0, model=MODEL, optimizer=nn.Adam, **keys):
    net = nn.Transformer(model, dtype=np.float64, tp=tp, seed=seed)
    net.place([model["layers"] // pp] * pp)
    piped = nn.PipelineCell(nn.WithLossCell(net, nn.CrossEntropyLoss(reduction="token_mean")), 4)
    return nn.TrainOneStepWithLossScaleCell(
        piped,
        optimizer(net.trainable_params(), learning_rate=0.02),
        nn.DynamicLossScaleUpdateCell(8.0, 2, 2),
        context=ParallelContext().updated(device_num=pp * tp * dp, **keys),
    )


def train(step, batches):
    outputs = [step(batch[:, :-1], batch[:, 1:]) for batch in batches]
    return np.array([(loss, scale) for loss, _, scale in outputs])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run at pp 4 × tp 2, saved after three steps, with the losses and scales of three more."""
    folder, step = tmp_path_factory.mktemp("saved"), stack(pp=4, tp=2)
    train(step, BATCHES[:3])
    nn.save_checkpoint(step, folder)
    return folder, train(step, BATCHES[3:])


@pytest.mark.parametrize("transforms", [False, True])
def test_a_run_resumes_on_another_layout_with_the_same_losses(saved, tmp_path, transforms):
    folder, expected = saved
    step = stack(pp=2, dp=2, seed=1, **SHARDED)
    if transforms:
        nn.save_strategy(step, tmp_path / "target.json")
        nn.transform_checkpoints(folder, tmp_path / "cut", "x", None, tmp_path / "target.json")
    nn.load_checkpoint(tmp_path / "cut" if transforms else folder, step)
    np.testing.assert_allclose(train(step, BATCHES[3:]), expected, rtol=1e-11)


def test_the_weights_alone_do_not_give_those_losses(saved):
    folder, expected = saved
    step = stack(seed=1)
    nn.load_checkpoint(folder, step.network)
    gaps = abs(train(step, BATCHES[3:5]) - expected[:2])[:, 0]
    assert gaps[0] < 1e-11 < 1e-4 < gaps[1]


def test_each_file_holds_what_its_device_holds(tmp_path):
    step = stack(pp=2, tp=2, dp=2, **SHARDED)
    train(step, BATCHES[:1])
    nn.save_checkpoint(step, tmp_path, prefix="m")
    for rank, pieces in enumerate(step.shards().values()):
        stored = load_file(tmp_path / f"rank_{rank}/m{rank}.safetensors")
        assert {name for name in stored if stored[name].ndim} == pieces.keys()
        for name, piece in pieces.items():
            np.testing.assert_array_equal(stored[name], piece.array)


def test_a_vocabulary_that_tp_does_not_divide_is_saved_too(tmp_path):
    step = stack(tp=2, model=MODEL | {"vocab": 17, "layers": 1})
    nn.save_checkpoint(step, tmp_path)
    table = nn.load_checkpoint(tmp_path)["embedding.weight"]
    np.testing.assert_array_equal(table, step.weights[0].asnumpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": MODEL | {"vocab": 32}}, r"embedding\.weight: was saved with shape \(16, 8\)"),
        ({"model": MODEL | {"layers": 5}}, r"layers\.4\..*is not in the checkpoint"),
        ({"model": MODEL | {"layers": 3}}, r"layers\.3\..*is not in the network"),
        (
            {"optimizer": lambda params, learning_rate: nn.Momentum(params, learning_rate, 0.9)},
            r"moments\.embedding\.weight: is not in the checkpoint",
        ),
    ],
)
def test_another_model_or_optimizer_is_refused_and_left_unchanged(saved, options, message):
    step = stack(**options)
    with pytest.raises(InputError, match=message):
        nn.load_checkpoint(saved[0], step)
    assert (step.optimizer.global_step, step.weights[0]._value) == (0, None)


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    step = stack(pp=2)
    nn.save_checkpoint(step, tmp_path)
    train(step, BATCHES[:1])
    outcomes = iter([None])

    def fsync(descriptor):
        if next(outcomes, "full"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(InputError, match="No space left"):
        nn.save_checkpoint(step, tmp_path)
    assert nn.load_checkpoint(tmp_path)["global_step"] == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["rank_0", "rank_1", "strategy.json"]


def spoil(step, device, name):
    weight = step.device_weights[device][name]
    original = weight.master.copy()
    weight.store(original + 1)
    return weight, original


def test_the_last_stage_takes_the_first_stages_tied_weight():
    step = stack(pp=2, tp=2)
    weight, original = spoil(step, Device(rank=1, tensor=1), "embedding.weight")
    nn.sync_pipeline_shared_parameters(step)
    np.testing.assert_array_equal(weight.data, original)


def test_devices_with_the_same_slice_take_the_lowest_ones():
    step = stack(pp=2, tp=2, dp=2)
    names = ["layers.3.attention.q.weight", "norm.gamma"]
    spoilt = [spoil(step, Device(1, 1, 1), name) for name in names]
    nn.parameter_broadcast(step)
    for weight, original in spoilt:
        np.testing.assert_array_equal(weight.data, original)
    with pytest.raises(ValueError, match=r"initial_rank.*use 4"):
        nn.parameter_broadcast(step, initial_rank=5)
    with pytest.raises(ValueError, match="cur_rank"):
        nn.parameter_broadcast(step, cur_rank=1)


def test_a_save_leaves_another_programs_strategy_file_alone(tmp_path):
    (tmp_path / "strategy.json").write_text("{}")
    with pytest.raises(ValueError, match=r"strategy\.json: would be replaced"):
        nn.save_checkpoint(nn.Dense(1, 1), tmp_path)
    assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [("strategy.json", "{}")]


def test_ranks_that_share_the_vocabulary_keep_their_own_rows():
    net = nn.Transformer(MODEL, vocab_parallel=True).place([2, 2])
    piped = nn.PipelineCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), 4, schedule="1f1b")
    before = net.embedding.weight.asnumpy()
    nn.sync_pipeline_shared_parameters(nn.TrainOneStepCell(piped, nn.SGD(net.trainable_params())))
    np.testing.assert_array_equal(net.embedding.weight.asnumpy(), before)
