"""The functions of `import pipesim`. None of them prints or writes a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, Any, get_args

from pipesim.comparison import Comparison
from pipesim.errors import ScenarioError, suggest
from pipesim.formats.scenario_yaml import Changes, Source
from pipesim.measured import load_believing
from pipesim.resolve import simulate_scenario
from pipesim.sim.timeline import Engine
from pipesim.spec.scenario import Scenario

if TYPE_CHECKING:
    from pipesim.nn import Transformer
    from pipesim.search.plans import Plans
    from pipesim.verification.torch_stages import TorchVerification
    from pipesim.verification.verify import Verification


def load(source: Source, changes: Changes | None = None) -> Scenario:
    """Read and check a scenario: a YAML file, the same mapping, or the name of an example.

    `changes` sets dotted keys, as `--set` does. Raises ScenarioError.
    """
    return load_believing(source, changes)


def plan(
    source: Source,
    changes: Changes | None = None,
    *,
    top: int = 5,
    tokens: float = 1e12,
    any_framework: bool = False,
    fill_memory: bool = False,
    minimize: str = "time",
    deadline_days: float | None = None,
) -> Plans:
    """Search the layout that the scenario leaves open, and return the `top` plans that fit.

    Days and costs are for a budget of `tokens`, and `minimize` is "time" or "cost". With
    `any_framework`, plans need not be ones that the scenario's framework can launch. With
    `fill_memory`, they leave no room for the error of the memory prediction.
    """
    from pipesim.search import planner

    return planner.plan(
        source,
        changes,
        top=top,
        tokens=tokens,
        any_framework=any_framework,
        fill_memory=fill_memory,
        minimize=minimize,
        deadline_days=deadline_days,
    )


def verify(scenario: Source) -> Verification:
    """Run each schedule on a scaled-down numpy twin, and check its gradients and memory."""
    from pipesim.verification.verify import verify_results

    return verify_results(simulate_scenario(load(scenario)))


def verify_torch(
    stages: Sequence[Any],
    loss_fn: Callable[[Any, Any], Any],
    inputs: Any,
    labels: Any,
    microbatches: int = 4,
    schedule: str | Mapping[str, Any] = "1f1b",
) -> TorchVerification:
    """Run PyTorch modules, in model order, under a schedule, and compare with the unsplit batch.

    `loss_fn(output, labels)` is a mean. `schedule` is a name, or an entry of a scenario's list.
    """
    if not find_spec("torch"):
        raise ScenarioError('PyTorch is not installed; pip install ".[torch]"')
    from pipesim.verification import torch_stages

    return torch_stages.verify_torch(stages, loss_fn, inputs, labels, microbatches, schedule)


def simulate(scenario: Source, engine: Engine = "simpy") -> Comparison:
    """Simulate each of the scenario's schedules, on SimPy or on the `fast` engine."""
    if engine not in get_args(Engine):
        raise ValueError(f"unknown engine {engine!r}; {suggest(str(engine), get_args(Engine))}")
    loaded = load(scenario)
    return Comparison(loaded, simulate_scenario(loaded, engine))


def load_pretrained(source: str | PathLike[str], **options: Any) -> Transformer:
    """An `nn.Transformer` with the GPT-2 or Llama weights of a folder or a hub id.

    `options` are those of `nn.Transformer`.
    """
    from pipesim.verification.pretrained import checkpoint

    return checkpoint.load_pretrained(source, **options)
