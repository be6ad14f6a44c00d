"""MindSpore's collectives, for a step that the user writes.

That step runs once, for all replicas. Its Tensors are therefore the same on each of them, except
that a gradient is already the sum of theirs.
"""

from __future__ import annotations

from typing import Any

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.functional import shapes
from pipesim.nn.parallel.context import current_context
from pipesim.nn.tensor import RECORDING, as_tensor


class GlobalComm:
    WORLD_COMM_GROUP = "world_group"


class ReduceOp:
    SUM, MAX, MIN, PROD = "sum", "max", "min", "prod"


def init(backend_name: str | None = None) -> None:
    """The devices need no start."""


def check_group(group: str | None) -> None:
    if group not in (None, GlobalComm.WORLD_COMM_GROUP, "hccl_world_group", "nccl_world_group"):
        raise InputError("only the world exists; the context's sizes make the others", key="group")


def get_rank(group: str | None = None) -> int:
    check_group(group)
    return current_context().global_rank


def get_group_size(group: str | None = None) -> int:
    check_group(group)
    return current_context().device_num


class AllReduce:
    """Returns its input: sums of gradients, and flags made from them, are the whole job's."""

    def __init__(self, op: str = ReduceOp.SUM, group: str | None = None) -> None:
        self.op = checks.choice(op, "op", ("sum", "max", "min"))
        check_group(group)

    def __call__(self, x: Any) -> Any:
        _refuse_in_network(type(self).__name__)
        return as_tensor(x)


class AllGather:
    def __init__(self, group: str | None = None) -> None:
        check_group(group)

    def __call__(self, x: Any) -> Any:
        _refuse_in_network(type(self).__name__)
        return shapes.concat([x] * get_group_size())


def _refuse_in_network(name: str) -> None:
    if RECORDING.get() and get_group_size() > 1:
        problem = "cannot stand inside a network, whose replicas are recorded in turn"
        raise InputError(f"{problem}; use TensorParallel, or call it in the step", key=name)
