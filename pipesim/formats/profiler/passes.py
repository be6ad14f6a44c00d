"""Finds the forward and backward passes in one device's PyTorch profiler trace, and times them.

Schedules that run through torch's runtime mark each action, as `PP:1F0`. GPipe and 1F1B do not name
their stage, so there a backward is a run of autograd's functions, and its forward is the operators
with the same sequence numbers.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipesim.errors import InputError

_CELL = re.compile(r"PP:(\d{1,6})([FBIW])(\d{1,6})|PP:(\(\d+F\d+;\d+B\d+\)OVERLAP_F_B)")
_BACKWARD = "autograd::engine::evaluate_function"
_TRANSFERS = ("c10d::send", "c10d::recv_")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_MICROSECOND = 1e-6


class Span(NamedTuple):
    start: float
    end: float
    name: str
    category: str
    sequence: int | None  # links a backward operator to its forward
    correlation: int | None  # links a kernel to its launch


@dataclass(frozen=True)
class Timed:
    cell: str  # as in a schedule file, but with no stage if the trace does not name it
    stage: int | None
    kind: str  # F, B, I or W; empty for two passes issued as one
    seconds: float
    start_s: float
    end_s: float


class DeviceTrace:
    def __init__(self, events: Iterable[Any]) -> None:
        spans = sorted(filter(None, map(_span, events)), key=lambda s: (s.start, -s.end))
        self.steps = max(1, len({s.name for s in spans if s.name.startswith("ProfilerStep#")}))
        self._marks = [
            s for s in spans if s.category == "user_annotation" and _CELL.fullmatch(s.name)
        ]
        sends = (re.fullmatch(r"PP:(\d{1,6})SEND_F\d+", span.name) for span in spans)
        self.stages_at_least = max((int(send[1]) + 2 for send in sends if send), default=1)
        self._operators = [s for s in spans if s.category == "cpu_op"]
        self._sends = [s for s in self._operators if s.name == _TRANSFERS[0]]
        self._arrivals = sorted(s.end for s in spans if s.name == "gloo:recv")
        self._launches = [s for s in spans if s.category in _LAUNCHES]
        self._kernels: dict[int | None, list[Span]] = {}
        for span in spans:
            if span.category in _DEVICE_WORK and "sendrecv" not in span.name.lower():
                self._kernels.setdefault(span.correlation, []).append(span)

    def passes(self) -> list[Timed]:
        """In the order in which they ran."""
        found = list(self._marked() if self._marks else self._unmarked())
        if not found:
            raise InputError(
                "shows no forward and backward passes; profile a whole training step of "
                "torch.distributed.pipelining with the CPU activity on"
            )
        return sorted(found, key=lambda timed: timed.start_s)

    def _marked(self) -> Iterator[Timed]:
        for mark in self._marks:
            match = _CELL.fullmatch(mark.name)
            assert match
            stage = None if match[4] else int(match[1])
            yield self._timed(mark.name[3:], stage, match[2] or "", mark.start, mark.end)

    def _unmarked(self) -> Iterator[Timed]:
        makers: dict[int | None, Span] = {}  # the last outermost operator to see a sequence number
        run: list[Span] = []
        number, outermost = 0, Span(0, -math.inf, "", "", None, None)
        for span in (*self._operators, Span(math.inf, math.inf, "", "", None, None)):
            is_outermost = span.start >= outermost.end
            outermost = span if is_outermost else outermost
            if outermost.name.startswith(_BACKWARD):
                run += [span] * is_outermost
                continue
            if run and (forward := [makers.pop(s.sequence) for s in run if s.sequence in makers]):
                start, end = min(s.start for s in forward), max(s.end for s in forward)
                yield self._timed(f"F{number}", None, "F", start, end)
                yield self._timed(f"B{number}", None, "B", run[0].start, run[-1].end)
                number += 1
            run = []
            if span.sequence is not None and outermost.name not in _TRANSFERS:
                makers[span.sequence] = outermost

    def _timed(self, cell: str, stage: int | None, kind: str, start: float, end: float) -> Timed:
        if self._kernels:  # the host only launches work, and runs ahead of the device
            launched = (
                self._kernels.get(s.correlation, []) for s in _within(self._launches, start, end)
            )
            length = _covered(sorted(kernel for kernels in launched for kernel in kernels))
        else:  # a pass begins by waiting for its input, and may end by posting its output
            arrived = bisect_right(self._arrivals, end)
            begun = max([start, *self._arrivals[arrived - 1 : arrived]])
            length = end - begun - sum(s.end - s.start for s in _within(self._sends, begun, end))
        times = (max(length, 0), start, end)
        return Timed(cell, stage, kind, *(time * _MICROSECOND for time in times))


def _span(event: Any) -> Span | None:
    if not isinstance(event, dict) or event.get("ph") != "X":
        return None
    details = event["args"] if isinstance(event.get("args"), dict) else {}
    try:
        start, length = float(event["ts"]), float(event["dur"])
        links = (details.get(key) for key in ("Sequence number", "correlation"))
        sequence, correlation = (None if link is None else int(link) for link in links)
    except (KeyError, TypeError, ValueError, OverflowError):
        start = length = math.nan
    if not (abs(start) < 1e18 and 0 <= length < 1e15):
        raise InputError("has a span without a valid ts, dur or link; export the trace again")
    name, category = str(event.get("name")), str(event.get("cat")).lower()
    return Span(start, start + length, name, category, sequence, correlation)


def _within(spans: list[Span], start: float, end: float) -> list[Span]:
    first, last = (bisect_left(spans, time, key=lambda span: span.start) for time in (start, end))
    return spans[first:last]


def _covered(spans: list[Span]) -> float:
    """The time during which any of the sorted spans runs."""
    total, reached = 0.0, -math.inf
    for span in spans:
        total += max(0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total
