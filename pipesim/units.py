"""Seconds and bytes inside; these convert where people read and write numbers."""

from collections.abc import Sequence
from itertools import groupby

KIB = 2**10
MIB = 2**20
GIB = 2**30
BYTES_PER_GBIT = 1e9 / 8


def format_seconds(seconds: float) -> str:
    """Four significant digits, in the largest unit that keeps the number at one or more."""
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(seconds) >= scale:
            value = seconds / scale
            return f"{value:,.0f} {unit}" if abs(value) >= 1000 else f"{value:.4g} {unit}"
    return f"{seconds:.4g} s"


def format_aligned_seconds(seconds: float) -> str:
    """As `format_seconds`, with its trailing zeros, so that the digits of a column line up."""
    number, unit = format_seconds(seconds).split()
    return f"{number if ',' in number else format(float(number), '#.4g').rstrip('.')} {unit}"


def format_large(count: float) -> str:
    """Parameters or tokens, as 8.03B or 15T."""
    for letter, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= scale * 0.9995:
            return f"{float(f'{count / scale:.3g}'):,g}{letter}"
    return f"{count:,.0f}"


def format_bytes(count: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(count) >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_counts(counts: Sequence[float], noun: str = "") -> str:
    """A count for each stage, with a long run of equal ones written once."""
    runs = [(f"{count:g}", len(list(run))) for count, run in groupby(counts)]
    if len(runs) == 1 < len(counts):
        return " ".join(filter(None, [runs[0][0], noun, "each"]))
    parts = (f"{n} ({times} times)" if times > 5 else ", ".join([n] * times) for n, times in runs)
    return f"{', '.join(parts)} {noun}".rstrip()
