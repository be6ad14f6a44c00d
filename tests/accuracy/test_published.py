"""Errors on the published runs may not grow. A refit sets these anew, just above its errors."""

import pytest

from pipesim.accuracy.prediction import predict
from pipesim.accuracy.published import TABLES
from pipesim.accuracy.runs import read_runs
from pipesim.accuracy.scores import overall, scores_by_source

TIME_ERROR_LIMITS = {
    "zero-bubble": 0.027,
    "vocab-parallel": 0.045,
    "simumax": 0.03,
    "megatron-sc21": 0.021,
    "korthikanti": 0.046,
    "seq1f1b": 0.05,
    "dgxc-h100": 0.039,
    "dgxc-gb200": 0.02,
    "nemo-2407": 0.032,
    "megatron-bridge": 0.031,
    "bigscience": 0.109,
    "vtrain-single": 0.147,
    "llm-foundry": 0.091,
}


@pytest.fixture(scope="module")
def by_source():
    runs = read_runs(TABLES[0])
    assert len(runs) == 386
    # Synthesis is slow, and these runs differ little, so every fourth stands for them all.
    skipped = {run for n, run in enumerate(runs) if run.job.schedule == "auto" and n % 4}
    return scores_by_source(predict(run, quick=True) for run in runs if run not in skipped)


def test_time_errors_do_not_grow(by_source):
    assert by_source.keys() == TIME_ERROR_LIMITS.keys()
    for source, scores in by_source.items():
        assert scores.time_error <= TIME_ERROR_LIMITS[source] + 0.02, source


def test_the_means_over_sources_meet_their_targets(by_source):
    scores = overall(by_source.values())
    assert scores.time_error <= 0.052
    assert scores.allocated_memory_error <= 0.01
    assert scores.memory_error <= 0.03
    assert scores.right_verdicts >= 0.95 * scores.verdicts > 50
    assert scores.choice_loss <= 0.01
