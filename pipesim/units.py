"""Seconds and bytes inside; these convert where people read and write numbers."""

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


def format_bytes(count: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(count) >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
