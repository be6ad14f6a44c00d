"""Memory against closed forms from the papers, and against numbers that users have reported."""

from itertools import accumulate

import pytest

import pipesim
from pipesim.accuracy.prediction import predict
from pipesim.accuracy.published import published_runs
from pipesim.cost.price import price
from pipesim.spec.section import preset_names
from pipesim.units import GIB
from tests.builders import only_result, small_model

H, S, HEADS = 1024, 2048, 8


def costs_of(changes):
    return price(pipesim.load(small_model(changes)).jobs[0])


@pytest.mark.parametrize(
    ("changes", "per_value"),
    [
        ({"parallel.tp": 1}, 34 + 5 * HEADS * S / H),
        ({}, 10 + (24 + 5 * HEADS * S / H) / 2),
        ({"parallel.sequence_parallel": True}, (34 + 5 * HEADS * S / H) / 2),
        ({"training.recompute": "selective"}, 10 + 24 / 2),
        ({"training.recompute": "selective", "parallel.sequence_parallel": True}, 34 / 2),
        ({"training.recompute": "full"}, 2),
    ],
)
def test_activations_are_those_of_korthikanti_table_2(changes, per_value):
    framework = {"preset": "megatron-2022", "extra_saved_bytes": 0}
    middle = costs_of({"training.framework": framework, "parallel.tp": 2} | changes).stages[1]
    assert middle.held.activations == 2 * S * H * per_value


def test_a_weight_gradient_waits_with_32_bytes_a_value_as_in_the_zero_bubble_paper():
    assert costs_of({}).stages[1].kept_for_weight.activations == 2 * 32 * S * H


@pytest.mark.parametrize(("zero", "each"), [(0, 16), (1, 4 + 12 / 8), (2, 2 + 14 / 8), (3, 16 / 8)])
def test_model_state_is_that_of_the_zero_paper(zero, each):
    changes = {"parallel.pp": 1, "parallel.zero": zero, "training.dtype": "fp16"}
    scenario = pipesim.load(small_model(changes))
    static = dict(price(scenario.jobs[0]).ranks[0].static_bytes)
    assert static.pop("buffers") > 0
    assert sum(static.values()) == pytest.approx(each * scenario.model.parameters)


@pytest.mark.parametrize("model", preset_names("models"))
def test_the_ranks_hold_every_parameter_of_a_preset_once(model):
    framework = {"preset": "megatron", "vocab_multiple": 1}
    changes = {"model": model, "training.framework": framework, "parallel.pp": 2}
    scenario = pipesim.load(small_model(changes | {"schedules": "zb-v"}))  # ends on one rank
    weights = sum(rank.static_bytes["weights"] for rank in price(scenario.jobs[0]).ranks)
    assert weights == 2 * scenario.model.parameters


def test_a_tied_table_is_held_and_summed_on_both_ends():
    tied, untied = (costs_of({"model.tied_embeddings": flag}) for flag in (True, False))
    assert tied.ranks[-1].static_bytes == untied.ranks[-1].static_bytes
    assert (tied.tied_exchange_bytes, untied.tied_exchange_bytes) == (32000 * H * 4, 0)


def test_expert_parallelism_divides_only_the_routed_experts():
    moe = {"model": "mixtral-8x7b", "parallel.pp": 1}
    whole, split = (costs_of(moe | {"parallel.ep": ep}).ranks[0].static_bytes for ep in (1, 8))
    routed = 32 * 8 * 3 * 4096 * 14336
    assert whole["weights"] - split["weights"] == 2 * routed * 7 / 8
    assert whole["optimizer"] == split["optimizer"]  # fewer replicas share each expert's state


def test_shard_groups_and_thresholds_leave_more_on_a_device():
    def optimizer(changes):
        return costs_of({"parallel.pp": 1} | changes).ranks[0].static_bytes["optimizer"]

    assert optimizer({"parallel.zero_group": 2}) == 4 * optimizer({})
    norms = 17 * H
    assert optimizer({"parallel.zero_threshold_kib": 64}) - optimizer({}) == 12 * norms * 7 / 8
    assert optimizer({"parallel.zero_threshold_kib": 1e9}) == optimizer({"parallel.zero": 0})


def test_logits_are_a_part_of_their_own():
    """verl#7826: 9,216 tokens of a vocabulary of 248,320 at tp 2 are 2.13 GiB."""
    changes = {"model.vocab": 248320, "training.seq_len": 9216, "parallel.tp": 2}
    fused, unfused = (costs_of(changes | {"training.fused_loss": f}).stages for f in (True, False))
    assert fused[-1].held.logits / GIB == pytest.approx(2.13, abs=0.02)
    assert unfused[-1].held.logits / GIB == pytest.approx(2 * 2.13, abs=0.03)
    assert fused[0].held.logits == 0


def peak_of(stage):
    return sum(stage.held) + max(map(sum, stage.scratch))


