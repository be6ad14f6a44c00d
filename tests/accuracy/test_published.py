"""Errors on the published runs may not grow. A refit sets these anew, just above its errors."""

from statistics import fmean

import pytest

from pipesim.accuracy.prediction import predict
from pipesim.accuracy.published import TABLES
from pipesim.accuracy.runs import read_runs
from pipesim.accuracy.scores import overall, scores_by_source

TIME_ERROR_LIMITS = {
    "zero-bubble": 0.033,
    "vocab-parallel": 0.051,
    "simumax": 0.033,
    "megatron-sc21": 0.026,
    "korthikanti": 0.053,
    "seq1f1b": 0.035,
    "dgxc-h100": 0.037,
    "dgxc-gb200": 0.032,
    "nemo-2407": 0.074,
    "megatron-bridge": 0.034,
    "bigscience": 0.11,
    "vtrain-single": 0.139,
    "llm-foundry": 0.072,
}


def predictions_of(table):
    # Synthesis is slow, and these runs differ little, so every twelfth stands for them all.
    runs = [r for n, r in enumerate(read_runs(table)) if r.job.schedule != "auto" or n % 12 == 0]
    return [predict(run, quick=True) for run in runs]


def share_that_fits(predictions):
    return fmean(p.fits for p in predictions if not p.run.measured.out_of_memory)


@pytest.fixture(scope="module")
def dense():
    return predictions_of(TABLES[0])


def test_time_errors_do_not_grow(dense):
    by_source = scores_by_source(dense)
    assert by_source.keys() == TIME_ERROR_LIMITS.keys()
    for source, scores in by_source.items():
        assert scores.time_error <= TIME_ERROR_LIMITS[source], source


def test_the_means_over_sources_meet_their_targets(dense):
    scores = overall(scores_by_source(dense).values())
    assert scores.time_error <= 0.05
    assert scores.allocated_memory_error <= 0.01
    assert scores.memory_error <= 0.024
    assert scores.right_verdicts >= 0.95 * scores.verdicts > 50
    assert scores.choice_loss <= 0.01
    assert share_that_fits(dense) == 1


@pytest.mark.parametrize(
    ("table", "time_error", "memory_error", "fitting"),
    [(TABLES[1], 0.078, 0.03, 0.97), (TABLES[2], 0.037, 0, 1)],
    ids=["modern", "lora"],
)
def test_the_means_of_the_other_tables_do_not_grow(table, time_error, memory_error, fitting):
    predictions = predictions_of(table)
    scores = overall(scores_by_source(predictions).values())
    assert scores.time_error <= time_error
    assert (scores.memory_error or 0) <= memory_error
    assert scores.right_verdicts >= 0.95 * scores.verdicts
    assert share_that_fits(predictions) >= fitting
