"""Reduces two tensors of any size to the few numbers that a diagnosis needs, in one pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipesim.sim.durations import Floats
from pipesim.tensor_files import StoredTensor

PIECE = 2**16  # values at a time: the pieces and their differences stay in the processor's cache
_FRACTION_BITS = 52


@dataclass
class Side:
    """One tensor on its own. Values that are not finite count as zero."""

    dtype: str
    squares: float = 0.0
    peak: float = 0.0
    not_finite: int = 0
    bits_used: int = 0  # the OR of all the values as float64

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)

    def add(self, values: Floats) -> None:
        peak = max(values.max(), -values.min())
        if not math.isfinite(peak):
            bad = ~np.isfinite(values)
            self.not_finite += int(bad.sum())
            values[bad] = 0
            peak = np.abs(values).max()
        self.peak = max(self.peak, float(peak))
        self.squares += float(values @ values)
        self.bits_used |= int(np.bitwise_or.reduce(values.view(np.uint64)))


@dataclass(frozen=True)
class Agreement:
    shape: tuple[int, ...]
    reference: Side
    candidate: Side
    distance: float  # the norm of candidate − reference
    largest_difference: float
    ratio: float | None  # the factor that brings the reference closest to the candidate
    leftover: float  # the norm of candidate − ratio × reference

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_finite(self) -> bool:
        return not self.reference.not_finite and not self.candidate.not_finite

    @property
    def error(self) -> float:
        """The larger of the difference's norm and its largest element, each relative."""
        if not self.largest_difference:
            return 0.0
        by_norm = _share(self.distance, self.reference.norm)
        return max(by_norm, _share(self.largest_difference, self.reference.peak))

    @property
    def scatter(self) -> float:
        """The share of the candidate that no factor explains."""
        return _share(self.leftover, self.candidate.norm)


def agreement(reference: StoredTensor, *candidates: StoredTensor) -> Agreement:
    """How well the sum of `candidates` matches the reference."""
    expected_side, actual_side = Side(reference.dtype.name), Side(candidates[0].dtype.name)
    distance_squared = largest = leftover_squared = 0.0
    ratios, weights = [], []
    with np.errstate(all="ignore"):
        for expected, actual, *others in side_by_side([reference, *candidates], PIECE):
            for other in others:
                actual += other
            expected_side.add(expected)
            actual_side.add(actual)
            difference = actual - expected
            distance_squared += float(difference @ difference)
            largest = max(largest, float(difference.max()), -float(difference.min()))
            # Fitting each piece by itself, and adding the spread of the fits afterwards, gives
            # the leftover without subtracting two large sums.
            weights.append(float(expected @ expected))
            ratios.append(float(actual @ expected) / weights[-1] if weights[-1] else 0.0)
            actual -= ratios[-1] * expected
            leftover_squared += float(actual @ actual)
        ratio = np.dot(ratios, weights) / np.sum(weights)
        leftover_squared += float(np.dot(np.square(np.subtract(ratios, ratio)), weights))
    has_ratio = math.isfinite(leftover_squared) and math.isfinite(ratio)
    return Agreement(
        shape=reference.shape,
        reference=expected_side,
        candidate=actual_side,
        distance=math.sqrt(distance_squared),
        largest_difference=largest,
        ratio=float(ratio) if has_ratio else None,
        leftover=math.sqrt(leftover_squared) if has_ratio else actual_side.norm,
    )


def side_by_side(tensors: list[StoredTensor], length: int) -> Iterator[list[Floats]]:
    for pieces in zip(*(tensor.pieces(length) for tensor in tensors), strict=True):
        yield [piece.astype(np.float64) for piece in pieces]


def significant_bits(bits_used: int) -> int:
    """How many bits of precision the values make use of."""
    fraction = bits_used | 1 << _FRACTION_BITS
    return _FRACTION_BITS + 2 - (fraction & -fraction).bit_length()


def _share(part: float, whole: float) -> float:
    return part / whole if 0 < whole < math.inf else math.inf
