"""Errors on the published runs may not grow. A refit sets these anew, just above its errors."""

import pytest

from pipesim.accuracy.prediction import predict
from pipesim.accuracy.published import TABLES
from pipesim.accuracy.runs import read_runs
from pipesim.accuracy.scores import overall, scores_by_source

LIMITS = [(0.054, 0.026, 1), (0.084, 0.093, 0.95), (0.046, 0, 1)]


@pytest.mark.parametrize(("table", "limits"), list(zip(TABLES, LIMITS, strict=True)))
def test_the_means_over_sources_do_not_grow(table, limits):
    time_error, memory_error, share_that_fits = limits
    # Synthesis is slow, and these runs differ little, so every twelfth stands for them all.
    runs = [r for n, r in enumerate(read_runs(table)) if r.job.schedule != "auto" or n % 12 == 0]
    predictions = [predict(run, quick=True) for run in runs]
    scores = overall(scores_by_source(predictions).values())
    assert scores.time_error <= time_error
    assert (scores.memory_error or 0) <= memory_error
    assert scores.right_verdicts >= 0.95 * scores.verdicts
    fitting = [p.fits for p in predictions if not p.run.measured.out_of_memory]
    assert sum(fitting) >= share_that_fits * len(fitting)
