"""Runs a user's PyTorch stages in a schedule's order, and compares with the unsplit batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from pipesim.diff.diagnose import diagnose
from pipesim.diff.findings import Finding
from pipesim.errors import InputError
from pipesim.formats.scenario_yaml import load_scenario
from pipesim.graph.tasks import Kind, Task
from pipesim.resolve import simulate_job
from pipesim.schedule.catalog import FAMILIES
from pipesim.spec.scenario import Scenario
from pipesim.verification.checks import Gradients, relative_errors

_RANDOM = "the stages draw random numbers, as dropout does; call .eval() on them first"


@dataclass(frozen=True)
class TorchVerification:
    passed: bool
    max_relative_error: float
    findings: tuple[Finding, ...]
    not_executed: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.passed


class _Model:
    """Gradients are returned, and never added to a parameter's `.grad`."""

    def __init__(self, stages: Sequence[Any], loss_fn: Callable[[Any, Any], Any]) -> None:
        self.stages, self.loss_fn = torch.nn.ModuleList(stages), loss_fn
        self.names = {p: name for name, p in self.stages.named_parameters() if p.requires_grad}
        if not self.names:
            raise InputError("have no parameter that requires a gradient", key="stages")

    def zeros(self) -> dict[str, Any]:
        return {name: np.zeros(p.shape, _array(p).dtype) for p, name in self.names.items()}

    def add(self, total: dict[str, Any], stages: Any, outputs: Any, seeds: Any) -> None:
        own = [parameter for parameter in stages.parameters() if parameter.requires_grad]
        for parameter, gradient in zip(own, _gradients(outputs, own, seeds), strict=True):
            if gradient is not None:
                total[self.names[parameter]] += _array(gradient)

    def unsplit(self, x: Any, labels: Any) -> Gradients:
        x = tree_map(_copied, x)
        for stage in self.stages:
            x = _call(stage, x)
        total = self.zeros()
        self.add(total, self.stages, [self.loss(x, labels)], [None])
        return total

    def loss(self, output: Any, labels: Any) -> Any:
        loss = self.loss_fn(output, labels)
        if not isinstance(loss, torch.Tensor):
            problem = f"returns a {type(loss).__name__}; return the loss alone, without .item()"
        elif loss.numel() != 1:
            problem = f"returns shape {tuple(loss.shape)}; return its mean"
        elif loss.requires_grad:
            return loss
        elif _differentiable(output):
            problem = "returns a loss without a gradient; remove its .detach() or no_grad"
        else:
            problem = "give an output without a gradient; remove their .detach() or no_grad"
            raise InputError(problem, key="stages")
        raise InputError(problem, key="loss_fn")

    def pipelined(self, order: Sequence[Task], batches: Sequence[tuple[Any, Any]]) -> Gradients:
        total, last = self.zeros(), len(self.stages) - 1
        received: dict[tuple[int, int], Any] = {(0, n): x for n, (x, _) in enumerate(batches)}
        outputs: dict[tuple[int, int], list[Any]] = {}
        seeds: dict[tuple[int, int], Any] = {(last, n): [None] for n in range(len(batches))}
        for task in order:
            stage, number = here = task.stage, task.index
            if task.kind == Kind.FORWARD:
                y = _call(self.stages[stage], tree_map(_copied, received[here]))
                if stage == last:
                    y = self.loss(y, batches[number][1]) / len(batches)
                else:
                    received[stage + 1, number] = tree_map(_sent, y)
                outputs[here] = _differentiable(y)
            if task.kind in (Kind.BACKWARD, Kind.INPUT_GRAD) and stage:
                x = _differentiable(received.pop(here))
                found = zip(x, _gradients(outputs[here], x, seeds[here]), strict=True)
                seeds[stage - 1, number] = [
                    torch.zeros_like(a) if g is None else g for a, g in found
                ]
            if task.kind in (Kind.BACKWARD, Kind.WEIGHT_GRAD):
                self.add(total, self.stages[stage], outputs.pop(here), seeds.pop(here))
        return total


def _call(stage: Any, x: Any) -> Any:
    """A tuple is a stage's arguments, as in torch.distributed.pipelining."""
    return stage(*x) if type(x) is tuple else stage(x)


