import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipesim.diff.names import stage_of

BF16 = ml_dtypes.bfloat16
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = ["model.tied_embeddings=true"]


def scaled(gradients, factor):
    of = factor if callable(factor) else lambda name: factor
    return {name: (g.astype(float) * of(name)).astype(g.dtype) for name, g in gradients.items()}


def noisy(gradients, share, dtype=np.float32):
    random = np.random.default_rng(99)
    return {
        n: (g + share * random.normal(size=g.shape)).astype(dtype) for n, g in gradients.items()
    }


def only_finding(outcome):
    assert (outcome.code, outcome.json["equal"]) == (1, False)
    (finding,) = outcome.json["findings"]
    return finding


def test_equal_dumps_have_no_findings(diff, gradients):
    outcome = diff(gradients(), gradients(), scenario=None)
    assert outcome.code == 0
    assert {"version": 1, "equal": True, "findings": []}.items() <= outcome.json.items()


@pytest.mark.parametrize("dtype", [np.float64, np.float32, BF16])
@pytest.mark.parametrize(
    ("factor", "kind", "words"),
    [
        (8, "microbatches_summed", "8 micro-batches were summed"),
        (1 / 8, "microbatches_divided_twice", "divided twice by the 8"),
        (3, "dp_division_missing", "data-parallel size 3 is missing"),
        (1 / 3, "dp_division_extra", "extra division"),
        (24, "microbatches_summed", "and the division by the data-parallel size"),
        (65536, "loss_scale", "65,536 was left in"),
        (2400, "token_count", "2,400 tokens of the batch"),
        (2011, "token_count", "unmasked tokens"),
        (100, "token_count", "100 tokens of a micro-batch"),
        (2, "microbatch_count", "8 here and 4 in the reference"),
        (1.37, "unknown", "no known cause"),
        (1.04, "unknown", "no known cause"),
        (-1, "unknown", "no known cause"),
    ],
)
def test_a_common_factor_is_named(diff, gradients, dtype, factor, kind, words):
    reference = gradients(dtype=dtype)
    finding = only_finding(diff(reference, scaled(reference, factor)))
    assert (finding["kind"], set(finding["parameters"])) == (kind, set(reference))
    assert finding["ratio"] == pytest.approx(factor, rel=2e-3)
    assert words in finding["cause"]


def test_a_norm_four_times_higher_is_the_four_accumulation_steps(diff, gradients):
    outcome = diff(gradients(), scaled(gradients(), 4), scenario=["training.global_batch=12"])
    assert only_finding(outcome)["kind"] == "microbatches_summed"


def test_a_quarter_of_the_gradient_on_four_replicas_is_an_extra_division(diff, gradients):
    sizes = ["cluster.devices=16", "training.global_batch=32"]
    finding = only_finding(diff(gradients(), scaled(gradients(), 0.25), scenario=sizes))
    assert (finding["kind"], finding["ratio"]) == ("dp_division_extra", 0.25)


def test_a_ragged_count_of_tokens_is_named(diff, gradients):
    finding = only_finding(diff(gradients(), scaled(gradients(), 1871)))
    assert "1,871 unmasked tokens" in finding["cause"]


def test_sizes_that_coincide_give_both_causes(diff, gradients):
    outcome = diff(gradients(), scaled(gradients(), 3), scenario=["training.global_batch=9"])
    cause = only_finding(outcome)["cause"]
    assert "summed, not averaged; or the division by the data-parallel size 3" in cause


def test_without_a_scenario_a_factor_is_given_but_not_named(diff, gradients):
    finding = only_finding(diff(gradients(), scaled(gradients(), 8), scenario=None))
    assert (finding["kind"], finding["ratio"]) == ("unknown", 8)
    assert "--scenario" in finding["cause"]


@pytest.mark.parametrize("scenario", [["parallel.pp=2", "cluster.devices=6"], None])
def test_two_stages_and_eight_microbatches_give_an_eighth_and_one(diff, gradients, scenario):
    candidate = scaled(gradients(), lambda name: (1 / 8, 1)[stage_of(name, [4, 4])])
    outcome = diff(gradients(), candidate, scenario=scenario)
    finding = only_finding(outcome)
    assert (finding["kind"], finding["ratio"]) == ("stage_boundary", 0.125)
    assert outcome.json["stage_ratios"] == (scenario and [0.125, 1])


