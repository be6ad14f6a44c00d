import pytest

import pipesim
from pipesim.report import words
from pipesim.report.heading import run_heading
from pipesim.units import format_counts


@pytest.mark.parametrize(
    ("schedules", "expected"),
    [  # (m + p - 1) × 3 = 33, and (m + (p - 1) / 2) × 3 = 28.5
        (["1f1b"], "1f1b takes 33 s a step."),
        (["1f1b", "interleaved"], "interleaved is fastest: 28.5 s, 13.6% below 1f1b."),
        (["gpipe", "1f1b"], "1f1b ties with gpipe at 33 s, in less memory."),
        (["1f1b", "1f1b"], "1f1b ties with 1f1b-2 at 33 s."),
    ],
)
def test_verdict_with_direct_costs(findings_of, schedules, expected):
    assert words.verdict(findings_of(schedules)) == expected


def test_a_schedule_that_does_not_fit_never_wins(findings_of):
    slow = {"name": "1f1b", "recompute": "full"}
    findings = findings_of(["gpipe", slow, slow], source="llama8")
    assert findings.results[0].step_time_s < findings.best.step_time_s
    assert findings.to_dict()["best"] == "1f1b"
    assert words.verdict(findings).endswith("; gpipe does not fit.")


def test_when_nothing_fits_the_nearest_miss_is_named(findings_of):
    findings = findings_of(["gpipe", "1f1b"], {"model": "llama3-70b"}, source="llama8")
    assert words.verdict(findings).startswith("No schedule fits: 1f1b comes closest")
    assert findings.to_dict()["best"] is None


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "The output head overloads the last rank (7)"),
        ({"what_if.ranks": {"rank": 7, "speed": 0.5}}, "The heaviest load is on the last rank (7)"),
        (
            {"parallel.layers_per_stage": [3] * 7 + [11]},
            "The heaviest load is on the last rank (7)",
        ),
        ({"training.frozen_layers": 28}, "The heaviest load is on the last rank (7)"),
        ({"model.mtp_layers": 1}, "The heaviest load is on the last rank (7)"),
        ({"what_if.ranks": {"rank": 2, "speed": 0.3}}, "The heaviest load is on rank 2"),
    ],
)
def test_the_head_is_blamed_only_when_it_is_the_cause(findings_of, changes, expected):
    assert words.observations(findings_of(["1f1b"], changes, "llama8"))[0].startswith(expected)


def test_equal_ranks_have_no_bottleneck(findings_of):
    assert words.observations(findings_of(["1f1b"])) == [
        "A step of 1f1b is 73% useful compute, 27% fill and drain."  # 8 and 3 of 11
    ]


def test_auto_states_its_distance_from_the_bound(findings_of):
    assert "the proven lower bound of" in words.observations(findings_of(["auto"]))[-1]


def test_a_larger_batch_is_advised_per_sample(findings_of):
    advice = {options: text for text, options in words.suggestions(findings_of(["1f1b"]))}
    # 57 s for 16 micro-batches against 33 s for 8
    assert "13.6% less time per sample (57 s a step)" in advice["--set training.microbatches=16"]


def test_a_balanced_split_is_told_with_the_recomputation_that_it_chose(findings_of):
    findings = findings_of([{"name": "gpipe", "layers_per_stage": "balanced"}], source="llama8")
    (sentence,) = (text for text in words.observations(findings) if text.startswith("The stages"))
    assert " layers" in sentence and ", and recompute " in sentence


@pytest.mark.parametrize(
    ("counts", "text"),
    [([4, 4], "4 each"), ([5, 5, 2], "5, 5, 2"), ([3] + [2] * 30 + [1], "3, 2 (30 times), 1")],
)
def test_counts_for_each_stage(counts, text):
    assert format_counts(counts) == text


@pytest.mark.parametrize(
    ("example", "said"),
    [
        ("mixed-accelerators", "on 16 × a100-80g and 16 × h100"),
        ("slow-rank", "what if: rank 3 at 70% speed"),
        ("two-datacentres", "link 3–4 at 25 Gbit/s with 10 ms more latency"),
        ("vision-encoder", "45 ms more on stage 0"),
        ("variable-lengths", "1 × 1,024 to 8,192 tokens"),
        ("jitter", "passes vary by 10%"),
    ],
)
def test_the_heading_names_each_what_if(example, said):
    assert said in " ".join(run_heading(pipesim.load(example).jobs[0]))
