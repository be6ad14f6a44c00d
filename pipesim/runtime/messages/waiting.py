"""Waiting for another process by sleeping, since spinning starves it when cores are few."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_NAP_SHARE = 0.01  # of the wait so far, which is then overshot by no more than that
_SHORTEST_NAP_S, _LONGEST_NAP_S = 2e-5, 5e-3


def wait_for(poll: Callable[[], T], what: str, process: int, timeout_s: float) -> T:
    """The first result of `poll` that is true."""
    start_s = time.perf_counter()
    while not (outcome := poll()):
        waited_s = time.perf_counter() - start_s
        if waited_s > timeout_s:
            raise TimeoutError(f"process {process} waited {waited_s:.0f} s for {what}")
        time.sleep(min(max(_NAP_SHARE * waited_s, _SHORTEST_NAP_S), _LONGEST_NAP_S))
    return outcome
