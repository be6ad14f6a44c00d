import pytest

import pipesim
from pipesim.report.findings import Findings


@pytest.fixture(scope="session")
def findings_of():
    """Findings for 4 ranks and 8 micro-batches of unit costs, or for `source`, with `changes`."""
    unit_costs = {
        "parallel": {"pp": 4},
        "training": {"microbatches": 8},
        "costs": {"forward": 1, "backward_input": 1, "backward_weight": 1},
    }

    def find(schedules, changes=None, source=unit_costs):
        scenario = pipesim.load(source, {"schedules": schedules, **(changes or {})})
        return Findings(scenario, pipesim.simulate(scenario, "fast").results)

    return find
