"""A step time that no schedule of this placement can beat within the same memory.

Each argument looks at one rank. It holds for any order of micro-batches, whole or split backwards,
paired passes and either kind of transfer, since each pass and path is priced at its cheapest.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pipesim.schedule.actions import Pass
from pipesim.sim.durations import Floats
from pipesim.synthesis.problem import Problem


@dataclass(frozen=True, eq=False)
class _Cheapest:
    """By stage and micro-batch. The bytes and the last two paths are by stage."""

    forward_s: Floats
    input_s: Floats  # until the gradient can leave
    backward_s: Floats  # both halves
    held: Floats  # the least that a micro-batch holds from its forward until its input gradient
    kept: Floats  # from then until its weight gradient; a whole backward needs only `held`
    trips_s: Floats  # from the start of the forward to the end of the input gradient
    to_forward_s: Floats  # by stage: from the step's first forward to the start of this one's
    from_backward_s: Floats  # by stage: from the end of its input gradient to that of stage 0

    @classmethod
    def of(cls, problem: Problem) -> _Cheapest:
        forward_s, whole_s, input_s, weight_s = problem.seconds - problem.hidden_s
        backward_s = np.minimum(whole_s, input_s + weight_s)
        input_s = np.minimum(input_s, whole_s)
        down_s = (forward_s + problem.send_s[0]).min(axis=1)[:-1]
        up_s = (input_s[:-1] + problem.send_s[1, 1:]).min(axis=1)
        trips_s = (forward_s + input_s + problem.send_s.sum(axis=0))[::-1].cumsum(axis=0)[::-1]
        held = problem.change[Pass.FORWARD].min(axis=1)
        return cls(
            forward_s,
            input_s,
            backward_s,
            held=held,
            kept=np.minimum(-problem.change[Pass.WEIGHT_GRAD].max(axis=1), held),
            trips_s=trips_s - problem.send_s[1],
            to_forward_s=np.concatenate([[0.0], down_s.cumsum()]),
            from_backward_s=np.concatenate([[0.0], up_s.cumsum()]),
        )

    def trip_s(self, start: int, end: int) -> float:
        """From the start of a forward on `start` to the end of its input gradient on `end`."""
        turn_s = (self.forward_s[-1] + self.input_s[-1]).min()
        down_s = self.to_forward_s[-1] - self.to_forward_s[start]
        return float(down_s + turn_s + self.from_backward_s[-1] - self.from_backward_s[end])


def lower_bound_s(problem: Problem, shares_ports: bool = False) -> float:
    """With `shares_ports` the bound is for SimPy, where a rank's messages compete for its ports."""
    least = _Cheapest.of(problem)
    finish_s = (least.backward_s - least.input_s)[0].min() + problem.closing_s[0]
    traffic_s = max(_link_bound_s(problem, least), problem.busiest_port_s * shares_ports)
    bounds = [problem.opening_s + max(traffic_s, least.trips_s[0].max()) + finish_s]
    for rank in range(problem.ranks):
        first = problem.stages_of(rank)[0]
        head_s = problem.opening_s + least.to_forward_s[first]
        to_last_gradient_s, span_s = _rank_bounds_s(problem, least, rank)
        bounds.append(head_s + to_last_gradient_s + least.from_backward_s[first] + finish_s)
        counts_head = problem.together or first == 0
        bounds.append(head_s * counts_head + span_s + problem.closing_s[rank])
    return float(max(bounds))


def _link_bound_s(problem: Problem, least: _Cheapest) -> float:
    """A link carries one message at a time, and the last one still has its trip to finish."""
    queued_s = problem.send_s.sum(axis=2) - problem.send_s.max(axis=2)
    return least.trip_s(0, 0) + float(queued_s.max())


def _rank_bounds_s(problem: Problem, least: _Cheapest, rank: int) -> tuple[float, float]:
    """From the rank's first pass to the end of its last input gradient, and of its last pass."""
    stages, room, count = problem.stages_of(rank), problem.room[rank], problem.microbatches
    first = stages[0]
    work_s = (least.forward_s + least.backward_s)[stages].sum()
    weight_s = (least.backward_s - least.input_s)[stages]
    pending = list(zip(weight_s.max(axis=1), least.kept[stages], strict=True))
    idle_s = _idle_at_start_s(least, stages, room)
    to_last_gradient_s = [
        work_s + idle_s - _most_s(pending, room, count),
        _last_entry_s(least, first, room) + least.trip_s(first, first),
    ]
    if 0 < room < np.inf:  # Little's law: each micro-batch holds its bytes for a whole trip
        byte_seconds = (problem.change[Pass.FORWARD] * least.trips_s)[stages].sum()
        to_last_gradient_s.append(byte_seconds / room)
    for number, stage in enumerate(stages):
        # From a stage's last forward on, all that is left to do is what fits in memory.
        rest_s = least.backward_s[stages[: number + 1]]
        rest_s[-1] += (least.forward_s + least.backward_s)[stages[number + 1 :]].sum(axis=0)
        held = least.held[stages[: number + 1]]
        others = [*zip(rest_s.max(axis=1), held, strict=True), *pending]
        left_s = (least.forward_s[stage] + rest_s.sum(axis=0)).max()
        left_s += _most_s(others, room - held.sum(), count - 1)
        # If all micro-batches fit at once, that forward may precede the idle time at the start.
        start_s = work_s - left_s + idle_s * (count * held.sum() > room)
        to_last_gradient_s.append(start_s + least.trip_s(stage, first))
    longest_s = max(to_last_gradient_s)
    return longest_s, max(work_s + idle_s, longest_s + weight_s[0].min())


def _idle_at_start_s(least: _Cheapest, stages: list[int], room: float) -> float:
    """Until its first micro-batch comes back, a rank can only run the forwards that fit."""
    count, first, last = least.forward_s.shape[1], stages[0], stages[-1]
    forwards = [(least.forward_s[stage].max(), least.held[stage]) for stage in stages]
    to_backward_s = least.trip_s(first, last) - least.input_s[last].max()
    to_return_s = least.to_forward_s[last] - least.to_forward_s[first]
    return float(
        max(
            0.0,
            to_backward_s - _most_s(forwards, room, count),
            to_return_s - _most_s(forwards[:1], room, count),
        )
    )


def _last_entry_s(least: _Cheapest, stage: int, room: float) -> float:
    """Once memory is full, each forward waits for the whole trip of an earlier one."""
    count = least.forward_s.shape[1]
    rounds, rest = divmod(count - 1, _count(room, least.held[stage], count))
    return float(rounds * least.trip_s(stage, stage) + rest * least.forward_s[stage].min())


def _most_s(items: list[tuple[float, float]], room: float, count: int) -> float:
    """A knapsack's upper bound: the seconds of up to `count` of each (seconds, bytes) that fit."""
    total_s, left = 0.0, room
    for seconds, size in sorted(items, key=lambda item: item[1] / item[0] if item[0] else np.inf):
        taken = min(_count(room, size, count), left / size if size > 0 else count)
        total_s, left = total_s + taken * seconds, left - taken * size
    return total_s


def _count(room: float, size: float, most: int) -> int:
    return most if size * most <= max(room, 0.0) else int(max(room, 0.0) / size)
