"""A verification that cannot fail proves nothing, so each of these faults must fail it."""

from dataclasses import replace

import numpy as np
import pytest

import pipesim
from pipesim.nn.decoder import attention, routing
from pipesim.nn.layers import dense, dropout
from pipesim.nn.training.gradient_cell import GradientCell
from pipesim.runtime.closing import Closing
from pipesim.runtime.holding import Holding
from pipesim.runtime.outputs import Outputs
from pipesim.runtime.sequence import Carry, GatherTokens
from pipesim.runtime.weights import Weight

JOB = {
    "model": {"preset": "llama3-8b", "layers": 2},
    "cluster": {"accelerator": "h100", "devices": 4},
    "parallel": {"pp": 2, "zero": 1},
    "training": {"seq_len": 4096, "global_batch": 8},
    "schedules": "1f1b",
}
EXPERTS = {"model.experts": 8, "parallel.ep": 2}


def after(change):
    """Changes what a method returns."""
    return lambda right: lambda self, *inputs: change(right(self, *inputs))


def later(change):
    async def changed(result):
        return change(await result)

    return after(changed)


def with_rule(change):
    def wrong(right):
        return lambda self, inputs, rule: right(self, inputs, change(rule))

    return wrong


def norm_without_its_mean(right):
    def wrong(self, saved, dy):
        return dy * self.gamma.data * saved[1], right(self, saved, dy)[1]

    return wrong


def redrawn(right):
    return lambda self, kept, dy, pending: right(self, np.roll(kept, 1), dy, pending)


def kept_sums(right):
    def wrong(self):
        total = right(self)
        if not self.state:  # the reference has no optimizer
            return total
        self.__dict__["old"] = total = total + self.__dict__.get("old", 0)
        return total.copy()

    return wrong


def stale(right):
    def wrong(self, master):
        old = self.working
        right(self, master)
        self.working = old if self.sharded else self.working

    return wrong


def without_a_loss(right):
    def wrong(self, to_all_ranks):
        self._kept.pop((1, 0), None)
        return right(self, to_all_ranks)

    return wrong


async def own_part_only(self, x):
    peers = self.site.context
    return np.split(x[:, self.tokens.gathered], len(peers), axis=1)[peers.index]


def nothing_carried(right):
    def wrong(self, x):
        self.site.carried.pop(self._key("gradient"), None)
        return right(self, x)

    return wrong


async def nothing(self, *_):
    pass


FAULTS = {
    "a zero Dense weight gradient": (
        dense.Dense,
        "backward_weight",
        after(lambda g: {n: 0 * a for n, a in g.items()}),
        {},
        "differences",
    ),
    "a term missing from RMSNorm": (
        dense.RMSNorm,
        "backward_input",
        norm_without_its_mean,
        {},
        "differences",
    ),
    "a zero router gradient": (
        routing.Routed,
        "backward",
        later(lambda d: (0 * d[0], d[1])),
        EXPERTS,
        "differences",
    ),
    "a wrong sign in latent attention": (
        attention._ShareRotaryKey,
        "backward_input",
        after(lambda d: ((*d[0][:2], -d[0][2]), None)),
        {"model": {"preset": "deepseek-v3", "layers": 2}},
        "differences",
    ),
    "a redrawn dropout mask": (
        dropout._Masking,
        "backward",
        redrawn,
        {"training.dropout": True},
        "differences",
    ),
    "division by m + 1": (
        Outputs,
        "share",
        later(lambda share: share if share == 1 else share * 4 / 5),
        {},
        "full batch",
    ),
    "a mean over pp × dp": (
        GradientCell,
        "_train",
        with_rule(lambda r: replace(r, factor=r.factor / 2) if r.update else r),
        {},
        "full batch",
    ),
    "a tied weight twice in the norm": (
        Holding,
        "counts_in_norm",
        lambda right: lambda self, w: w.name == "embedding.weight" or right(self, w),
        {"model.tied_embeddings": True},
        "updates",
    ),
    "a loss scale left in": (
        GradientCell,
        "_train",
        with_rule(lambda r: replace(r, factor=1.0)),
        {},
        "updates",
    ),
    "gradients not cleared": (Weight, "take_sum", kept_sums, {"parallel.zero": 0}, "updates"),
    "stale weights after a sharded update": (Weight, "store", stale, {}, "updates"),
    "a micro-batch missing from the loss": (Outputs, "report", without_a_loss, {}, "loss"),
    "a token sent to the wrong expert": (
        routing.Dispatched,
        "forward",
        lambda right: lambda self, x, labels: right(self, (x[0], (x[1] + 1) % 4), labels),
        EXPERTS,
        "full batch",
    ),
    "a missing context-parallel reduction": (
        GatherTokens,
        "back",
        lambda _: own_part_only,
        {"parallel.cp": 2},
        "full batch",
    ),
    "no carried key and value gradients": (
        Carry,
        "back",
        nothing_carried,
        {"schedules": "seq1f1b"},
        "full batch",
    ),
    "no sum of DualPipe's copies": (
        Holding,
        "sum_copies",
        lambda _: nothing,
        {"schedules": "dualpipe"},
        "full batch",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(fault, monkeypatch):
    owner, method, spoil, changes, check = FAULTS[fault]
    scenario = pipesim.load(JOB, changes)
    assert pipesim.verify(scenario)
    monkeypatch.setattr(owner, method, spoil(getattr(owner, method)))
    if "stale" in fault:
        monkeypatch.setattr(Closing, "gather", nothing)
    (verified,) = pipesim.verify(scenario)
    assert not verified.passed
    assert check in {one.name for one in verified.checks if one.passed is False}