@pytest.mark.parametrize("chunks", [1, 4])
def test_the_loss_in_torch_peaks_where_pytorchs_allocator_does(chunks):
    torch = pytest.importorskip("torch")
    tokens, vocab, hidden = 512, 8192, 8
    head = torch.nn.Linear(hidden, vocab, bias=False, dtype=torch.bfloat16)
    inputs = torch.randn(tokens, hidden, dtype=torch.bfloat16, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        for part in inputs.chunk(chunks):
            labels = torch.zeros(len(part), dtype=torch.long)
            torch.nn.functional.cross_entropy(head(part).float(), labels).backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    measured = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    changes = {"model.vocab": vocab, "model.hidden": hidden, "training.seq_len": tokens}
    changes |= {"training.framework": "torch", "training.loss_chunks": chunks}
    assert peak_of(costs_of(changes).stages[-1]) == pytest.approx(measured, rel=0.05)


def test_torchtitan_reserved_a_little_more_than_is_predicted():
    """No fit has seen these readings, of which a quarter to a half is the loss."""
    for run in published_runs():
        if reserved_gib := {"torchtitan-0002": 62.0, "torchtitan-0005": 67.6}.get(run.id):
            assert 0.85 < predict(run, quick=True).memory_gib / reserved_gib <= 1


def test_megatrons_own_fusion_saves_time_and_no_memory():
    default, unfused = (costs_of({"training.fused_loss": f}).stages[-1] for f in (None, False))
    assert peak_of(default) == peak_of(unfused)
    assert default.times[0].total_s < unfused.times[0].total_s


def test_a_loss_in_chunks_defers_no_weight_gradient_and_does_the_same_arithmetic():
    whole, cut = (costs_of({"training.loss_chunks": chunks}) for chunks in (1, 8))
    assert whole.stages[-1].kept_for_weight.logits > 2 * S * 32000
    assert cut.stages[-1].kept_for_weight.logits == 0
    assert cut.ideal_s == pytest.approx(whole.ideal_s)
    assert cut.stages[-1].times[1].compute_s > whole.stages[-1].times[1].compute_s


@pytest.mark.parametrize(
    ("training", "each"),
    [
        ({"moment_dtype": "bf16"}, 2 + 4 + (2 + 4) / 8),  # the precision-aware optimizer
        ({"moment_dtype": "bf16", "master_dtype": "fp32"}, 2 + 4 + (4 + 4) / 8),
        ({"master_dtype": "None", "gradient_dtype": "bf16"}, 2 + 2 + 8 / 8),
    ],
)
def test_master_weights_take_the_bytes_of_their_type(training, each):
    changes = {"parallel.pp": 1} | {f"training.{key}": value for key, value in training.items()}
    rank = costs_of(changes).ranks[0]
    state = sum(rank.static_bytes[part] for part in ("weights", "gradients", "optimizer"))
    assert state == pytest.approx(each * pipesim.load(small_model()).model.parameters)
    assert rank.update_scratch_bytes == 0


def test_recomputing_holds_the_inputs_and_one_whole_layer_at_the_peak():
    """Megatron-LM#1226."""
    whole, redone = (costs_of({"training.recompute": r}).stages[1] for r in ("none", "full"))
    layer, layer_input = whole.held.activations / 2, 2 * S * H
    peaks = [sum(stage.held) + sum(stage.scratch[1]) for stage in (whole, redone)]
    assert peaks[0] - peaks[1] == pytest.approx(layer - layer_input)


def test_llama2_7b_as_measured_by_a_user():
    """Megatron-LM#482: 69.1 GB at micro-batch 2, dp 8, pp 2. Length and counter are assumed."""
    changes = {"model": "llama2-7b", "cluster.devices": 16, "parallel.pp": 2}
    batch = {"training.seq_len": 4096, "training.micro_batch": 2, "training.global_batch": 256}
    old = {"training.framework": "megatron-2022", "training.flash_attention": True}
    result = only_result(small_model(changes | batch | old))
    assert result.memory[0].device_bytes / GIB == pytest.approx(69.1, rel=0.1)


def test_torchs_ddp_keeps_a_copy_of_each_gradient_in_its_buckets():
    def per_weight(devices):
        changes = {"training.framework": "torch", "parallel.zero": 0, "cluster.devices": devices}
        static = costs_of(changes).ranks[1].static_bytes
        return static["gradients"] / (static["weights"] / 2)

    assert (per_weight(4), per_weight(8)) == (4, 4 + 2)


@pytest.mark.parametrize("pieces", ["equal", "balanced"])
def test_a_cut_sequence_carries_the_gradients_of_its_keys_and_values(pieces):
    def buffers(layers):
        entry = {"name": "seq1f1b", "splits": 4, "pieces": pieces}
        changes = {"schedules": [entry], "model.layers": 4 * layers, "model.vocab": 128}
        changes["training.framework"] = {"preset": "megatron", "placeholder_gradients": False}
        return costs_of(changes).ranks[1].static_bytes["buffers"]

    assert buffers(3) - buffers(2) == pytest.approx(2 * 2 * S * H, rel=0.01)


def test_torch_keeps_a_receive_buffer_for_every_microbatch():
    few, many = (
        costs_of({"training.framework": "torch", "training.global_batch": batch}).ranks[1]
        for batch in (16, 32)
    )
    more = many.static_bytes["buffers"] - few.static_bytes["buffers"]
    assert more == pytest.approx(8 * 2 * (2 * S * H))


@pytest.mark.parametrize(
    ("changes", "each"),
    [({}, 2), ({"parallel.zero": 0}, 4), ({"training.framework.fp8_weight_copies": True}, 4)],
)
def test_fp8_weights_replace_the_others_only_where_megatron_gathers_them(changes, each):
    plain, fp8 = (costs_of(changes | {"training.dtype": d}).ranks[1] for d in ("bf16", "fp8"))
    assert fp8.static_bytes["weights"] == plain.static_bytes["weights"] * each / 2


@pytest.mark.parametrize("pp", [1, 2, 4])
def test_a_higher_zero_level_never_takes_more_memory_in_torch(pp):
    changes = {"training.framework": "torch", "parallel.pp": pp, "model": "llama3-8b"}
    results = [only_result(small_model(changes | {"parallel.zero": zero})) for zero in range(4)]
    peaks = [max(rank.peak_bytes for rank in result.memory) for result in results]
    assert peaks == sorted(peaks, reverse=True)
