"""Each part's cost against a value worked out by hand."""

from dataclasses import dataclass, replace
from itertools import product

import pytest

import pipesim
from pipesim.cost.network import Group, Network
from pipesim.cost.parts import COSTS
from pipesim.cost.price import price
from pipesim.model.parts import Part
from pipesim.resolve import simulate_job
from pipesim.spec import model as model_keys
from tests.builders import small_model

H, S = 1024, 2048


def job_of(changes):
    return pipesim.load(small_model(changes)).jobs[0]


def test_a_window_spares_the_keys_that_a_query_does_not_see():
    full, windowed = (price(job_of(c)).ideal_s for c in ({}, {"model.sliding_window": 512}))
    spared = sum(query + 1 - min(query + 1, 512) for query in range(S))
    flops = 16 * 8 * 3 * 4 * H * spared  # sequences, layers, passes, two products
    assert full - windowed == pytest.approx(flops / 8 / 989e12, rel=1e-3)


def test_an_all_to_all_across_nodes_waits_for_the_share_that_leaves_the_node():
    job = job_of({"cluster.network_gbit": 80})
    seconds = Network(job.work, job.framework, 4).seconds("all_to_all", 100e9, Group(32, 8))
    leaving_bytes, rate = 75e9, 10e9 * job.work.accelerator.network_efficiency
    rate *= job.framework.all_to_all_speed
    assert seconds == pytest.approx(leaving_bytes / rate, rel=1e-4)


@dataclass(frozen=True)
class Bottleneck(Part):
    title = "bottleneck"
    parameters = 2 * H * 64


def add_bottleneck(tally, _):
    tally.linear(H, [64], "columns")
    tally.linear(64, [H], "rows")


def test_a_new_kind_of_layer_needs_only_its_part_and_its_cost(monkeypatch):
    changes = {"model.name": "new kind", "model.vocab": 1024, "parallel.pp": 2}
    job = job_of(changes | {"parallel.layers_per_stage": "balanced", "training.recompute": "none"})
    spec = job.work.model.spec
    light = replace(spec.layers[0], parts=(Bottleneck(),), norms=1)
    spec = replace(spec, layers=spec.layers[:4] + (light,) * 4)
    monkeypatch.setattr(model_keys, "model_spec", lambda _: spec)
    with pytest.raises(KeyError, match="Bottleneck"):
        price(job)
    monkeypatch.setitem(COSTS, Bottleneck, add_bottleneck)
    splits = [split for split in product(range(9), repeat=2) if sum(split) == 8]
    works = [replace(job.work, layers_per_stage=split, balance=False) for split in splits]
    times_s = [simulate_job(replace(job, work=work)).step_time_s for work in works]
    assert simulate_job(job).step_time_s == min(times_s) < times_s[4]
