"""LoRA, frozen layers and optimizers, against counts worked out by hand."""

import pytest

import pipesim
from pipesim.cost.price import price
from tests.builders import only_result, small_model
from tests.traffic import Flow, step_traffic

H, F, S, VOCAB, RANK = 1024, 4096, 2048, 32000, 16
LAYER = 12 * H * H + 2 * H
LORA = {"training.lora.rank": RANK}


def job_of(changes):
    return pipesim.load(small_model(changes)).jobs[0]


def costs_of(changes):
    return price(job_of(changes))


@pytest.mark.parametrize(
    ("changes", "adapters"),
    [
        ({}, RANK * (4 * H + 2 * H + 2 * (H + F))),
        ({"training.lora.targets": ["qkv"]}, RANK * 4 * H),
        ({"training.lora.targets": ["qkv"], "training.framework": "torch"}, 3 * RANK * 2 * H),
    ],
)
def test_only_adapters_have_gradients_state_and_traffic(changes, adapters):
    job = job_of(LORA | {"parallel.zero": 0} | changes)
    static = price(job).ranks[1].static_bytes
    assert static["weights"] == 2 * 2 * (LAYER + adapters)
    each = 4 + 2 * (job.framework.name == "torch")  # with the copy in DDP's buckets
    assert (static["gradients"], static["optimizer"]) == (2 * each * adapters, 2 * 12 * adapters)
    assert step_traffic(job, job.work)[Flow(1, "data", "all_reduce")] == 2 * 4 * adapters


def test_only_zero_3_shards_frozen_weights():
    def weights(zero):
        return costs_of(LORA | {"parallel.zero": zero}).ranks[1].static_bytes["weights"]

    assert weights(0) == weights(1) == weights(2) == 2 * weights(3)


@pytest.mark.parametrize(
    ("targets", "freed"), [(["qkv", "proj", "fc1", "fc2"], -4 * RANK), (["qkv"], H + F - RANK)]
)
def test_a_matrix_keeps_its_input_only_for_an_adapter(targets, freed):
    full, tuned = (costs_of(c).stages[1] for c in ({}, LORA | {"training.lora.targets": targets}))
    assert full.held.activations - tuned.held.activations == pytest.approx(2 * 2 * S * freed)


def test_lora_has_four_flops_a_parameter_and_little_to_defer():
    large = {"model.hidden": 8192, "training.lora.targets": ["qkv"]}
    costs = costs_of(LORA | large)
    per_token = 4 * (8 * 12 * 8192**2 + VOCAB * 8192) + 6 * 8 * S * 8192
    assert costs.ideal_s == pytest.approx(16 * S * per_token / 8 / 989e12, rel=2e-3)
    forward, _, _, weight_grad = costs.stages[1].times
    assert weight_grad.compute_s < 0.03 * forward.compute_s


@pytest.mark.parametrize(("framework", "later_has_backward"), [("megatron", 1), ("torch", 0)])
def test_frozen_layers_skip_their_backward_where_it_is_known_to_be_useless(
    framework, later_has_backward
):
    costs = costs_of({"training.frozen_layers": 4, "training.framework": framework})
    first, second, trained, _ = costs.stages
    assert first.times[1].compute_s == sum(first.held) == 0
    assert second.times[3].compute_s == 0 < trained.times[3].compute_s
    assert (second.times[1].compute_s > 0) == (sum(second.held) > 0) == later_has_backward
    assert [rank.static_bytes["optimizer"] > 0 for rank in costs.ranks] == [0, 0, 1, 1]


def test_a_tied_head_is_frozen_with_the_embedding():
    costs = costs_of({"training.frozen_layers": 8, "model.tied_embeddings": True})
    assert (costs.tied_exchange_s, costs.ranks[-1].static_bytes["gradients"]) == (0, 4 * H)


def test_a_balanced_split_gives_the_first_stage_the_frozen_layers():
    changes = {"model.layers": 12, "model.vocab": 1024, "parallel.pp": 2}
    changes |= {"training.frozen_layers": 9, "parallel.layers_per_stage": "balanced"}
    assert only_result(small_model(changes)).job.work.layers_per_stage == (9, 3)


def test_an_offloaded_optimizer_trades_its_state_for_time_on_the_host():
    kept, away = (costs_of({"training.offload_optimizer": flag}).ranks[1] for flag in (False, True))
    assert dict(away.static_bytes) == dict(kept.static_bytes) | {"optimizer": 0}
    assert away.update_s - kept.update_s > LAYER * 8 / 64e9  # both ways over PCIe 5


def test_muon_keeps_one_momentum_and_orthogonalises_each_matrix():
    hidden = 8192
    large = {"model.hidden": hidden, "parallel.zero": 0}
    adam, muon = (costs_of(large | {"training.optimizer": o}).ranks[1] for o in ("adam", "muon"))
    spared = adam.static_bytes["optimizer"] - muon.static_bytes["optimizer"]
    assert spared == 2 * 4 * 12 * hidden**2
    flops = 2 * 5 * sum(4 * hidden**2 * n * hidden + 2 * hidden**3 for n in (3, 1, 4, 4))
    assert 0.55 < flops / 989e12 / (muon.update_s - adam.update_s) < 0.8
