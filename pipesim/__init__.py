"""Simulate, verify and plan pipeline-parallel training on a laptop.

The names here and those of `pipesim.nn` are the public API. All other modules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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


def __getattr__(name: str) -> object:
    """Late, so that the command line can set numpy up before it is loaded."""
    if name not in __all__:
        raise AttributeError(f"module 'pipesim' has no attribute {name!r}")
    return getattr(import_module("pipesim.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
