"""Ranges around a prediction, from the errors on sources that were left out of the fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from pipesim.accuracy.prediction import Prediction
from pipesim.accuracy.runs import Run
from pipesim.accuracy.scores import grouped
from pipesim.cost.evidence import job_kind

COVERAGE = 0.8
Errors = Mapping[str, Sequence[float]]  # by source: predicted over measured, less one


def errors_by_source(
    predictions: Iterable[Prediction], error_of: Callable[[Prediction], float | None]
) -> Errors:
    known = [(p.run.source, error) for p in predictions if (error := error_of(p)) is not None]
    sources = grouped(known, lambda pair: pair[0])
    return {source: [error for _, error in pairs] for source, pairs in sources.items()}


def time_range(errors: Errors) -> tuple[float, float]:
    """A new source is one more, and may be the furthest out, so few sources need a wider range."""
    return factor_range(errors, min(1.0, COVERAGE * (len(errors) + 1) / len(errors)))


def factor_range(errors: Errors, share: float = COVERAGE) -> tuple[float, float]:
    """The factors on a prediction that enclose `share` of measurements, sources weighing alike.

    It always holds the prediction itself.
    """
    factors = np.concatenate([1 / (1 + np.array(own)) for own in errors.values()])
    weights = np.concatenate([np.full(len(own), 1 / len(own)) for own in errors.values()])
    tails = [(1 - share) / 2, (1 + share) / 2]
    low, high = np.quantile(factors, tails, weights=weights, method="inverted_cdf").tolist()
    return min(low, 1.0), max(high, 1.0)


def time_errors_by_kind(predictions: Iterable[Prediction]) -> dict[str, Errors]:
    kinds = grouped(predictions, lambda prediction: job_kind(prediction.run.work))
    return {kind: errors_by_source(own, lambda p: p.time_error) for kind, own in kinds.items()}


def coverage(predictions: Sequence[Prediction]) -> dict[Run, bool]:
    """Whether each timed run is inside a range made from the other sources of its kind alone."""
    inside, errors = dict[Run, bool](), time_errors_by_kind(predictions)
    for (kind, source), own in grouped(predictions, _kind_and_source).items():
        others = {other: e for other, e in errors[kind].items() if other != source}
        low, high = time_range(others or errors[kind])
        timed = [(p.run, p.time_error) for p in own if p.time_error is not None]
        inside |= {run: low <= 1 / (1 + error) <= high for run, error in timed}
    return inside


def _kind_and_source(prediction: Prediction) -> tuple[str, str]:
    return job_kind(prediction.run.work), prediction.run.source
