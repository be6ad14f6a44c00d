"""Saving and resuming a run: weights, optimizer state, the step count and the loss scale."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.checkpoint.folder import write_checkpoint
from pipesim.nn.checkpoint.placement import Network, stack_of, strategy_of, unwrap
from pipesim.nn.checkpoint.segments import read_ranks, read_segments
from pipesim.nn.checkpoint.shards import checksum
from pipesim.nn.parallel.context import using
from pipesim.nn.parallel.strategy import AnyPath
from pipesim.nn.tensor import as_tensor
from pipesim.nn.training.gradient_cell import GradientCell
from pipesim.nn.training.loss_scale import DynamicLossScaleUpdateCell
from pipesim.nn.training.steps import TrainOneStepCell, TrainOneStepWithLossScaleCell
from pipesim.runtime.precision import Array

_COUNTERS = ("global_step", "scale_sense", "cur_iter", "last_overflow_iter")


def save_checkpoint(
    save_obj: Network, ckpt_file_name: AnyPath, *, prefix: str = "checkpoint_"
) -> None:
    """Write a folder of each device's shards. Given a step cell, all that resuming needs."""
    cell, context = unwrap(save_obj)
    strategy, stack = strategy_of(save_obj), stack_of(save_obj)
    for parameter in stack.core.get_parameters():
        if parameter.layerwise_parallel and stack.grid.dp > 1:
            problem = "is layerwise_parallel, which checkpoints do not support; use step.shards()"
            raise InputError(problem, key=parameter.name)
    tensors: dict[str, Array] = {}
    if isinstance(cell, TrainOneStepCell):
        with using(context):
            tensors = cell.state_dict() | _counters(cell)
    tensors |= {p.name: p.peek() for p in stack.core.get_parameters() if p.name not in tensors}

    def share(rank: int) -> dict[str, Array]:
        held = {name: array for name, array in tensors.items() if not strategy.placements_of(name)}
        for name, array in tensors.items():
            if place := strategy.placement_on(rank, name):
                held[name] = place.layout.slice_for_rank(array, rank)
        return held

    contents = repr({name: checksum(tensor) for name, tensor in tensors.items()})
    write_checkpoint(Path(ckpt_file_name), strategy.stamped(contents, prefix), share)


def load_checkpoint(ckpt_file_name: AnyPath, net: Network | None = None) -> dict[str, Array]:
    """The whole tensors of a checkpoint's folder, or those of one file.

    A network takes its weights from them, and a step cell everything, whatever its layout.
    """
    return _loaded(read_ranks(Path(ckpt_file_name)), net, ckpt_file_name)


def load_segmented_checkpoints(
    ckpt_file_dir: AnyPath, net: Network | None = None
) -> dict[str, Array]:
    """As `load_checkpoint`, for a folder of files that each hold some of the tensors."""
    return _loaded(read_segments(Path(ckpt_file_dir)), net, ckpt_file_dir)


def load_param_into_net(
    net: Network, parameter_dict: Mapping[str, ArrayLike], strict_load: bool = False
) -> tuple[list[str], list[str]]:
    """Loads the names that both have. Returns those only in `net`, and those only in the mapping.

    Names match exactly, whatever `strict_load` says. A step cell needs all that it saved.
    """
    checks.flag(strict_load, "strict_load")
    cell, tensors = unwrap(net)[0], {name: np.asarray(v) for name, v in parameter_dict.items()}
    if isinstance(cell, TrainOneStepCell):
        _load(net, tensors, None)
        return [], []
    parameters = cell.parameters_dict()
    shared = {name: parameter.shape for name, parameter in parameters.items() if name in tensors}
    _require(tensors, shared, "use the model that was saved", None)
    for name in shared:
        parameters[name].set_data(tensors[name])
    return [n for n in parameters if n not in shared], [n for n in tensors if n not in shared]


def _counters(step: TrainOneStepCell) -> dict[str, Array]:
    counters = {"global_step": np.array(step.optimizer.global_step)}
    if isinstance(step, TrainOneStepWithLossScaleCell):
        counters["scale_sense"] = step.scale_sense.asnumpy()
        if isinstance(rule := step.loss_scaling_manager, DynamicLossScaleUpdateCell):
            counters["cur_iter"] = np.array(rule.cur_iter)
            counters["last_overflow_iter"] = np.array(rule.last_overflow_iter)
    return counters


def _loaded(tensors: dict[str, Array], net: Network | None, file: AnyPath) -> dict[str, Array]:
    if net is not None:
        _load(net, tensors, file)
    return {name: as_tensor(array) for name, array in tensors.items()}


def _load(net: Network, tensors: Mapping[str, Array], file: AnyPath | None) -> None:
    cell, context = unwrap(net)
    parameters = (stack_of(net).core if isinstance(cell, GradientCell) else cell).parameters_dict()
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    _require(tensors, shapes, "use the model that was saved", file)
    for name in tensors.keys() - shapes.keys() - set(_COUNTERS):
        if name.partition(".")[2] not in shapes:  # else it is optimizer state
            problem = "is not in the network; use the model that was saved"
            raise InputError(problem, key=name, file=file)
    if isinstance(cell, TrainOneStepCell):
        with using(context):
            _resume(cell, tensors, file)
        parameters = {name: p for name, p in parameters.items() if p not in cell.runner.copies}
    for name, parameter in parameters.items():
        parameter.set_data(tensors[name])


def _resume(step: TrainOneStepCell, tensors: Mapping[str, Array], file: AnyPath | None) -> None:
    """A run without loss scaling can go on with it, from the step cell's own first scale."""
    keys = step.optimizer.state_names
    shapes = {f"{key}.{p.name}": p.shape for p in step.weights for key in keys}
    fix = "use the optimizer that was saved, or load into the network for the weights alone"
    counters = [name for name in _counters(step) if name in tensors or name == "global_step"]
    _require(tensors, shapes | dict.fromkeys(counters, ()), fix, file)
    step.load_state_dict(tensors)
    step.optimizer.global_step = int(tensors["global_step"])
    if isinstance(step, TrainOneStepWithLossScaleCell) and "scale_sense" in counters:
        step.set_sense_scale(tensors["scale_sense"])
        for name in {"cur_iter", "last_overflow_iter"}.intersection(counters):
            setattr(step.loss_scaling_manager, name, int(tensors[name]))


def _require(
    tensors: Mapping[str, Array],
    shapes: Mapping[str, tuple[int, ...]],
    fix: str,
    file: AnyPath | None,
) -> None:
    for name, shape in shapes.items():
        if name not in tensors:
            raise InputError(f"is not in the checkpoint; {fix}", key=name, file=file)
        if tensors[name].shape != shape:
            problem = f"was saved with shape {tensors[name].shape}, not {shape}; {fix}"
            raise InputError(problem, key=name, file=file)
