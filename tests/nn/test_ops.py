"""Each rule against finite differences, and models written with `ops` under the wrappers."""

import numpy as np
import pytest

from pipesim import nn
from pipesim.nn import ops
from pipesim.nn.functional.rules import RULES
from pipesim.nn.tape.recording import apply
from pipesim.schedule.catalog import FAMILIES
from tests.nn.stacks import context

RANDOM = np.random.default_rng(0)
A, B, WEIGHTS = RANDOM.uniform(0.15, 0.85, (3, 3, 3))
PICKS = np.array([2, 0, 2])
SPECIAL = {
    **{
        name: lambda a, b, n=name: apply(RULES[n], a, axis=1)
        for name in (
            "softmax",
            "log_softmax",
            "sum",
            "amax",
            "amin",
            "prod",
            "cumsum",
            "argmax",
            "argsort",
        )
    },
    "where": lambda a, b: ops.where(A > B, a, b),
    "einsum": lambda a, b: ops.einsum("ij,kj->ki", a, b),
    "cast": lambda a, b: apply(RULES["cast"], a, dtype=np.float64),
    "reshape": lambda a, b: a.reshape(9, 1)[::3],
    "transpose": lambda a, b: a.T,
    "broadcast_to": lambda a, b: ops.broadcast_to(a[0], (3, 3)),
    "concat": lambda a, b: ops.concat([a[:1], b[1:]]),
    "index": lambda a, b: a[PICKS],
    "index_set": lambda a, b: ops.tensor_scatter_update(a, PICKS[:2, None], b[:2]),
    "index_add": lambda a, b: ops.tensor_scatter_add(a, PICKS[:, None], b),
}


def slopes(function, arrays, size=1e-6):
    found = [np.zeros_like(array) for array in arrays]
    for number, slope in enumerate(found):
        for place in np.ndindex(slope.shape):
            for sign in (1, -1):
                moved = [array.copy() for array in arrays]
                moved[number][place] += sign * size
                slope[place] += sign * float(function(*map(nn.Tensor, moved))) / (2 * size)
    return found


@pytest.mark.parametrize("name", [name for name in RULES if name != "stop_gradient"])
def test_every_rule_against_finite_differences(name):
    def function(a, b):
        operands = (a, b)[: len(RULES[name].derivatives)]
        y = SPECIAL[name](a, b) if name in SPECIAL else apply(RULES[name], *operands)
        return (y * WEIGHTS).sum() + (a * b).sum()

    np.testing.assert_allclose(
        ops.grad(function, (0, 1))(A, B), slopes(function, (A, B)), atol=2e-6, rtol=1e-6
    )


def test_stop_gradient():
    np.testing.assert_allclose(ops.grad(lambda a: (ops.stop_gradient(a) * a).sum())(A), A)


def test_image_layers_and_losses_match_pytorch():
    torch = pytest.importorskip("torch")
    functional, x = torch.nn.functional, RANDOM.normal(size=(2, 4, 6, 6))
    labels = RANDOM.integers(4, size=(2, 3, 3))
    conv = nn.Conv2d(4, 4, 3, pad_mode="pad", padding=1, group=2, dtype=np.float64)
    net = nn.SequentialCell(
        conv, nn.GroupNorm(2, 4, dtype=np.float64), nn.SiLU(), nn.MaxPool2d(2, 2)
    )
    loss_fn = nn.CrossEntropyLoss(label_smoothing=0.1)
    loss, (gradient,) = nn.value_and_grad(lambda x, y: loss_fn(net(x), y), None, [conv.weight])(
        x, labels
    )
    weight = torch.tensor(np.asarray(conv.weight.asnumpy()), requires_grad=True)
    y = functional.group_norm(functional.conv2d(torch.tensor(x), weight, padding=1, groups=2), 2)
    y = functional.max_pool2d(functional.silu(y), 2)
    expected = functional.cross_entropy(y, torch.tensor(labels), label_smoothing=0.1)
    expected.backward()
    assert float(loss) == pytest.approx(expected.item())
    np.testing.assert_allclose(gradient, weight.grad.numpy(), atol=1e-9)


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Dense(8, 24, dtype=np.float64), nn.Dense(8, 8, dtype=np.float64)
        self.gain = nn.Parameter(np.ones(8))

    def construct(self, x, mask):
        q, k, v = ops.split(self.qkv(x * self.gain), 8, axis=-1)
        scores = ops.softmax((q @ k.swapaxes(1, 2)).masked_fill(mask, -1e9), axis=-1)
        return x + self.out(scores @ v), mask


class LanguageModel(nn.Cell):
    """A tuple and a skip connection cross the stages, and the head is the embedding."""

    def __init__(self, stages=1):
        super().__init__()
        self.table = nn.Parameter(np.random.default_rng(1).normal(size=(11, 8)))
        self.blocks = nn.CellList([Block() for _ in range(4)])
        for number, block in enumerate(self.blocks):
            block.pipeline_stage = number * stages // 4

    def construct(self, tokens, labels):
        first = x = ops.gather(self.table, tokens, 0)
        mask = ops.triu(ops.ones((5, 5)), 1) > 0
        for block in self.blocks:
            x, mask = block(ops.tanh(x), mask)
        logits = ops.log_softmax((x + first) @ self.table.T, -1)
        return -ops.gather_elements(logits, 2, labels[..., None]).mean()


TOKENS, LABELS = RANDOM.integers(11, size=(2, 8, 5))


