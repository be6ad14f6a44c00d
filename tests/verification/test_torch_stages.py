import pytest

import pipesim
from pipesim.schedule.catalog import FAMILIES

torch = pytest.importorskip("torch")
cross_entropy = torch.nn.functional.cross_entropy


class Fork(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x), x.argmax(-1)


class Join(torch.nn.Linear):
    def forward(self, x, picked):
        return super().forward(x.relu_()) + picked[:, None]


@pytest.fixture
def job():
    torch.manual_seed(0)
    stages = [Fork(6, 6), Join(6, 6), torch.nn.Tanh(), torch.nn.Linear(6, 6)]
    stages[3].weight = stages[0].weight
    return stages, torch.randn(16, 6), torch.randint(6, (16,))


@pytest.mark.parametrize("name", [*FAMILIES, "auto"])
def test_every_schedule(job, name):
    stages, inputs, labels = job
    check = pipesim.verify_torch(
        stages, cross_entropy, inputs, labels, microbatches=8, schedule=name
    )
    assert check.passed and 0 < check.max_relative_error < 1e-5 and not check.findings
    assert bool(check.not_executed) == name.startswith("seq")
    assert stages[0].weight.grad is None


def test_causes_are_named(job):
    stages, inputs, labels = job

    def cause(stages=stages, loss_fn=cross_entropy, labels=labels):
        check = pipesim.verify_torch(stages, loss_fn, inputs, labels)
        assert not check.passed
        return check.findings[0].cause

    assert "divided twice" in cause(loss_fn=torch.nn.CrossEntropyLoss(reduction="sum"))
    assert "weighted wrongly" in cause(labels=labels.where(torch.arange(16) > 2, -100))
    assert ".eval()" in cause([*stages, torch.nn.Dropout()])
    norm = torch.nn.BatchNorm1d(6)
    assert cause([*stages, norm]) and not norm.running_mean.any()
    with pytest.raises(ValueError, match="pass a multiple"):
        pipesim.verify_torch(stages, cross_entropy, inputs, labels, microbatches=5)


@pytest.mark.parametrize(
    ("loss_fn", "said"),
    [
        (lambda y, t: cross_entropy(y, t).detach(), "loss_fn: .* without a gradient"),
        (lambda y, t: cross_entropy(y, t).item(), "loss_fn: returns a float"),
        (lambda y, t: cross_entropy(y, t, reduction="none"), r"loss_fn: returns shape \(16,\)"),
    ],
)
def test_a_loss_that_cannot_be_differentiated_is_refused(job, loss_fn, said):
    stages, inputs, labels = job
    with pytest.raises(ValueError, match=said):
        pipesim.verify_torch(stages, loss_fn, inputs, labels)


def test_a_stage_that_detaches_is_not_blamed_on_the_loss(job):
    stages, inputs, labels = job
    stages[-1].register_forward_hook(lambda stage, given, y: y.detach())
    with pytest.raises(ValueError, match=r"stages: .* without a gradient"):
        pipesim.verify_torch(stages, cross_entropy, inputs, labels)
