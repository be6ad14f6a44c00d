import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import pipesim
from pipesim import nn
from pipesim.resolve import simulate_scenario
from pipesim.runtime.ledger import Ledger
from pipesim.runtime.messages.transport import InProcessTransport
from pipesim.runtime.worker import Worker
from pipesim.schedule.catalog import FAMILIES
from pipesim.verification import twin as twins
from pipesim.verification.checks import relative_errors
from pipesim.verification.references import References
from pipesim.verification.twin import quick_twin
from pipesim.verification.verify import verify_results, verify_twin

DIRECT = {
    "parallel": {"pp": 2},
    "training": {"microbatches": 4},
    "costs": {"forward": 1, "backward_input": 1, "backward_weight": 1, "transfer": 0.1},
    "schedules": "1f1b",
}
MODELLED = {
    "model": {"preset": "llama3-8b", "layers": 4},
    "cluster": {"accelerator": "h100", "devices": 16},
    "parallel": {"pp": 2},
    "training": {"seq_len": 4096, "global_batch": 16},
    "schedules": "1f1b",
}
HYBRID = {"hidden": 1024, "heads": 16, "vocab": 32000, "layer_pattern": "CMG*-"}
REFERENCES = References()


def results(base, changes=None):
    return simulate_scenario(pipesim.load(base, changes), "fast")


def outcomes(verified):
    """The checks of the schedule's own run. test_planted_faults.py has the others."""
    return {check.name: check.passed for check in verified.checks[:3]}


@cache
def healthy():
    twin = quick_twin(results(DIRECT)[0])
    assert verify_twin("1f1b", twin, REFERENCES).passed  # fills the references before any fault
    return twin


@pytest.mark.parametrize("name", [*FAMILIES, "auto"])
def test_every_schedule_gives_the_full_batch_gradients_and_the_simulated_memory(name):
    (result,) = results(DIRECT, {"schedules": name, "parallel.pp": 4, "training.microbatches": 8})
    verified = verify_twin(name, quick_twin(result), REFERENCES)
    assert 0 < verified.max_relative_error < 1e-12
    is_in_order = None if name == "dualpipe" or name.startswith("seq") else True
    assert outcomes(verified) == {"sequential": is_in_order, "full batch": True, "memory": True}
    assert verified.passed


def test_every_stage_has_weights_also_where_two_share_a_layer():
    twin = quick_twin(results(DIRECT, {"parallel.pp": 5})[0])
    users = twin.step().runner.plan.users
    assert twin.work.model.layers == 3
    assert {users[name][0] for name in users if name.startswith("layers.")} == set(range(5))


def test_the_twin_runs_in_the_simulators_order():
    (result,) = results(DIRECT, {"schedules": "zb-v", "costs.forward": [3, 1, 1, 2]})
    twin, timeline = quick_twin(result), result.timeline
    step = twin.step()
    step(twin.tokens, twin.labels)
    start = dict(zip(timeline.graph.tasks(np.arange(len(timeline.graph))), timeline.start))  # noqa: B905
    starts = [start[task] for task in step.execution.order]
    assert len(starts) > 32
    assert starts == sorted(starts)


@pytest.mark.parametrize(
    ("changes", "executed", "not_executed"),
    [
        (
            {"parallel.tp": 4, "parallel.zero": 3, "model.tied_embeddings": True},
            {"tp 2", "sequence parallelism", "dp 2", "ZeRO-3", "tied embeddings"},
            {"bf16 arithmetic"},
        ),
        (
            {"parallel.zero": 2, "parallel.zero_group": 2, "parallel.zero_threshold_kib": 64},
            {"dp 4", "ZeRO-2", "shard groups", "sharding threshold"},
            set(),
        ),
        (
            {"parallel.interleave_num": 2, "training.micro_batch": 2, "training.recompute": [1, 2]},
            {"2 interleaved slices", "full recomputation"},
            set(),
        ),
        (
            {"model": "deepseek-v3", "parallel.ep": 2, "parallel.cp": 2, "schedules": "zb-h1"},
            {"experts", "latent attention", "split backward", "ep 2", "cp 2"},
            {"the routers' balancing loss"},
        ),
        (
            {
                "model": {"preset": "deepseek-v3.2", "mtp_layers": 1},
                "parallel.tp": 2,
                "parallel.ep": 4,
                "parallel.etp": 1,
            },
            {"multi-token prediction", "etp 1"},
            {"sparse attention"},
        ),
        (
            {"parallel.cp": 2, "parallel.cp_kind": "all_to_all", "training.dropout": True},
            {"cp 2", "residual dropout"},
            set(),
        ),
        ({"training.lora": {"rank": 8}, "parallel.tp": 2}, {"LoRA"}, set()),
        ({"training.frozen_layers": 2, "schedules": "zb-h1"}, {"frozen layers"}, set()),
        (
            {"model": HYBRID, "parallel.tp": 2, "parallel.cp": 2, "training.global_batch": 4},
            {"Mamba-2", "gated delta net", "gated short convolution"},
            set(),
        ),
        (
            {"model": "gpt3-175b", "training.seq_len": 2048, "training.recompute": "selective"},
            {"selective recomputation"},
            set(),
        ),
        (
            {"parallel.pp": 4, "parallel.layers_per_stage": [0, 4, 0, 0], "parallel.zero": 0},
            {"dp 2"},
            set(),
        ),
    ],
)
def test_what_the_scenario_uses_is_executed_or_listed(changes, executed, not_executed):
    (verified,) = verify_results(results(MODELLED, changes))
    assert all(check.passed for check in verified.checks)
    assert executed <= set(verified.executed)
    assert not_executed <= set(verified.not_executed)


