"""Tells how much each micro-batch counts in a gradient, given a dump of each on its own.

Dropped micro-batches, a mean of means over ragged masks and a buffer divided after every pass
all leave a weighted sum of the right parts, and least squares recovers the weights.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from pipesim.diff.findings import Finding
from pipesim.diff.pairing import Pairing, Tensors, listed, require_same_shape, under_names_of
from pipesim.diff.statistics import side_by_side
from pipesim.errors import InputError
from pipesim.sim.durations import Floats
from pipesim.tensor_files import files_in, open_tensors

MAX_MICROBATCHES = 512  # each is an open file
_VALUES_AT_ONCE = 2**21
_FIT_RESOLUTION = 1e-5  # normal equations square the rounding error of float64


@contextmanager
def open_microbatches(folder: Path, reference: Tensors) -> Iterator[list[Tensors]]:
    files = files_in(folder)
    if not 2 <= len(files) <= MAX_MICROBATCHES:
        problem = f"needs from 2 to {MAX_MICROBATCHES} dumps, one per micro-batch, not {len(files)}"
        raise InputError(problem, file=folder)
    with ExitStack() as stack:
        parts: list[Tensors] = []
        for file in files:
            parts.append(under_names_of(reference, stack.enter_context(open_tensors(file))))
            if absent := [name for name in reference if name not in parts[-1]]:
                raise InputError(f"lacks {listed(absent)}; dump what the reference has", file=file)
            for name, tensor in reference.items():
                require_same_shape(tensor, parts[-1][name])
        yield parts


def explain_weights(
    pairing: Pairing,
    stages: Iterable[Sequence[str]],
    parts: list[Tensors],
    norms: Mapping[str, float],
    tolerance: float,
) -> list[Finding]:
    """A finding for each set of stages that weight the micro-batches alike."""
    tolerance = max(tolerance, _FIT_RESOLUTION)
    fits: list[tuple[Floats, list[str]]] = []
    for names in stages:
        # Each tensor counts alike, so that a large one cannot hide a misfit of the others.
        products = sum(_products(pairing, name, parts) / norms[name] ** 2 for name in names)
        if (weights := _relative_weights(np.asarray(products), tolerance)) is None:
            continue
        slack = tolerance * np.abs(weights).max()
        if np.abs(weights - 1).max() <= slack:
            continue
        alike = next((n for w, n in fits if np.abs(w - weights).max() <= slack), None)
        if alike is None:
            fits.append((weights, list(names)))
        else:
            alike += names
    return [
        Finding(tuple(names), None, "microbatch_weights", _cause(w, tolerance), tuple(w.tolist()))
        for w, names in fits
    ]


def _products(pairing: Pairing, name: str, parts: list[Tensors]) -> Floats:
    """The inner products of the parts, the reference and the candidate with each other."""
    expected, actual = pairing.pairs[name]
    tensors = [*(part[expected.name] for part in parts), expected, actual]
    products = np.zeros((len(tensors), len(tensors)))
    with np.errstate(all="ignore"):
        for pieces in side_by_side(tensors, _VALUES_AT_ONCE // len(tensors)):
            rows = np.stack(pieces)
            products += rows @ rows.T
    return products


def _relative_weights(products: Floats, tolerance: float) -> Floats | None:
    """The candidate's weights over the reference's, so the parts may be scaled in any way."""
    lengths = np.sqrt(products.diagonal())
    if not np.isfinite(products).all() or not lengths[-2:].all():
        return None
    lengths[lengths == 0] = 1  # a micro-batch whose tokens are all masked
    cosines = products / np.outer(lengths, lengths)
    among_parts, with_totals = cosines[:-2, :-2], cosines[:-2, -2:]
    weights = np.linalg.lstsq(among_parts, with_totals)[0]
    unexplained = 1 - (weights * with_totals).sum(axis=0)
    if unexplained.max() > tolerance**2:
        return None
    expected, actual = (weights * lengths[-2:]).T
    is_empty = among_parts.diagonal() == 0
    relative: Floats = np.divide(actual, expected, out=np.ones_like(actual), where=~is_empty)
    return relative if np.isfinite(relative).all() else None


def _cause(weights: Floats, tolerance: float) -> str:
    is_missing = np.abs(weights) <= tolerance * np.abs(weights).max()
    missing = ", ".join(map(str, np.flatnonzero(is_missing)))
    counts = ", ".join(f"{weight:.3g}" for weight in np.where(is_missing, 0, weights))
    if not missing:
        return f"the micro-batches are weighted wrongly: they count {counts} times, not once"
    lost = f"micro-batch {missing} is" if is_missing.sum() == 1 else f"micro-batches {missing} are"
    if np.abs(weights[~is_missing] - 1).max(initial=0) <= tolerance:
        return f"{lost} missing"
    return f"{lost} missing, and the weights are {counts}, not 1"
