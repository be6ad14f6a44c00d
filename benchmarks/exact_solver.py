"""The optimal schedule of a small case, as a mixed-integer program for SciPy's HiGHS.

It shares no code with pipesim. Each stage takes its micro-batches in order, which loses nothing
since they cost the same, and splits every backward, which loses nothing since splitting is free.
"""

import random
from itertools import combinations

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import dok_array

PASSES = ("forward", "backward_input", "backward_weight")
FORWARD, INPUT, WEIGHT = PASSES


def random_case(seed: int, ranks: int, microbatches: int, chunks: int = 1) -> dict:
    """A scenario for `auto` with uneven stages, in whole seconds."""
    draw = random.Random(seed)
    costs = {name: [draw.randint(4, 20) for _ in range(ranks * chunks)] for name in PASSES}
    costs |= {"transfer": draw.choice([0, 1, 4, 25]), "kept_for_weight": draw.choice([1, 0.5])}
    budget = draw.choice([2, 3, ranks, 2 * ranks])
    return {
        "parallel": {"pp": ranks},
        "training": {"microbatches": microbatches, "sync_optimizer": draw.random() < 0.7},
        "costs": costs,
        "schedules": [{"name": "auto", "chunks": chunks, "max_in_flight": budget}],
    }


def optimum(case: dict, at_most: float, time_limit_s: float = 60) -> float | None:
    """The least step time, which is known to be `at_most`. None if the solver runs out of time."""
    program = _Program(case, at_most)
    program.add_dependencies()
    for rank in range(case["parallel"]["pp"]):
        program.add_rank(rank)
    return program.solve(time_limit_s)


class _Program:
    """Rows say `sum(factor * variable) >= least`. A pass's variable is its start."""

    def __init__(self, case: dict, horizon: float) -> None:
        self.case, self.costs, self.entry = case, case["costs"], case["schedules"][0]
        ranks = list(range(case["parallel"]["pp"]))
        self.rank_of = (ranks + ranks[::-1])[: len(ranks) * self.entry["chunks"]]
        self.microbatches = range(case["training"]["microbatches"])
        self.horizon = horizon
        self.latest = horizon + self.uncounted(ranks[-1])
        self.rows: list[tuple[dict, float]] = []

    def seconds(self, task: tuple) -> float:
        return self.costs[task[0]][task[1]]

    def uncounted(self, rank: int) -> float:
        """Without a common optimizer step, a rank's step starts with its first forward."""
        alone = not self.case["training"]["sync_optimizer"]
        return alone * (sum(self.costs[FORWARD][:rank]) + rank * self.costs["transfer"])

    def after(self, later: tuple, earlier: tuple, seconds: float) -> None:
        self.rows.append(({later: 1, earlier: -1}, seconds))

    def add_dependencies(self) -> None:
        stages, transfer = range(len(self.rank_of)), self.costs["transfer"]
        edges = [((FORWARD, s), (FORWARD, s + 1)) for s in stages[:-1]]
        edges += [((INPUT, s + 1), (INPUT, s)) for s in stages[:-1]]
        edges += [((a, s), (b, s)) for s in stages for a, b in ((FORWARD, INPUT), (INPUT, WEIGHT))]
        for j in self.microbatches:
            for maker, user in edges:
                if self.rank_of[maker[1]] == self.rank_of[user[1]]:
                    self.after((*user, j), (*maker, j), self.seconds(maker))
                    continue
                self.after(("send", maker, j), (*maker, j), self.seconds(maker))
                self.after((*user, j), ("send", maker, j), transfer)
                if j:  # a link carries one message at a time
                    self.after(("send", maker, j), ("send", maker, j - 1), transfer)

    def add_rank(self, rank: int) -> None:
        stages = [stage for stage, home in enumerate(self.rank_of) if home == rank]
        tasks = [(name, s, j) for name in PASSES for s in stages for j in self.microbatches]
        kept = self.costs["kept_for_weight"]
        freed = {FORWARD: -1, INPUT: 1 - kept, WEIGHT: kept}
        for one, other in combinations(tasks, 2):
            first = ("first", one, other)  # 1 if `one` runs before `other`
            self.rows.append(
                ({other: 1, one: -1, first: -self.latest}, self.seconds(one) - self.latest)
            )
            self.rows.append(({one: 1, other: -1, first: self.latest}, self.seconds(other)))
            if one[:2] == other[:2] or (one[1] == other[1] and one[2] <= other[2]):
                self.rows.append(({first: 1}, 1))
        for task in tasks:
            self.after(("step",), task, self.seconds(task) - self.uncounted(rank))
            before = self.sum_before(task, tasks, self.seconds)
            self.rows.append(({task: 1} | {k: -v for k, v in before[0].items()}, before[1]))
            later_s = sum(map(self.seconds, tasks)) - before[1] - self.uncounted(rank)
            self.rows.append(({("step",): 1, task: -1} | before[0], later_s))
            if task[0] == FORWARD:
                terms, constant = self.sum_before(task, tasks, lambda other: freed[other[0]])
                self.rows.append((terms, 1 - len(stages) * self.entry["max_in_flight"] - constant))

    def sum_before(self, task: tuple, tasks: list, value) -> tuple[dict, float]:
        """The sum of `value` over the tasks that run before this one: its terms and constant."""
        place = tasks.index(task)
        terms = {("first", other, task): value(other) for other in tasks[:place]}
        terms |= {("first", task, other): -value(other) for other in tasks[place + 1 :]}
        return terms, sum(map(value, tasks[place + 1 :]))

    def solve(self, time_limit_s: float) -> float | None:
        names = list(dict.fromkeys(name for terms, _ in self.rows for name in terms))
        column = {name: number for number, name in enumerate(names)}
        matrix = dok_array((len(self.rows), len(names)))
        for row, (terms, _) in enumerate(self.rows):
            for name, factor in terms.items():
                matrix[row, column[name]] = factor
        most = [{"first": 1, "step": self.horizon}.get(name[0], self.latest) for name in names]
        solution = milp(
            [name == ("step",) for name in names],
            constraints=LinearConstraint(matrix, [least for _, least in self.rows], np.inf),
            integrality=[name[0] in ("first", "step") for name in names],
            bounds=Bounds(0, most),
            options={"time_limit": time_limit_s, "mip_rel_gap": 0},
        )
        if solution.status == 1:
            return None
        assert solution.success, f"no schedule is as fast as {self.horizon}: {solution.message}"
        return round(solution.fun)
