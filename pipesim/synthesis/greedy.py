"""List scheduling: play the step forward, and let each rank pick its next pass by a policy."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

import numpy as np

from pipesim.sim.durations import Floats
from pipesim.synthesis.passes import Passes, Rows

_NO_PASS = -1


@dataclass(frozen=True, eq=False)
class Policy:
    """Of the passes that can start, a rank takes the one with the least `microbatch + lag`.

    Weight gradients come last, oldest first, unless a more urgent pass needs their memory.
    """

    lag: Floats  # by level
    patience: Floats  # by level: the share of a pass's time that it waits for a more urgent one
    most_in_flight: Floats  # by rank: micro-batches between the two passes of its first stage
    idle_allowance_s: Floats  # by rank: once it has idled so long, it waits for nothing


class _Limits(NamedTuple):
    """By pass."""

    most_used: list[float]  # the bytes in use at which it can still start
    most_held: list[float]  # the same for the bytes of forwards whose gradient has yet to come
    most_entered: list[float]  # and for those of the rank's first stage alone
    holds: list[float]  # what it adds to the last two


class Dispatcher:
    """Admits a forward only if its micro-batch can then finish, so that memory never deadlocks."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        change, need = passes.change_by_level, passes.need_by_level.copy()
        with_reserve, holds = np.zeros((2, *need.shape))
        entry_need = np.zeros_like(need)
        for rank in range(passes.problem.ranks):
            forwards, inputs, weights = np.reshape(passes.levels_of(rank), (3, -1))
            flow = np.concatenate([forwards, inputs])
            need[flow] = np.maximum(need[flow], change[flow] + need[weights].max())
            with_reserve[forwards] = np.maximum(
                need[forwards], change[forwards] + need[inputs[0]].max()
            )
            later = max(with_reserve[forwards[1:]].max(initial=0), need[inputs[-1]].max())
            entry_need[forwards[0]] = change[forwards[0]] + later
            holds[forwards], holds[inputs] = change[forwards], -change[forwards[::-1]]
        room = passes.problem.room[passes.rank_of_level, None]
        held_room = room - with_reserve
        held_room[passes.problem.stages :] = inf  # only forwards add to what is held
        self.limits = _Limits(*map(passes.flat, (room - need, held_room, room - entry_need, holds)))
        # A pass is known to be coming only once its sender starts, which is too late if that is
        # shorter than a forward. The first micro-batch meets no other, so its way back is known.
        stages, hops_s = passes.problem.stages, passes.seconds_by_level + passes.send_by_level
        foreseen = np.zeros_like(hops_s)
        foreseen[stages : 2 * stages, 0] = hops_s[:, 0].cumsum()[stages - 1 : 2 * stages - 1]
        self.foreseen = passes.flat(foreseen)

    def run(self, policy: Policy) -> tuple[float, Rows]:
        """The step time and the rows. The time is infinite if the policy gets stuck."""
        return _Play(self, policy).run()


class _Play:
    """One step under one policy. Its two loops read locals, since nearly all time goes there."""

    def __init__(self, dispatcher: Dispatcher, policy: Policy) -> None:
        self.limits, self.policy = dispatcher.limits, policy
        self.passes = passes = dispatcher.passes
        microbatches = passes.stride - 1
        self.key = passes.flat(policy.lag[:, None] + np.arange(microbatches))
        self.patience_s = passes.flat(policy.patience[:, None] * passes.seconds_by_level)
        self.arrival = [0.0] * microbatches + [inf] * (len(self.key) - microbatches)
        self.foreseen = dispatcher.foreseen

    def run(self) -> tuple[float, Rows]:
        passes, arrival, stride = self.passes, self.arrival, self.passes.stride
        seconds, send_s, rank_of_level = passes.seconds, passes.send_s, passes.rank_of_level
        senders, ranks = passes.first_weight - stride, passes.problem.ranks
        rows: Rows = [[] for _ in range(ranks)]
        choosers = [self._chooser(rank) for rank in range(ranks)]
        for chooser in choosers:
            next(chooser)
        free_at, link_free_at = [0.0] * ranks, [0.0] * len(rank_of_level)
        due, events = [0.0] + [inf] * (ranks - 1), [(0.0, 0)]
        while events:
            now, rank = heappop(events)
            if now != due[rank]:  # an arrival has woken the rank since
                continue
            chosen, wake_at = choosers[rank].send(now)
            if chosen >= 0:
                rows[rank].append(chosen)
                wake_at = free_at[rank] = at = now + seconds[chosen]
                if chosen < senders:
                    level = chosen // stride
                    at = (link_free_at[level] if link_free_at[level] > at else at) + send_s[chosen]
                    arrival[chosen + stride] = link_free_at[level] = at
                    other = rank_of_level[level + 1]
                    if at < due[other] > free_at[other]:
                        due[other] = max(at, free_at[other])
                        heappush(events, (due[other], other))
            due[rank] = wake_at
            if wake_at < inf:
                heappush(events, (wake_at, rank))
        if sum(map(len, rows)) < passes.count:
            return inf, rows
        return max(map(sum, zip(free_at, passes.closing_s, strict=True))), rows

    def _chooser(self, rank: int) -> Generator[tuple[int, float], float, None]:
        """Sent the time, it answers with a pass, or with none and the time to ask again."""
        passes, arrival, key, patience_s = self.passes, self.arrival, self.key, self.patience_s
        most_used, most_held, most_entered, holds = self.limits
        foreseen = self.foreseen
        seconds, change, to_weight = passes.seconds, passes.change, passes.first_weight // 2
        heads = [level * passes.stride for level in passes.levels_of(rank)]
        heads = [head for head in heads if head < passes.first_weight]  # the next pass of each
        weights: deque[int] = deque()
        places, used, held, entered = int(self.policy.most_in_flight[rank]), 0.0, 0.0, 0.0
        now = yield _NO_PASS, inf
        on_time_until = now + float(self.policy.idle_allowance_s[rank])
        while True:
            chosen, best_key, urgent_key, blocked_key = _NO_PASS, inf, inf, inf
            urgent_at = soonest = inf
            for head in heads if places > 0 and entered <= most_entered[heads[0]] else heads[1:]:
                if (at := arrival[head]) == inf and (at := foreseen[head]) <= now:
                    continue
                if held > most_held[head]:
                    continue
                if used > most_used[head]:
                    if key[head] < blocked_key and at <= now + seconds[head]:
                        blocked_key = key[head]
                elif at > now:
                    soonest = at if at < soonest else soonest
                    if key[head] < urgent_key:
                        urgent_key, urgent_at = key[head], at
                elif key[head] < best_key:
                    chosen, best_key = head, key[head]
            if weights and (chosen < 0 or blocked_key < best_key):  # to fill a gap or make room
                chosen, best_key = weights[0], blocked_key
            waits = urgent_key < best_key and urgent_at <= on_time_until
            if chosen < 0 or (waits and urgent_at - now < patience_s[chosen]):
                now = yield _NO_PASS, soonest
                continue
            if chosen >= 2 * to_weight:
                weights.popleft()
            else:
                if chosen == heads[0] or chosen == heads[-1]:
                    places += -1 if chosen == heads[0] else 1
                    entered += holds[chosen]
                heads[heads.index(chosen)] += 1
                held += holds[chosen]
                if chosen >= to_weight:
                    weights.append(chosen + to_weight)
            on_time_until += seconds[chosen]
            used += change[chosen]
            now = yield chosen, inf
