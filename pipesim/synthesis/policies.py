"""The policies that list scheduling starts from, and small random changes to one."""

from __future__ import annotations

from dataclasses import replace
from random import Random
from typing import NamedTuple

import numpy as np

from pipesim.sim.durations import Floats
from pipesim.synthesis.greedy import Policy
from pipesim.synthesis.passes import Passes


class Style(NamedTuple):
    """A policy in a few numbers, which mean the same for any costs."""

    stretch: float  # a micro-batch's intended trip, over its trip through an idle pipeline
    patience: float  # of forwards and input gradients
    weight_patience: float
    slack: float  # the step time that ranks aim for, in mean passes above the lower bound
    entry_share: float  # in a V, the claim of a rank's first stage on memory; 1 is proportional

    def varied(self, random: Random, is_v: bool) -> Style:
        field = random.randrange(len(self) if is_v else len(self) - 1)
        value = random.choice(_CHOICES[field]) * random.uniform(0.85, 1.15)
        return Style(*(value if number == field else old for number, old in enumerate(self)))


_CHOICES = (
    (0.0, 0.5, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 3.5, 5.0, 100.0),
    (0.0, 0.1, 0.3, 0.6, 1.0),
    (0.0, 0.2, 0.5, 1.0),
    (0.0, 0.15, 0.3, 0.5, 1.0, 2.0, 4.0, 1e3),
    (0.8, 1.0, 1.1, 1.3, 1.6, 2.0, 4.0),
)
FIRST_STYLES = (  # each does best where those before it do badly
    Style(3.0, 1.0, 0.5, 2.0, 1.3),
    Style(1.5, 1.0, 0.0, 0.5, 1.3),
    Style(1.0, 1.0, 1.0, 1e3, 1.1),
    Style(1.5, 0.3, 0.5, 4.0, 1.0),
    Style(2.0, 0.3, 0.0, 0.3, 1.0),
    Style(3.0, 0.6, 0.0, 1.0, 2.0),
    Style(1.5, 1.0, 0.5, 0.0, 1.0),
)


def random_style(random: Random) -> Style:
    return Style(*map(random.choice, _CHOICES))


def policy_of(style: Style, passes: Passes, bound_s: float) -> Policy:
    problem = passes.problem
    stages, ranks = problem.stages, np.array(passes.rank_of_level)
    seconds, send_s = passes.seconds_by_level.mean(axis=1), passes.send_by_level.mean(axis=1)
    work_s = np.bincount(ranks, seconds)
    period_s = max(work_s.max(), send_s.max())
    hops = (seconds + send_s)[: 2 * stages] / period_s
    starts = hops.cumsum() - hops  # of each level in a lone trip, in periods
    lag = np.pad(style.stretch * starts, (0, stages))
    lag -= 1e-6 * np.arange(len(lag))  # of equally urgent passes, the one further along
    patience = np.repeat([style.patience, style.patience, style.weight_patience], stages)
    waits_s = (starts[: problem.ranks] * period_s) * problem.together
    spare_s = bound_s - problem.opening_s - problem.closing_s - waits_s
    spare_s = np.maximum(spare_s - work_s * problem.microbatches, 0.0)
    allowance_s = spare_s + (style.slack + 1e-6) * seconds.mean()
    return Policy(lag, patience, _places(style, passes, starts), allowance_s)


def _places(style: Style, passes: Passes, starts: Floats) -> Floats:
    """Share each rank's room between its stages by how long each holds a micro-batch."""
    problem, count = passes.problem, passes.problem.microbatches
    held = passes.change_by_level[: problem.stages].mean(axis=1)
    lifetimes = starts[::-1][: problem.stages] - starts[: problem.stages] + 0.25
    places = np.full(problem.ranks, float(count))
    for rank in range(problem.ranks):
        first, *later = problem.stages_of(rank)
        demand = (
            held[first] + (held * lifetimes)[later].sum() / lifetimes[first] / style.entry_share
        )
        if later and demand > 0:
            places[rank] = min(count, max(1.0, problem.room[rank] / demand))
    return places


def nudged(policy: Policy, passes: Passes, random: Random) -> Policy:
    """The policy with one setting changed, on one rank or on all up to or from one."""
    ranks = passes.problem.ranks
    rank = random.randrange(ranks)
    first, last = random.choice(((rank, rank), (rank, rank), (0, rank), (rank, ranks - 1)))
    on_ranks = (np.arange(ranks) >= first) & (np.arange(ranks) <= last)
    per_rank = len(passes.rank_of_level) // ranks
    on_levels = np.arange(len(passes.rank_of_level)) // ranks == random.randrange(per_rank)
    on_levels &= on_ranks[passes.rank_of_level]
    match random.randrange(5):
        case 0 | 1:
            return replace(policy, lag=policy.lag + on_levels * random.gauss(0, 1))
        case 2:
            patience = np.where(on_levels, random.choice((0, 1, random.random())), policy.patience)
            return replace(policy, patience=patience)
        case 3 if per_rank > 3:
            places = policy.most_in_flight + on_ranks * random.choice((-1, 1))
            return replace(policy, most_in_flight=np.maximum(places, 1))
        case _:
            step_s = random.gauss(0, 2) * passes.seconds_by_level.mean()
            return replace(policy, idle_allowance_s=policy.idle_allowance_s + on_ranks * step_s)
