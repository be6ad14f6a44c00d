"""How much error each precision adds to a step's gradients, so that a bug can be told from it.

Each micro-batch's gradient is computed once, in the twin's precision. It is then rounded to each
format and added to an accumulator of that format, as a framework does, and to an exact one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import Any

import numpy as np

from pipesim import nn
from pipesim.nn.parallel.context import ParallelContext
from pipesim.runtime.precision import Array, bfloat16
from pipesim.schedule.actions import Ints
from pipesim.sim.result import Result
from pipesim.verification.checks import Gradients, relative_errors
from pipesim.verification.twin import PADDING, Twin, ragged_batch, twin_of

FORMATS: dict[str, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": bfloat16}
MAX_MICROBATCHES = 2048  # a few seconds on the twin
_FLOAT16_PEAK = 2.0**10  # where the loss scale puts the largest gradient; 2^16 overflows


@dataclass(frozen=True)
class Errors:
    """Of max|gradient − exact| / max|exact| over the parameters."""

    typical: float  # the median
    largest: float

    @classmethod
    def of(cls, gradients: Gradients, exact: Gradients, scale: float = 1.0) -> Errors:
        errors = [
            relative_errors({name: gradients[name].astype(np.float64) / scale}, {name: right})[name]
            for name, right in exact.items()
        ]
        return cls(median(errors), max(errors))


@dataclass(frozen=True)
class PrecisionReport:
    microbatches: int
    scenario_microbatches: int
    accumulation: dict[str, Errors]  # the sum over the micro-batches in each format
    computation: dict[str, Errors]  # the passes in each format, and their sum in float32
    lost_microbatch: Errors  # for scale: the smallest of the usual bugs

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def precision_report(
    result: Result, make_twin: Callable[[Result], Twin] | None = None, *, full: bool = False
) -> PrecisionReport:
    """For one replica. Real weights run as many micro-batches as their verification does."""
    wanted = result.schedule.microbatches
    if make_twin:
        twin = make_twin(result)
        count = twin.schedule.microbatches
        tokens, labels = twin.tokens[:count], twin.labels[:count]
    else:
        twin, count = twin_of(result), wanted if full else min(wanted, MAX_MICROBATCHES)
        tokens, labels = ragged_batch(count, twin.work.seq_len)
    twin = twin.on_one_device()
    twin = replace(twin, options={**twin.options, "dropout": 0})  # each call draws new masks
    share = 1 / np.count_nonzero(labels != PADDING)
    (exact,) = _gradients(replace(twin, dtype=np.float64), tokens, labels, share, parts=1)
    peak = max(np.abs(gradient).max() for gradient in exact.values())
    scale = 2.0 ** np.floor(np.log2(_FLOAT16_PEAK / peak))
    # A key's bias has no gradient but for rounding, so it has no relative error either.
    exact = {name: g for name, g in exact.items() if np.abs(g).max() > 1e-6 * peak}
    parts = _gradients(twin, tokens, labels, share * scale, parts=count)
    accumulation, lost = _accumulate(parts, list(exact))
    computation = {}
    for name, dtype in FORMATS.items():
        (rounded,) = _gradients(twin, tokens, labels, share * scale, parts=1, dtype=dtype)
        computation[name] = Errors.of(rounded, exact, scale)
    return PrecisionReport(count, wanted, accumulation, computation, lost)


def _gradients(
    twin: Twin, tokens: Ints, labels: Ints, weight: float, parts: int, dtype: Any = None
) -> Iterator[Gradients]:
    """Those of each part's summed loss, times `weight`."""
    network = replace(twin, dtype=np.float32 if dtype else twin.dtype).network()
    if dtype:
        network.to_float(dtype)
    with_loss = nn.WithLossCell(network, nn.CrossEntropyLoss(reduction="sum"))
    still = nn.SGD(network.trainable_params(), learning_rate=0.0)
    step = nn.TrainOneStepCell(with_loss, still, sens=weight, context=ParallelContext())
    for part in zip(np.split(tokens, parts), np.split(labels, parts), strict=True):
        step(*part)
        assert step.execution
        yield step.execution.gradients


def _accumulate(parts: Iterator[Gradients], names: list[str]) -> tuple[dict[str, Errors], Errors]:
    dtypes = {**FORMATS, "exact": np.float64}
    sums: dict[str, dict[str, Array]] = {format_: {} for format_ in dtypes}
    for part in parts:
        for format_, dtype in dtypes.items():
            for name in names:
                rounded = part[name].astype(dtype)
                sums[format_][name] = rounded + sums[format_].get(name, dtype(0))
    exact = sums.pop("exact")
    without_last = {name: exact[name] - part[name] for name in names}
    errors = {format_: Errors.of(total, exact) for format_, total in sums.items()}
    return errors, Errors.of(without_last, exact)