@pytest.mark.parametrize(
    ("split", "change"),
    [
        ([3, 0, 4, 1], "parallel.layers_per_stage=[3,0,4,1]"),
        ([1] * 8, "schedules=[1f1b, interleaved]"),
    ],
)
def test_boundaries_follow_the_scenarios_own_split(diff, gradients, split, change):
    last = len(split) - 1
    candidate = scaled(gradients(dtype=BF16), lambda name: 3.0 ** (stage_of(name, split) - last))
    findings = diff(gradients(), candidate, scenario=[change]).json["findings"]
    assert [f["stages"] for f in findings] == [[s] for s in range(last) if split[s]]
    assert all("division by 3 (the data-parallel size)" in f["cause"] for f in findings)


def test_a_boundary_fault_and_a_loss_scale_are_told_apart(diff, gradients):
    candidate = scaled(gradients(), lambda name: 4096 * 8.0 ** (stage_of(name, [2] * 4) - 3))
    kinds = [finding["kind"] for finding in diff(gradients(), candidate).json["findings"]]
    assert kinds == ["stage_boundary"] * 3 + ["loss_scale"]


def test_one_odd_stage_is_no_boundary_fault(diff, gradients):
    candidate = scaled(gradients(), lambda name: 3 if stage_of(name, [2] * 4) == 1 else 1)
    finding = only_finding(diff(gradients(), candidate))
    assert (finding["kind"], finding["stages"]) == ("dp_division_missing", [1])


@pytest.mark.parametrize("reference_lists_both", [False, True])
def test_tied_copies(diff, gradients, reference_lists_both):
    parts = [gradients(seed)[HEAD] for seed in range(4)]  # embedding and head on two replicas
    right = sum(parts) / 2
    reference = gradients() | {EMBEDDING: right, HEAD: right}
    if not reference_lists_both:
        del reference[HEAD]

    def outcome(first, last):
        return diff(reference, reference | {EMBEDDING: first, HEAD: last}, scenario=TIED)

    assert outcome(right, right).json["equal"]
    for copies, words in [
        (((parts[0] + parts[1]) / 2, (parts[2] + parts[3]) / 2), "not exchanged"),
        ((right / 2, right / 2), "averaged, not summed"),
        ((parts[0] + (parts[2] + parts[3]) / 2, right), "differ from each other"),
    ]:
        finding = only_finding(outcome(*copies))
        assert (finding["kind"], finding["parameters"]) == ("tied", [EMBEDDING, HEAD])
        assert words in finding["cause"]


@pytest.mark.parametrize(("scenario", "kind"), [(TIED, "tied"), ([], "unknown")])
def test_one_tied_copy_alone_is_suspected_only_in_a_tied_model(diff, gradients, scenario, kind):
    candidate = gradients()
    reference = candidate | {EMBEDDING: candidate[EMBEDDING] + candidate.pop(HEAD)}
    reference.pop(HEAD, None)
    assert only_finding(diff(reference, candidate, scenario=scenario))["kind"] == kind


def test_missing_zero_and_not_finite_gradients(diff, gradients):
    candidate = gradients()
    names = list(candidate)
    del candidate[names[1]]
    candidate[names[2]][:] = 0
    candidate[names[4]][0, :2] = np.nan, np.inf
    findings = diff(gradients(), candidate).json["findings"]
    assert [(f["kind"], f["parameters"], f["ratio"]) for f in findings] == [
        ("not_finite", [names[4]], None),
        ("missing", [names[1]], None),
        ("missing", [names[2]], 0),
    ]


def test_nan_in_both_dumps_is_not_equality(diff, gradients):
    both = gradients()
    both[HEAD][0, 0] = np.nan
    assert "the reference has 1 NaN" in only_finding(diff(both, both))["cause"]


