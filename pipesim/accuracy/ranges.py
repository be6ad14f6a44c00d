"""Ranges around a prediction, from the errors on sources that were left out of the fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

import numpy as np

from pipesim.accuracy.prediction import Prediction
from pipesim.accuracy.scores import grouped

COVERAGE = 0.8
Errors = Mapping[str, Sequence[float]]  # by source: predicted over measured, less one


def errors_by_source(
    predictions: Iterable[Prediction], error_of: Callable[[Prediction], float | None]
) -> Errors:
    known = [(p.run.source, error) for p in predictions if (error := error_of(p)) is not None]
    sources = grouped(known, lambda pair: pair[0])
    return {source: [error for _, error in pairs] for source, pairs in sources.items()}


def factor_range(errors: Errors) -> tuple[float, float]:
    """The factors on a prediction that enclose COVERAGE of measurements, sources weighing alike.

    It always holds the prediction itself.
    """
    factors = np.concatenate([1 / (1 + np.array(own)) for own in errors.values()])
    weights = np.concatenate([np.full(len(own), 1 / len(own)) for own in errors.values()])
    tails = [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2]
    low, high = np.quantile(factors, tails, weights=weights, method="inverted_cdf").tolist()
    return min(low, 1.0), max(high, 1.0)


def coverage(errors: Errors) -> dict[str, float]:
    """The share of each source's runs inside a range made from the other sources alone."""
    shares = {}
    for source, own in errors.items():
        low, high = factor_range({other: e for other, e in errors.items() if other != source})
        shares[source] = fmean(low <= 1 / (1 + error) <= high for error in own)
    return shares
