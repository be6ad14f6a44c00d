"""The earliest start of every pass in given rows, and its longest path to the end of the step.

Lowering each trial for the fast engine takes many times longer: `benchmarks/synthesis.py`.
"""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

from pipesim.synthesis.passes import Passes, Rows


@dataclass(slots=True)
class Timing:
    passes: Passes
    step_s: float
    arrival: list[float]  # of the pass's input from another rank, or 0
    end: list[float]
    tail_s: list[float]  # from the pass's start to the end of the step
    send_tail_s: list[float]  # from the pass's end, by way of its message

    def estimate_s(self, rank: int, row: list[int], first: int, window: list[int]) -> float:
        """The longest path through `window`, if it replaced as many passes from `first` on."""
        seconds, after = self.passes.seconds, first + len(window)
        now, longest_s = self.end[row[first - 1]] if first else 0.0, 0.0
        for number in window:
            now = max(now, self.arrival[number]) + seconds[number]
            longest_s = max(longest_s, now + self.send_tail_s[number])
        rest_s = self.tail_s[row[after]] if after < len(row) else self.passes.closing_s[rank]
        return max(longest_s, now + rest_s)

    def critical_runs(self, rows: Rows, random: Random) -> list[tuple[int, int, int]]:
        """Along one critical path, the rank, first and last position of each run of passes."""
        passes, arrival, end = self.passes, self.arrival, self.end
        ends_s = [end[row[-1]] + s for row, s in zip(rows, passes.closing_s, strict=True)]
        rank = random.choice([rank for rank, s in enumerate(ends_s) if s == self.step_s])
        position, runs = len(rows[rank]) - 1, []
        while True:
            row, last = rows[rank], position
            while position:
                lead_s = end[row[position - 1]] - arrival[row[position]]
                if lead_s < 0 or (lead_s == 0 and random.random() < 0.5):
                    break
                position -= 1
            if position < last:
                runs.append((rank, position, last))
            number = row[position]
            if arrival[number] <= 0:
                return runs
            while arrival[number - 1] > end[number - passes.stride]:  # it queued on the link
                number -= 1
            number -= passes.stride
            rank = passes.rank_of_level[number // passes.stride]
            position = rows[rank].index(number)


def time_rows(passes: Passes, rows: Rows) -> Timing | None:
    """None if the rows deadlock."""
    seconds, send_s, sends, stride = passes.seconds, passes.send_s, passes.sends, passes.stride
    arrival, end = passes.no_arrivals.copy(), [0.0] * len(seconds)
    done, free_at = [0] * len(rows), [0.0] * len(rows)
    stretches = []  # of passes that ran without a stop, in a topological order
    sweep, left = list(range(len(rows))), passes.count
    while left:
        before = left
        for rank in sweep:
            row, now = rows[rank], free_at[rank]
            first = position = done[rank]
            for position in range(first, len(row)):
                number = row[position]
                at = arrival[number]
                if at < 0:
                    break
                end[number] = now = (at if at > now else now) + seconds[number]
                if sends[number]:
                    link_free_at = arrival[number + stride - 1]
                    at = link_free_at if link_free_at > now else now
                    arrival[number + stride] = at + send_s[number]
            else:
                position = len(row)
            if position > first:
                stretches.append((rank, row[first:position]))
                done[rank], free_at[rank], left = position, now, left - position + first
        if left == before:
            return None
        sweep.reverse()
    step_s = max(now + s for now, s in zip(free_at, passes.closing_s, strict=True))
    return Timing(passes, step_s, arrival, end, *_tails_s(passes, stretches))


def _tails_s(
    passes: Passes, stretches: list[tuple[int, list[int]]]
) -> tuple[list[float], list[float]]:
    seconds, send_s, sends, stride = passes.seconds, passes.send_s, passes.sends, passes.stride
    tail_s, send_tail_s = [0.0] * len(seconds), [float("-inf")] * len(seconds)
    rest_of_rank_s = passes.closing_s.copy()
    for rank, stretch in reversed(stretches):
        rest_s = rest_of_rank_s[rank]
        for number in reversed(stretch):
            if sends[number]:
                used_s, queued_s = tail_s[number + stride], send_tail_s[number + 1]
                sent_s = (used_s if used_s > queued_s else queued_s) + send_s[number]
                send_tail_s[number] = sent_s
                rest_s = sent_s if sent_s > rest_s else rest_s
            tail_s[number] = rest_s = rest_s + seconds[number]
        rest_of_rank_s[rank] = rest_s
    return tail_s, send_tail_s
