"""Random valid schedules: any placement, any order of micro-batches, whole or split backwards."""

import random

from hypothesis import strategies as st


def random_rows(seed, ranks, stages, microbatches):
    """Rows of cells, made by running ready passes in a random order, so they cannot deadlock."""
    draw = random.Random(seed)
    rank_of = [*range(ranks), *(draw.randrange(ranks) for _ in range(stages - ranks))]
    draw.shuffle(rank_of)
    rows = [[] for _ in range(ranks)]
    ready = [(0, "F", microbatch) for microbatch in range(microbatches)]
    while ready:
        stage, kind, microbatch = ready.pop(draw.randrange(len(ready)))
        rows[rank_of[stage]].append(f"{stage}{kind}{microbatch}")
        if kind == "F" and stage + 1 < stages:
            ready.append((stage + 1, "F", microbatch))
        elif kind == "F" or (kind != "W" and stage):
            ready.append((stage - (kind != "F"), draw.choice("BI"), microbatch))
        if kind == "I":
            ready.append((stage, "W", microbatch))
    return [",".join(row) for row in rows]


def scenario_of(rows, microbatches, **entry):
    return {
        "parallel": {"pp": len(rows)},
        "training": {"microbatches": microbatches},
        "costs": {"forward": 1, "backward_input": 1, "backward_weight": 1},
        "schedules": [{"rows": rows, **entry}],
    }


@st.composite
def random_scenarios(draw):
    ranks, microbatches = draw(st.integers(1, 4)), draw(st.integers(1, 5))
    stages = ranks + draw(st.integers(0, 3))
    rows = random_rows(draw(st.integers(0, 10**6)), ranks, stages, microbatches)
    return scenario_of(rows, microbatches)
