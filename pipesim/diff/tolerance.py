"""How far rounding alone moves a gradient, for each precision."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import NamedTuple

from pipesim.diff.statistics import Agreement, Side, significant_bits

_FEWEST_FOR_A_FIT = 16  # values; a factor fits fewer by chance
_WORST_OVER_USUAL = 8
_LOOSEST = 0.3  # keeps a factor of 2 apart from 1


class Precision(NamedTuple):
    name: str
    bits: int
    growth: float  # how many roundings' worth of error a forward and backward pass may gather
    smallest: float  # values under this are flushed to zero

    def tolerance(self, microbatches: int) -> float:
        """Each addition to an accumulator rounds once, and such errors add like a random walk."""
        return 2.0**-self.bits * (self.growth + math.sqrt(microbatches))


# The wide formats also do the long sums inside matrix products, which 16-bit kernels do in float32.
PRECISIONS = {
    "bfloat16": Precision("bfloat16", 8, 16, 2.0**-126),
    "float16": Precision("float16", 11, 32, 2.0**-24),
    "float32": Precision("float32", 24, 2**11, 2.0**-126),
    "float64": Precision("float64", 53, 2**20, 2.0**-1022),
}
SCENARIO_DTYPES = {"bf16": "bfloat16", "fp8": "bfloat16", "fp16": "float16", "fp32": "float32"}


def coarsest(*names: str | None) -> Precision:
    known = [PRECISIONS[name] for name in names if name in PRECISIONS]
    return min(known, key=lambda precision: precision.bits, default=PRECISIONS["float64"])


def widened_from(sides: Iterable[Side]) -> str | None:
    """The format whose bits a dump's values fill exactly, as after `.float()` on bfloat16."""
    bits = significant_bits(reduce(or_, (side.bits_used for side in sides), 0))
    return next((name for name, precision in PRECISIONS.items() if precision.bits == bits), None)


class Ratio(NamedTuple):
    value: float
    slack: float  # relative

    def matches(self, factor: float) -> bool:
        return abs(self.value - factor) <= self.slack * abs(factor)

    def over(self, other: Ratio) -> Ratio:
        return Ratio(self.value / other.value, self.slack + other.slack)

    def __str__(self) -> str:
        if 0 < self.value < 0.9 and self.matches(1 / round(1 / self.value)):
            return f"1/{round(1 / self.value):,}"
        whole = round(self.value)
        return f"{whole:,}" if abs(whole) > 1 and self.matches(whole) else f"{self.value:.5g}"


class Tolerance(NamedTuple):
    precision: Precision
    microbatches: int
    usual_scatter: float  # the median over the dump

    @property
    def relative(self) -> float:
        """A trained model has a few gradients that cancel, and round far worse than the rest."""
        usual = self.precision.tolerance(self.microbatches)
        if self.usual_scatter > usual:
            return usual
        return max(usual, min(_WORST_OVER_USUAL * self.usual_scatter, _LOOSEST))

    def accepts(self, found: Agreement) -> bool:
        """Whether the two differ by no more than rounding, in norm and in every element."""
        if found.largest_difference <= self.precision.smallest * self.microbatches:
            return True
        ratio = self.ratio(found)  # rounding scatters, so even a small factor shows
        return found.error <= self.relative and (ratio is None or ratio.matches(1))

    def ratio(self, found: Agreement) -> Ratio | None:
        """The factor between the two, if there is one, and how far rounding may have moved it."""
        if not found.ratio or found.scatter > self.relative:
            return None
        if found.size < _FEWEST_FOR_A_FIT:
            return Ratio(found.ratio, self.relative)
        scatter = max(found.scatter, min(self.usual_scatter, self.relative))
        slack = 2 * scatter + self.precision.tolerance(self.microbatches) / 8
        return Ratio(found.ratio, min(slack, self.relative))
