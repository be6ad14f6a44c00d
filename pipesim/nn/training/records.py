"""The files and norms that the context asks a step to check, show or write."""

from __future__ import annotations

import json
from pathlib import Path

from pipesim.errors import InputError
from pipesim.files import write_text
from pipesim.nn.parallel.placing import strategy_of_plan
from pipesim.nn.parallel.runner import Runner
from pipesim.nn.parallel.stack import Stack
from pipesim.nn.parallel.strategy import read_strategy
from pipesim.runtime.execution import Execution
from pipesim.runtime.precision import squared_norm


def keep_layout(runner: Runner) -> None:
    """Layers state their own sharding, so a strategy that is loaded can only confirm it."""
    context, grid = runner.stack.context, runner.stack.grid
    if context.strategy_ckpt_load_file or context.strategy_ckpt_save_file:
        strategy = strategy_of_plan(runner.plan, runner.specs.values())
    if path := context.strategy_ckpt_load_file:
        own, loaded = (
            json.loads(s.to_json())["parameters"] for s in (strategy, read_strategy(path))
        )
        for name in (name for name in own | loaded if own.get(name) != loaded.get(name)):
            problem = "lies otherwise in this run; use transform_checkpoints for another layout"
            raise InputError(problem, key=name, file=path)
    if path := context.strategy_ckpt_save_file:
        write_text(Path(path), strategy.to_json())
    if path := context.group_ckpt_save_file:
        groups = {
            grid.number_of(device): {
                name: [grid.number_of(peer) for peer in group.members]
                for name, group in vars(holding.groups).items()
            }
            for device, holding in runner.holdings.items()
        }
        write_text(Path(path), json.dumps({"version": 1, "groups": groups}))


def keep_norms(stack: Stack, execution: Execution, step: int) -> None:
    """Each device's norms, of every gradient or of all together: printed, or a file for each."""
    context = stack.context
    if not (context.dump_local_norm or context.dump_device_local_norm):
        return
    for device, report in execution.reports.items():
        squares = {name: squared_norm(piece.array) for name, piece in report.gradients.items()}
        shown = squares if context.dump_local_norm else {}
        shown = shown | (
            {"device_local_norm": sum(squares.values())} if context.dump_device_local_norm else {}
        )
        text = "".join(f"{name} {square**0.5:.9g}\n" for name, square in shown.items())
        rank = f"rank_{stack.grid.number_of(device)}"
        if context.dump_local_norm_path:
            (folder := Path(context.dump_local_norm_path) / rank).mkdir(parents=True, exist_ok=True)
            write_text(folder / f"local_norm_{step}.txt", text)
        else:
            print(f"{rank}, step {step}\n{text}", end="")
