"""The share of a run's time that is left for training, between saves, failures and restarts.

Failures come at a constant rate, also during a save or a restart, and lose the work since the last
save. The formulas are Daly's (Future Generation Computer Systems 22, 2006).
"""

from __future__ import annotations

import math
from typing import NamedTuple

_LARGEST_EXPONENT = 100  # keeps a run that never ends a finite number of days


class Failures(NamedTuple):
    between_s: float  # the mean time between failures of the whole job
    checkpoint_s: float
    restart_s: float

    def goodput(self, work_s: float) -> float:
        """With this much work between saves."""
        restart, cycle = (
            min(seconds / self.between_s, _LARGEST_EXPONENT)
            for seconds in (self.restart_s, work_s + self.checkpoint_s)
        )
        return min(1.0, work_s / (self.between_s * math.exp(restart) * math.expm1(cycle)))

    def best_work_s(self, step_s: float = 0.0) -> float:
        """The work between saves that gives the most goodput. No save falls within a step."""
        ratio = self.checkpoint_s / (2 * self.between_s)
        young_s = math.sqrt(2 * self.checkpoint_s * self.between_s)
        daly_s = young_s * (1 + math.sqrt(ratio) / 3 + ratio / 9) - self.checkpoint_s
        return max(step_s, daly_s if ratio < 1 else self.between_s)
