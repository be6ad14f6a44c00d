"""PyTorch's schedule CSV: one row per rank, with cells such as 2F0."""

from __future__ import annotations

from pathlib import Path

from pipesim.files import read_text
from pipesim.schedule.actions import Action, Pass, Schedule


def read_schedule(path: Path) -> Schedule:
    return parse_schedule(read_text(path))


def parse_schedule(text: str) -> Schedule:
    import re

    return Schedule.of(
        [
            Action(Pass("FBIW".index(k)), int(s), int(m))
            for s, k, m in re.findall(r"(\d+)([FBIW])(\d+)", row)
        ]
        for row in text.strip().splitlines()
    )
