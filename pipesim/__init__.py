"""Simulate, verify and plan pipeline-parallel training on a laptop.

The names here and those of `pipesim.nn` are the public API. All other modules may change.
"""

from pipesim.api import load, load_pretrained, plan, simulate, verify, verify_torch
from pipesim.comparison import Comparison
from pipesim.errors import ScenarioError
from pipesim.spec.scenario import Scenario

__all__ = [
    "Comparison",
    "Scenario",
    "ScenarioError",
    "load",
    "load_pretrained",
    "plan",
    "simulate",
    "verify",
    "verify_torch",
]
