"""List scheduling: play the step forward, and let each rank pick its next pass by a policy."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf

import numpy as np

from pipesim.sim.durations import Floats
from pipesim.synthesis.passes import Passes, Rows

_NO_PASS = -1


@dataclass(frozen=True, eq=False)
class Policy:
    """Of the passes that can start, a rank takes the one with the least `microbatch + lag`."""

    lag: Floats  # by level
    patience: Floats  # by level: the share of a pass's time that it waits for a more urgent one
    most_in_flight: Floats  # by rank: micro-batches between the two passes of its first stage
    idle_allowance_s: Floats  # by rank: once it has idled so long, it waits for nothing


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
        self.most_used = passes.flat(room - need)  # the most bytes in use at which a pass can start
        self.most_held = passes.flat(room - with_reserve)  # of those, by unfinished forwards
        self.most_entered = passes.flat(room - entry_need)  # of those, on the rank's first stage
        self.holds = passes.flat(holds)

    def run(self, policy: Policy) -> tuple[float, Rows]:
        """The step time and the rows. The time is infinite if the policy gets stuck."""
        return _Play(self, policy).run()


class _Play:
    def __init__(self, dispatcher: Dispatcher, policy: Policy) -> None:
        self.dispatcher, self.policy = dispatcher, policy
        self.passes = passes = dispatcher.passes
        microbatches = passes.stride - 1
        self.key = passes.flat(policy.lag[:, None] + np.arange(microbatches))
        self.patience_s = passes.flat(policy.patience[:, None] * passes.seconds_by_level)
        self.arrival = [0.0] * microbatches + [inf] * (len(self.key) - microbatches)
        self.next_of_level = list(range(0, len(self.key), passes.stride))
        self.free_at = [0.0] * passes.problem.ranks

    def run(self) -> tuple[float, Rows]:
        passes, arrival, free_at = self.passes, self.arrival, self.free_at
        seconds, send_s, rank_of_level = passes.seconds, passes.send_s, passes.rank_of_level
        stride, first_weight = passes.stride, passes.first_weight
        to_weight = first_weight // 2
        rows: Rows = [[] for _ in free_at]
        choosers = [self._chooser(rank) for rank in range(len(rows))]
        for chooser in choosers:
            next(chooser)
        link_free_at = [0.0] * len(rank_of_level)
        due, events = [0.0] + [inf] * (len(rows) - 1), [(0.0, 0)]
        while events:
            now, rank = heappop(events)
            if now != due[rank]:
                continue
            chosen, due[rank] = choosers[rank].send(now)
            if chosen != _NO_PASS:
                rows[rank].append(chosen)
                due[rank] = free_at[rank] = end = now + seconds[chosen]
                if to_weight <= chosen < first_weight:
                    arrival[chosen + to_weight] = end
                if chosen < first_weight - stride:
                    level = chosen // stride
                    if link_free_at[level] > end:
                        end = link_free_at[level]
                    arrival[chosen + stride] = link_free_at[level] = end = end + send_s[chosen]
                    other = rank_of_level[level + 1]
                    if end < due[other] and free_at[other] < due[other]:
                        due[other] = max(end, free_at[other])
                        heappush(events, (due[other], other))
            if due[rank] < inf:
                heappush(events, (due[rank], rank))
        if sum(map(len, rows)) < passes.count:
            return inf, rows
        return max(map(sum, zip(free_at, passes.closing_s, strict=True))), rows

    def _chooser(self, rank: int) -> Generator[tuple[int, float], float, None]:
        """Sent the time, it answers with a pass, or with none and when to ask again.

        A generator, since locals are far quicker than attributes and most of the time goes here.
        """
        passes, limits, arrival, key = self.passes, self.dispatcher, self.arrival, self.key
        most_used, most_held, most_entered = limits.most_used, limits.most_held, limits.most_entered
        next_of, stages, levels = self.next_of_level, passes.problem.stages, passes.levels_of(rank)
        entry, exit_, weights = (
            levels[0],
            2 * stages - 1 - levels[0],
            levels[len(levels) // 3 * 2 :],
        )
        places, allowance_s = self.policy.most_in_flight[rank], self.policy.idle_allowance_s[rank]
        places, used, held, entered = int(places), 0.0, 0.0, 0.0
        now = yield _NO_PASS, inf
        on_time_until = now + float(allowance_s)
        while True:
            best_level, best_key, urgent_key, blocked_key = _NO_PASS, inf, inf, inf
            urgent_at = soonest = inf
            for level in levels:
                head = next_of[level]
                at = arrival[head]
                if at == inf or (level < stages and held > most_held[head]):
                    continue
                if level == entry and (places <= 0 or entered > most_entered[head]):
                    continue
                if used > most_used[head]:
                    if key[head] < blocked_key and at <= now + passes.seconds[head]:
                        blocked_key = key[head]
                elif at > now:
                    soonest = at if at < soonest else soonest
                    if key[head] < urgent_key:
                        urgent_key, urgent_at = key[head], at
                elif key[head] < best_key:
                    best_level, best_key = level, key[head]
            if blocked_key < best_key:  # only a weight gradient makes room for it
                pending = [(key[next_of[w]], w) for w in weights if arrival[next_of[w]] <= now]
                if pending:
                    best_level, best_key = min(pending)[1], blocked_key
            chosen = next_of[best_level]
            if best_level == _NO_PASS or (
                urgent_key < best_key
                and urgent_at <= on_time_until
                and urgent_at - now < self.patience_s[chosen]
            ):
                now = yield _NO_PASS, soonest
                continue
            next_of[best_level] += 1
            on_time_until += passes.seconds[chosen]
            used += passes.change[chosen]
            held += limits.holds[chosen]
            if best_level in (entry, exit_):
                places += -1 if best_level == entry else 1
                entered += limits.holds[chosen]
            now = yield chosen, inf