def _sent(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return value.detach().requires_grad_(value.requires_grad) if is_tensor else value


def _copied(value: Any) -> Any:
    """So that a stage may change its input in place."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def _differentiable(value: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(value) if getattr(leaf, "requires_grad", False)]


def _gradients(outputs: Any, inputs: Any, seeds: Any) -> Sequence[Any]:
    if not (outputs and inputs):
        return [None] * len(inputs)
    return list(torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True))


def _array(tensor: Any) -> Any:
    dense = tensor.detach().to_dense()
    return dense.to("cpu", torch.promote_types(tensor.dtype, torch.float32)).numpy()


def _microbatches(batch: tuple[Any, Any], count: int) -> list[tuple[Any, Any]]:
    def part(value: Any, number: int) -> Any:
        if not isinstance(value, torch.Tensor) or not value.ndim:
            return value
        if len(value) % count:
            problem = f"{count} do not divide a batch of {len(value)} rows; pass a multiple"
            raise InputError(problem, key="microbatches")
        return value.chunk(count)[number]

    return [tree_map(lambda value, n=n: part(value, n), batch) for n in range(count)]


def _scenario(stages: int, microbatches: int, schedule: str | Mapping[str, Any]) -> Scenario:
    entry = {"name": schedule} if isinstance(schedule, str) else dict(schedule)
    family = FAMILIES.get(str(entry.get("name")).lower())
    chunks = int(entry.get("chunks") or (family.chunks if family else 1))
    if stages % chunks:
        problem = f"are {stages}, but this schedule puts {chunks} on each rank; pass a multiple"
        raise InputError(problem, key="stages")
    return load_scenario(
        {
            "parallel": {"pp": entry.pop("pp", stages // chunks)},
            "training": {"microbatches": microbatches},
            "costs": {"forward": 1, "backward_input": 1, "backward_weight": 1},
            "schedules": [entry],
        }
    )


@contextmanager
def _restoring(model: Any) -> Iterator[None]:
    """Leaves running statistics and the random state as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    finally:
        for buffer, value in buffers:
            buffer.data.copy_(value)


def verify_torch(
    stages: Sequence[Any],
    loss_fn: Callable[[Any, Any], Any],
    inputs: Any,
    labels: Any,
    microbatches: int,
    schedule: str | Mapping[str, Any],
) -> TorchVerification:
    model = _Model(list(stages), loss_fn)
    scenario = _scenario(len(model.stages), microbatches, schedule)
    result = simulate_job(scenario.jobs[0], "fast")
    if result.schedule.stages != len(model.stages):
        problem = f"are {len(model.stages)}, but the schedule has {result.schedule.stages}"
        raise InputError(problem, key="stages")
    splits = result.schedule.splits
    # A module keeps no keys between pieces, so it runs whole when the last piece is due.
    tasks = result.timeline.graph.tasks(result.timeline.execution_order())
    order = [task for task in tasks if task.piece == (splits - 1) * (task.kind == Kind.FORWARD)]
    batches = _microbatches((inputs, labels), result.schedule.microbatches)
    with _restoring(model.stages), TemporaryDirectory() as name:
        folder, state = Path(name), torch.get_rng_state()
        expected, found = model.unsplit(inputs, labels), model.pipelined(order, batches)
        dumps = [_dump(folder / "expected.npz", expected), _dump(folder / "found.npz", found)]
        dtype = str(max((p.dtype for p in model.names), key=lambda d: torch.finfo(d).eps))
        findings = diagnose(dumps[0], dumps[1], scenario, dtype.removeprefix("torch.")).findings
        if findings and not torch.equal(state, torch.get_rng_state()):
            findings = tuple(replace(one, kind="unknown", cause=_RANDOM) for one in findings)
        elif findings and len(batches) > 1:
            (folder / "parts").mkdir()
            for number, batch in enumerate(batches):
                _dump(folder / "parts" / f"{number}.npz", model.unsplit(*batch))
            findings = diagnose(
                dumps[0], dumps[1], scenario, dtype.removeprefix("torch."), folder / "parts"
            ).findings
    error = max(relative_errors(found, expected).values())
    return TorchVerification(not findings, error, findings, ("sequence pieces",) * (splits > 1))


def _dump(path: Path, gradients: Any) -> Path:
    np.savez(path, **gradients)
    return path
