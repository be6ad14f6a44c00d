from __future__ import annotations

from pipesim.api import load, simulate
from pipesim.cli.console import JsonOption, ScenarioArgument, SetOption, print_json
from pipesim.formats.scenario_yaml import parse_changes


def command(
    scenario: ScenarioArgument, changes: SetOption = None, as_json: JsonOption = False
) -> None:
    """Simulate each schedule, verify its gradients, compare them and write the report."""
    print_json(simulate(load(scenario, parse_changes(changes or []))).to_dict())