@pytest.mark.parametrize("damage", ["one element", "rows swapped"])
def test_damage_that_norms_hide_is_found_and_left_unexplained(diff, gradients, damage):
    candidate, name = gradients(), "model.layers.3.mlp.up_proj.weight"
    if damage == "one element":
        candidate[name][5, 5] += 0.002
    else:
        candidate[name] = candidate[name][::-1]
    finding = only_finding(diff(gradients(), candidate))
    assert (finding["kind"], finding["parameters"], finding["ratio"]) == ("unknown", [name], None)


def test_tolerance_follows_the_stored_the_widened_and_the_stated_precision(diff, gradients):
    reference, rounded = gradients(), noisy(gradients(), 0.01, BF16)
    widened = {name: gradient.astype(np.float32) for name, gradient in rounded.items()}
    accumulated = noisy(reference, 0.01)
    for outcome in (
        diff(reference, rounded, scenario=None),
        diff(reference, widened, scenario=None),
        diff(reference, accumulated, scenario=["training.dtype=bf16"]),
        diff(reference, accumulated, "--dtype", "BF16", scenario=None),
    ):
        assert (outcome.code, outcome.json["findings"]) == (0, [])
        assert "rounding" in outcome.json["summary"]
    assert only_finding(diff(reference, accumulated, scenario=None))["kind"] == "rounding"
    assert only_finding(diff(reference, accumulated))["kind"] == "unknown"
    assert only_finding(diff(reference, noisy(reference, 0.3, BF16)))["kind"] == "unknown"


def test_the_noise_in_a_bias_whose_gradient_is_zero_raises_no_alarm(diff, gradients):
    name = "model.layers.0.k_proj.bias"
    reference, candidate = (gradients() | {name: 1e-7 * gradients(s)[HEAD][0]} for s in (1, 2))
    assert diff(reference, candidate).json["equal"]
    assert only_finding(diff(reference, scaled(candidate, 65536)))["kind"] == "loss_scale"
    assert not diff(reference, candidate | {name: candidate[name] * 1e6}).json["equal"]


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ([0, 0, 0, 1], "micro-batches 0, 1, 2 are missing"),
        ([1, 0, 1, 1], "micro-batch 1 is missing"),
        # Two passes of m = 2, the buffer divided by m after each: m^-2 and m^-1, against 1/4.
        ([1, 1, 2, 2], "count 1, 1, 2, 2 times"),
        # A mean of means over 10, 20, 30 and 40 tokens.
        ([2.5, 1.25, 25 / 30, 0.625], "count 2.5, 1.25, 0.833, 0.625 times"),
    ],
)
def test_the_weight_of_each_microbatch_is_recovered(diff, gradients, tmp_path, weights, words):
    parts = [gradients(seed) for seed in range(4)]
    (tmp_path / "parts").mkdir()
    for number, part in zip((8, 9, 10, 11), parts, strict=True):
        np.savez(tmp_path / "parts" / f"{number}.npz", **scaled(part, number))

    def total(weights):
        return {n: sum(w * p[n] for w, p in zip(weights, parts, strict=True)) for n in parts[0]}

    reference = total([1] * 4)
    finding = only_finding(diff(reference, total(weights), "--microbatches", "parts"))
    assert words in finding["cause"]
    assert finding["microbatch_weights"] == pytest.approx(weights, abs=1e-5)
    assert "--microbatches" in only_finding(diff(reference, total(weights)))["cause"]
    assert (
        only_finding(diff(reference, gradients(7), "--microbatches", "parts"))["kind"] == "unknown"
    )


def test_the_text_gives_cause_ratio_stages_and_names(diff, gradients):
    candidate = scaled(gradients(), lambda name: 8.0 ** (stage_of(name, [2] * 4) - 3))
    text = diff(gradients(), candidate, as_json=False).out
    assert text.startswith("13 of 19 gradients differ.")
    assert "A division by 8 (the number of micro-batches) is repeated" in text
    assert "by stage: 0.001953, 0.01562, 0.125, 1" in text