def test_the_listed_parallelism_really_communicates():
    twin = quick_twin(results(MODELLED, {"parallel.tp": 2, "model.tied_embeddings": True})[0])
    step = twin.step()
    step(twin.tokens, twin.labels)
    purposes = {moved.purpose for moved in step.execution.traffic}
    assert {"activation", "gradient", "tensor", "reduce", "gather", "tied"} <= purposes


class Tampering(InProcessTransport):
    """Multiplies the gradient that micro-batch 2 sends to the first stage."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def receive(self, source, target, tag):
        array = super().receive(source, target, tag)
        return array * self.factor if (tag.purpose, tag.microbatch) == ("gradient", 2) else array


@pytest.mark.parametrize("factor", [0, 2, 1 / 4, 1 + 1e-9, np.nan])
def test_a_wrongly_scaled_micro_batch_fails(factor):
    verified = verify_twin("1f1b", healthy(), REFERENCES, transport=Tampering(factor))
    assert outcomes(verified) == {"sequential": False, "full batch": False, "memory": True}
    assert not verified.passed


@pytest.mark.parametrize("repeats", [0, 2], ids=["dropped", "repeated"])
def test_a_dropped_or_repeated_micro_batch_fails(repeats, monkeypatch):
    twin, add = healthy(), Worker._add_weight_gradients

    def faulty(worker, stage, pending):
        is_hit = (stage, worker.holding.task.index) == (1, 3)
        return add(worker, stage, pending * repeats if is_hit else pending)

    monkeypatch.setattr(Worker, "_add_weight_gradients", faulty)
    verified = verify_twin("1f1b", twin, REFERENCES)
    assert not verified.passed
    assert verified.max_relative_error > 0.01


def test_a_mean_of_means_fails_only_on_ragged_masks():
    def error(twin):
        network = twin.network()
        piped = nn.PipelineCell(nn.WithLossCell(network, nn.CrossEntropyLoss()), 4)
        step = nn.TrainGradAccuStepCell(piped, nn.SGD(network.trainable_params()), return_grad=True)
        _, gradients = step(twin.tokens, twin.labels)
        return max(relative_errors(gradients, REFERENCES.unsplit(twin).gradients).values())

    assert error(healthy()) > 0.01
    assert error(replace(healthy(), labels=healthy().tokens)) < 1e-12


def test_activations_that_are_never_freed_fail(monkeypatch):
    twin, release = healthy(), Ledger.release

    def leaking(ledger, *slot):
        ledger.live_bytes += 8
        return release(ledger, *slot)

    monkeypatch.setattr(Ledger, "release", leaking)
    verified = verify_twin("1f1b", twin, REFERENCES)
    assert outcomes(verified) == {"sequential": True, "full batch": True, "memory": False}


def test_stages_that_add_in_different_orders_skip_only_the_exact_check():
    rows = ["0F0,0F1,0F2,0F3,0B3,0B2,0B1,0B0", "1F0,1B0,1F1,1B1,1F2,1B2,1F3,1B3"]
    (verified,) = verify_results(results(DIRECT, {"schedules": {"rows": rows}}))
    assert outcomes(verified) == {"sequential": None, "full batch": True, "memory": True}
    assert verified.passed


@pytest.mark.parametrize("name", ["interleaved", "dualpipe-v"])
def test_a_large_schedule_is_cut_and_says_so(name, monkeypatch):
    monkeypatch.setattr(twins, "MAX_PASSES", 12)
    large = results(DIRECT, {"schedules": name, "training.microbatches": 500})
    verification = verify_results(large)
    assert verification.passed
    assert verification[name].cut == "the first 4 of 500 micro-batches and 3 of 4 stages"
    assert "only in part" in verification.description
    assert quick_twin(large[0], full=True).cut is None


def test_the_command_exits_with_1_when_a_check_fails(cli, tmp_path, monkeypatch):
    (tmp_path / "s.yaml").write_text(repr(DIRECT))
    good = cli("verify", "s.yaml")
    assert good.code == 0
    assert "twin, not the real model" in good.out
    monkeypatch.setattr(InProcessTransport, "receive", lambda *_: np.full((1, 8, 16), np.nan))
    bad = cli("verify", "s.yaml", "--json")
    assert (bad.code, bad.json["passed"], bad.json["max_relative_error"]) == (1, False, None)


@pytest.mark.parametrize(
    "changes",
    [{"schedules": name} for name in ("dualpipe", "seq1f1b", "seqvpp", "v-min", "v-half")]
    + [{"parallel.vocab_parallel": True}],
    ids=str,
)
def test_the_newer_schedules_go_with_recomputation_zero_and_tied_embeddings(changes):
    together = {"training.recompute": "full", "parallel.zero": 3, "model.tied_embeddings": True}
    assert verify_results(results(MODELLED, together | {"cluster.devices": 8} | changes))


def test_the_verdict_names_what_it_did_not_cover():
    assert "costs do not name" in pipesim.verify(DIRECT).description
    (experts,) = verify_results(results(MODELLED, {"model.experts": 8}))
    assert float(re.search(r"([\d.]+)% off the full batch", experts.notes[0])[1]) > 0.1
