"""The annealer's own timing, and the list scheduler's, must be the engines'."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, settings

import pipesim
from pipesim.cost.price import price
from pipesim.graph.lower import lower
from pipesim.sim.timeline import time_graph
from pipesim.synthesis.greedy import Dispatcher
from pipesim.synthesis.passes import Passes
from pipesim.synthesis.policies import policy_of, random_style
from pipesim.synthesis.problem import pose
from pipesim.synthesis.timing import time_rows
from tests.builders import uneven_scenarios


@settings(max_examples=25)
@given(uneven_scenarios())
def test_the_search_times_its_rows_as_simpy_does(scenario):
    scenario["training"]["sync_optimizer"] = True
    entry = {"name": "auto", "chunks": scenario["schedules"][0].get("chunks", 1)}
    (job,) = pipesim.load(scenario | {"schedules": [entry]}).jobs
    costs, random = price(job), Random(job.shape.microbatches)
    problem = pose(job, costs)
    passes = Passes(problem, np.zeros(problem.seconds.shape[1:], bool))
    played_s, rows = Dispatcher(passes).run(policy_of(random_style(random), passes, 0.0))
    timing = time_rows(passes, rows)
    step_s = time_graph(
        lower(passes.to_schedule(rows), costs.step_options(True)), costs
    ).step_time_s
    assert [played_s, timing.step_s, max(timing.tail_s)] == pytest.approx([step_s] * 3, rel=1e-12)
