"""Gradients that rounding alone puts past the tolerance, because their terms nearly cancel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import median

from pipesim.diff.factors import typical
from pipesim.diff.names import layer_of
from pipesim.diff.statistics import Agreement
from pipesim.diff.tolerance import Ratio, Tolerance

Found = Mapping[str, Agreement]
_MOST_OUTLIERS = 0.08  # of the gradients
_OUTLIER_OVER_USUAL = 10
_WORST_OUTLIER = 0.45  # a gradient that is half of what it should be is never excused


def vanishing_biases(
    suspects: Found, found: Found, ratios: Mapping[str, Ratio], tolerance: Tolerance
) -> list[str]:
    """Those whose true gradient is zero, as for attention's keys: both dumps hold only noise."""
    usual_expected = median(one.reference.peak for one in found.values())
    factor = max((abs(ratio.value) for ratio in ratios.values()), default=0)
    usual_actual = median(one.candidate.peak for one in found.values())
    noise = tolerance.relative / 4
    return [
        name
        for name, one in suspects.items()
        if len(one.shape) <= 1
        and one.reference.peak <= noise * usual_expected
        and 0 < one.candidate.peak <= noise * max(usual_actual, factor * usual_expected)
    ]


def outliers(
    suspects: Found, compared: int, ratios: Mapping[str, Ratio], tolerance: Tolerance
) -> dict[str, Ratio]:
    """The few that are far noisier than a noisy dump's usual gradient, with their layers' ratios.

    In a trained model a few channels carry huge activations, and bfloat16 garbles their gradients.
    """
    limit = min(_OUTLIER_OVER_USUAL * tolerance.usual_scatter, _WORST_OUTLIER)
    if len(suspects) > _MOST_OUTLIERS * compared or tolerance.usual_scatter > tolerance.relative:
        return {}
    by_layer: dict[int | None, list[Ratio]] = {}
    for name, ratio in ratios.items():
        by_layer.setdefault(layer_of(name), []).append(ratio)
    excused = {}
    for name, one in suspects.items():
        if one.ratio and (layer := layer_of(name)) is not None and layer in by_layer:
            shared = typical(by_layer[layer])
            miss = math.hypot(one.leftover / one.reference.norm, one.ratio - shared.value)
            if miss <= limit * abs(shared.value):
                excused[name] = shared
    return excused
