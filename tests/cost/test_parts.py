"""Each part's cost against a value worked out by hand."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pytest

import pipesim
from pipesim.accuracy.prediction import predict
from pipesim.accuracy.published import published_runs
from pipesim.cost.network import Group, Network
from pipesim.cost.parts import COSTS, tally_layer
from pipesim.cost.parts.dispatch import places_reached_in_turn
from pipesim.cost.price import price
from pipesim.cost.setup import Setup
from pipesim.model.parts import Part
from pipesim.resolve import simulate_job
from pipesim.spec import model as model_keys
from tests.builders import small_model
from tests.traffic import Flow, step_traffic

H, S = 1024, 2048


def job_of(changes):
    return pipesim.load(small_model(changes)).jobs[0]


def test_a_window_spares_the_keys_that_a_query_does_not_see():
    full, windowed = (price(job_of(c)).ideal_s for c in ({}, {"model.sliding_window": 512}))
    spared = sum(query + 1 - min(query + 1, 512) for query in range(S))
    flops = 16 * 8 * 3 * 4 * H * spared  # sequences, layers, passes, two products
    assert full - windowed == pytest.approx(flops / 8 / 989e12, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "sees"),
    [
        ({}, lambda at: at),
        ({"model.sliding_window": 300}, lambda at: min(at, 300)),
        ({"model.sliding_window": 300, "model.chunked_window": True}, lambda at: at % 300),
        ({"model.indexer": {"heads": 1, "head_dim": 8, "top_k": 200}}, lambda at: min(at, 200)),
    ],
)
@pytest.mark.parametrize(("first", "last"), [(0, S), (0, 1024), (768, 1536)])
def test_a_query_sees_only_earlier_keys_of_its_own_document(changes, sees, first, last):
    job, documents = job_of(changes), (1000, 48, 1000)
    work = replace(job.work, documents=documents, earlier_tokens=first, seq_len=last - first)
    tally = tally_layer(Setup(work, job.framework, 4), work.spec.layers[0])
    positions = [position + 0.5 for length in documents for position in range(length)]
    assert tally.core_flops == pytest.approx(4 * H * sum(map(sees, positions[first:last])))
    assert tally.key_value_bytes == 2 * 2 * H * (last - first)


def middle_of(changes):
    return price(job_of(changes)).stages[1]


@pytest.mark.parametrize("symbol", "MGC")
def test_a_scan_is_linear_in_length(symbol):
    short, long = (
        middle_of({"model.layer_pattern": symbol * 8, "training.seq_len": length})
        for length in (2**17, 2**18)
    )
    assert long.times[1].total_s / short.times[1].total_s == pytest.approx(2, rel=0.03)
    assert long.held.activations == pytest.approx(2 * short.held.activations)


def test_mamba_has_the_flops_of_its_projections_and_its_chunked_scan():
    job, inner, maps = job_of({"model.layer_pattern": "M" * 8}), 2 * H, 8 * 128
    projections = 2 * H * (2 * inner + 2 * maps + inner // 64 + inner)
    scan = 2 * 128 * (maps + inner) + 4 * inner * 128
    tally = tally_layer(Setup(job.work, job.framework, 4), job.work.spec.layers[0])
    assert tally.flops == S * (projections + scan)


def test_a_prediction_layer_burdens_the_last_stage_with_a_layer_logits_and_a_table():
    plain, more = (price(job_of({"model.mtp_layers": depths})) for depths in (0, 1))
    assert more.stages[:-1] == plain.stages[:-1]
    assert more.stages[-1].held.logits == pytest.approx(2 * plain.stages[-1].held.logits, rel=0.02)
    added = more.ranks[-1].static_bytes["weights"] - plain.ranks[-1].static_bytes["weights"]
    assert added == 2 * (14 * H * H + 5 * H + 32000 * H)
    assert more.tied_exchange_bytes == 4 * 32000 * H


@pytest.mark.parametrize(
    ("kind", "ring_values", "traded_values"),
    [("ring", 3 * 3 * 512, 0), ("all_to_all", 0, 2 * (2 * H + 1024)), ("hybrid", 3 * 512, 5120)],
)
def test_context_parallelism_moves_keys_or_trades_heads(kind, ring_values, traded_values):
    """Two key heads: four peers must repeat them, and a hybrid trades between two."""
    changes = {"parallel.pp": 1, "parallel.cp": 4, "parallel.cp_kind": kind, "model.kv_heads": 2}
    job = job_of(changes)
    moved, value_bytes = step_traffic(job, job.work), 8 * 8 * 2 * S / 4
    assert moved.get(Flow(0, "context", "send"), 0) == value_bytes * ring_values
    assert moved.get(Flow(0, "context", "all_to_all"), 0) == value_bytes * traded_values


def test_more_devices_than_key_heads_share_each_head():
    changes = {"model.kv_heads": 2, "parallel.pp": 1, "parallel.sequence_parallel": False}
    two, four = (price(job_of(changes | {"parallel.tp": tp})).ranks[0] for tp in (2, 4))
    assert four.static_bytes["weights"] == pytest.approx(two.static_bytes["weights"] / 2, rel=0.01)


@pytest.mark.parametrize(("places", "experts", "top_k"), [(8, 128, 8), (64, 256, 8), (8, 48, 10)])
def test_round_robin_routing_reaches_as_many_places_as_counting_shows(places, experts, top_k):
    chosen = np.arange(experts * top_k).reshape(experts, top_k) % experts
    counted = np.mean([len(set(row)) for row in chosen // (experts // places)])
    assert places_reached_in_turn(places, experts, top_k) == pytest.approx(counted)


def test_biased_experts_come_nearer_to_gpt_oss_as_measured():
    (run,) = (run for run in published_runs() if run.id == "megatron-bridge-moe-0015")
    plain = replace(run.work, model=run.work.model.model_copy(update={"mlp_bias": False}))
    assert predict(run, replace(run.job, work=plain), quick=True).time_error < -0.1
    assert abs(predict(run, quick=True).time_error) < 0.08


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