@pytest.mark.parametrize(
    ("first", "layer", "last"),
    [
        (
            ["module.embedding.word_embeddings.weight", "embedding.position_embeddings.weight"],
            "module.module.decoder.layers.{}.self_attention.linear_qkv.layer_norm_weight",
            ["decoder.final_layernorm.weight", "output_layer.weight"],
        ),
        (
            ["transformer.wte.weight", "wpe.weight", "gpt_neox.embed_in.weight"],
            "transformer.h.{}.attn.c_attn.weight",
            ["transformer.ln_f.bias", "lm_head.weight", "embed_out.weight"],
        ),
        (
            ["tok_embeddings.weight"],
            "layers.{}._checkpoint_wrapped_module.moe.experts.7.w1",
            ["norm.weight", "output.weight"],
        ),
        (
            ["model.tok_embeddings.embedding_weight", "backbone.embedding.embedding_table"],
            "backbone.blocks.{}.output.projection.weight",
            ["model.norm_out.weight", "backbone.layernorm.gamma", "head.weight"],
        ),
        ([], "{}.weight", []),
    ],
)
@given(split=st.lists(st.integers(0, 12), min_size=1, max_size=5))
def test_each_frameworks_names_are_placed_on_stages(first, layer, last, split):
    homes = [stage for stage, count in enumerate(split) for _ in range(count)]
    names = [*first, *map(layer.format, range(len(homes))), *last]
    expected = [0] * len(first) + homes + [len(split) - 1] * len(last)
    assert [stage_of(name, split) for name in names] == expected


@pytest.mark.parametrize(("usual", "is_equal"), [(0.05, True), (0.01, False)])
def test_one_noisy_gradient_is_excused_only_in_a_noisy_dump(diff, gradients, usual, is_equal):
    name = "model.layers.3.mlp.up_proj.weight"
    candidate = noisy(gradients(), usual, BF16) | {name: noisy(gradients(), 0.37, BF16)[name]}
    document = diff(gradients(), candidate).json
    assert (document["equal"], "1 noisier" in document["summary"]) == (is_equal, is_equal)
    kinds = [f["kind"] for f in diff(gradients(), scaled(candidate, 8)).json["findings"]]
    assert kinds == ["microbatches_summed"] + ["unknown"] * (not is_equal)


def with_experts(gradients):
    random, parts = np.random.default_rng(1), ("gate", "experts.0.up_proj", "experts.1.up_proj")
    names = [f"model.layers.{layer}.mlp.{part}.weight" for layer in range(8) for part in parts]
    return gradients | {name: random.normal(size=(8, 16)).astype(np.float32) for name in names}


def test_the_parameters_that_differ_choose_the_cause(diff, gradients):
    right = with_experts(gradients())
    other = {name: g + 0.04 * np.roll(g, 1) for name, g in right.items()}
    experts = ("model.experts=6", "parallel.ep=3")

    def cause(candidate, *scenario):
        return only_finding(diff(right, right | candidate, scenario=scenario))

    found = cause({name: 3 * g for name, g in right.items() if "experts" in name}, *experts)
    assert found["kind"] == "expert_factor" and "data-parallel size" not in found["cause"]
    norms = {name: g for name, g in other.items() if "norm" in name}
    assert cause(norms, "parallel.tp=2", "cluster.devices=24")["kind"] == "partial_sum"
    after = ("layers.7.mlp.experts", "lm_head", "model.norm")
    before = {name: g for name, g in other.items() if not any(part in name for part in after)}
    assert cause(before, *experts)["kind"] == "balancing_loss"


def test_every_cause_that_fits_is_named(diff, gradients):
    outcome = diff(
        gradients(),
        scaled(gradients(), 2),
        scenario=["cluster.devices=8", "training.global_batch=16"],
    )
    cause = only_finding(outcome)["cause"]
    assert "data-parallel size 2" in cause and "8 here and 4 in the reference" in cause


def test_adapters_on_experts_alone_can_show_a_mistake_of_the_whole_step(diff):
    adapter = "model.layers.0.mlp.experts.0.up_proj.lora_{}.weight".format
    values = np.random.default_rng(0).normal(size=(8, 8))
    reference = {adapter("A"): np.zeros((8, 8)), adapter("B"): values}
    assert only_finding(diff(reference, scaled(reference, 8)))["kind"] == "microbatches_summed"