@pytest.mark.parametrize("name", [name for name in FAMILIES if not FAMILIES[name].splits])
def test_an_own_model_under_every_schedule_with_recomputation_and_zero(name):
    expected = nn.value_and_grad(LanguageModel())(TOKENS, LABELS)[1]
    net = LanguageModel(stages=2 * FAMILIES[name].chunks)
    net.blocks[1].recompute()
    piped = nn.PipelineCell(net, 4, schedule=name)
    keys = context(4, zero=3, gradients_mean=True, pipeline_stages=2)
    step = nn.TrainGradAccuStepCell(
        piped, nn.SGD(net.trainable_params()), return_grad=True, context=keys
    )
    for gradient, right in zip(step(TOKENS, LABELS)[1].values(), expected, strict=True):
        np.testing.assert_allclose(gradient, right, atol=1e-12)
    assert min(step.execution.peak_bytes) > 0


class OwnStep(nn.Cell):
    def __init__(self, network, optimizer):
        super().__init__(auto_prefix=False)
        self.network, self.optimizer, self.weights = network, optimizer, optimizer.parameters
        self.grad = ops.GradOperation(get_by_list=True, sens_param=True)
        self.unscale = ops.MultitypeFuncGraph("unscale")
        self.unscale.register("Tensor", "Tensor")(lambda scale, g: g * ops.Reciprocal()(scale))

    def construct(self, scale, *batch):
        loss = self.network(*batch)
        gradients = self.grad(self.network, self.weights)(*batch, ops.ones_like(loss) * scale)
        gradients = ops.HyperMap()(ops.partial(self.unscale, scale), gradients)
        overflow = ops.AllReduce(ops.ReduceOp.MAX)(ops.AllFinite()(gradients))
        if not overflow:
            norm = ops.sqrt(ops.addn([ops.square(g).sum() for g in gradients]))
            loss = ops.depend(
                loss, self.optimizer([g / ops.maximum(norm / 0.5, 1) for g in gradients])
            )
        return loss, bool(overflow)


def test_a_step_cell_written_from_ops_equals_the_built_in_one():
    nets = [LanguageModel(stages=2) for _ in range(2)]
    stacks = [(nn.PipelineCell(net, 4), nn.Adam(net.trainable_params(), 0.01)) for net in nets]
    own = OwnStep(*stacks[0])
    built_in = nn.TrainOneStepWithLossScaleCell(*stacks[1], np.array(1.0), clip_norm=0.5)
    for scale in (1024.0, np.inf, 256.0):
        built_in.set_sense_scale(np.array(scale))
        with np.errstate(all="ignore"):
            loss, overflow = own(nn.Tensor(scale, np.float64), TOKENS, LABELS)
        expected = built_in(TOKENS, LABELS)
        assert (float(loss), overflow) == (pytest.approx(float(expected[0])), scale == np.inf)
    for mine, theirs in zip(*(net.trainable_params() for net in nets), strict=True):
        np.testing.assert_allclose(mine.asnumpy(), theirs.asnumpy(), atol=1e-9)


def test_control_flow_means_what_it_says():
    class Branching(nn.Cell):
        factor = 1

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(np.ones(1))

        def construct(self, x):
            assert isinstance(x, nn.Tensor)
            y = (x * self.weight).sum() * self.factor * (2 if self.training else 1)
            return y if y > 0 else 10 * y

    net, x = Branching(), np.ones(1)
    gradient = nn.value_and_grad(net)
    seen = [gradient(x)[1], gradient(-x)[1]]
    net.set_train()
    seen.append(gradient(x)[1])
    net.factor = 3
    assert np.ravel([*seen, gradient(x)[1]]).tolist() == [1, -10, 2, 6]


def test_numpy_may_not_drop_a_gradient_in_silence():
    dense = nn.Dense(3, 3)
    with pytest.raises(TypeError, match="would drop"):
        nn.value_and_grad(lambda x: np.tanh(dense(x)))(A)


def test_the_class_axis_is_asked_for_where_shapes_cannot_tell():
    logits, labels = RANDOM.normal(size=(2, 3, 3)), RANDOM.integers(3, size=(2, 3))
    with pytest.raises(ValueError, match="class_axis"):
        nn.CrossEntropyLoss()(logits, labels)
    second = nn.CrossEntropyLoss(class_axis=1)(logits, labels)
    assert second == pytest.approx(nn.CrossEntropyLoss(class_axis=-1)(logits.mT, labels))


def test_data_parallel_gives_every_device_the_whole_network():
    def grid(mode):
        keys = context(2).updated(parallel_mode=mode)
        cell = nn.value_and_grad(nn.PipelineCell(LanguageModel(stages=2), 2), context=keys)
        cell(TOKENS, LABELS)
        return cell.stack.grid

    assert (grid("data_parallel"), grid("semi_auto_parallel")) == ((1, 2, 1), (2, 1, 1))


def test_strategy_group_and_norm_files(tmp_path):
    def run(stages, **keys):
        net = nn.PipelineCell(LanguageModel(stages), 2)
        nn.value_and_grad(net, context=context(2).updated(**keys))(TOKENS, LABELS)

    file, groups = tmp_path / "strategy.json", tmp_path / "groups.json"
    run(
        2,
        strategy_ckpt_save_file=file,
        group_ckpt_save_file=groups,
        dump_local_norm=True,
        dump_local_norm_path=tmp_path,
    )
    run(2, strategy_ckpt_load_file=file)
    with pytest.raises(ValueError, match="lies otherwise"):
        run(1, strategy_ckpt_load_file=file)
    assert '"replicas": [1]' in groups.read_text()
    assert "blocks.3.gain" in (tmp_path / "rank_1" / "local_norm_0.txt").read_text()
