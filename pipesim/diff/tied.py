"""Recognises the mistakes of an embedding that the first and the last stage share."""

from __future__ import annotations

from collections.abc import Mapping

from pipesim.diff.findings import Finding
from pipesim.diff.names import is_embedding, is_head
from pipesim.diff.pairing import Pairing
from pipesim.diff.statistics import Agreement, agreement
from pipesim.diff.tolerance import Ratio, Tolerance

_NOT_EXCHANGED = "the tied copies were not exchanged"
_LARGEST_PART = 1.2  # of the sum's norm; a part exceeds it only as far as the two parts cancel


def tied_names(pairing: Pairing, scenario_ties: bool | None) -> tuple[str, ...]:
    """The names under which the candidate holds a tied weight's gradient."""
    if pairing.copies:
        return pairing.copies
    embeddings = [name for name in pairing.pairs if is_embedding(name)]
    if len(embeddings) != 1:
        return ()
    expected = pairing.pairs[embeddings[0]][0]
    heads = [name for name in (*pairing.pairs, *pairing.missing) if is_head(name)]
    for head in (name for name in heads if name in pairing.pairs):
        other = pairing.pairs[head][0]
        if other.shape == expected.shape and not agreement(expected, other).largest_difference:
            return embeddings[0], head
    return tuple(embeddings) if not heads and scenario_ties is not False else ()


def explain_tied(
    pairing: Pairing, found: Mapping[str, Agreement], others: Ratio, tolerance: Tolerance
) -> Finding | None:
    """`found` holds the copies, and `others` the ratio that all the other gradients share."""
    names = tuple(found)
    ratios = [tolerance.ratio(one) for one in found.values()]
    if all(ratio and ratio.over(others).matches(1) for ratio in ratios):
        return None
    for factor, mistake in ((0.5, "averaged, not summed"), (2, "summed twice")):
        if all(ratio and ratio.over(others).matches(factor) for ratio in ratios):
            return Finding(names, found[names[0]].ratio, "tied", f"the tied copies were {mistake}")
    if len(names) == 1:
        (only,) = found.values()
        share = only.candidate.norm / abs(others.value) / (only.reference.norm or 1)
        if ratios[0] or (only.ratio or 0) / others.value < -tolerance.relative:
            return None
        cause = f"{_NOT_EXCHANGED}, it seems: this holds a part of the sum; dump both to be sure"
        return Finding(names, None, "tied", cause) if share < _LARGEST_PART else None
    (expected, first), (_, second) = (pairing.pairs[name] for name in names)
    total = tolerance.ratio(agreement(expected, first, second))
    if total and total.over(others).matches(1):
        return Finding(names, None, "tied", f"{_NOT_EXCHANGED}: their sum is the right gradient")
    if not tolerance.accepts(agreement(first, second)):
        cause = "the tied copies differ from each other, so their exchange was incomplete"
        return Finding(names, None, "tied", cause)
    return None
