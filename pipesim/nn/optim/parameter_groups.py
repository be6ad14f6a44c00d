"""Which learning rate and weight decay each of an optimizer's parameters has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.errors import InputError, shown
from pipesim.nn import checks
from pipesim.nn.parameter import Parameter

LearningRate = float | Parameter | Iterable[float] | Callable[[int], float]
Parameters = Iterable[Parameter] | Iterable[Mapping[str, Any]]
Rate = Parameter | tuple[float, ...] | Callable[[int], float]  # fixed, by step, or computed


@dataclass(frozen=True)
class ParameterGroup:
    weight_decay: float
    rate: Rate | None = None  # None: the optimizer's


Member = tuple[Parameter, ParameterGroup]


def read_rate(given: Any) -> Rate:
    """A fixed rate is a `Parameter`, as in MindSpore, so that a loop can set it."""
    if isinstance(given, Parameter) or callable(given):
        rate: Rate = given
        return rate
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(checks.number(value, "learning_rate") for value in given)
    return Parameter(checks.number(given, "learning_rate"), "learning_rate", requires_grad=False)


def rate_after(rate: Rate, steps: int) -> float:
    if not isinstance(rate, tuple):
        return float(rate if isinstance(rate, Parameter) else rate(steps))
    if steps >= len(rate):
        problem = f"lists {len(rate)} steps, and this is step {steps + 1}; list more"
        raise InputError(problem, key="learning_rate")
    return rate[steps]


def read_members(params: Iterable[Any], weight_decay: float) -> list[Member]:
    """The parameters in the order of their gradients, each with its group."""
    members: list[Member] = []
    order: dict[Parameter, int] = {}
    for entry in params:
        if not isinstance(entry, Mapping):  # MindSpore then does not decay a norm's parameters
            is_norm = any(word in _trainable(entry).name for word in ("gamma", "beta"))
            members.append((entry, ParameterGroup(0.0 if is_norm else weight_decay)))
            continue
        checks.mapping(entry, "params", ("params", "lr", "weight_decay", "order_params"), KeyError)
        order |= {parameter: n for n, parameter in enumerate(entry.get("order_params", ()))}
        group = ParameterGroup(
            checks.number(entry.get("weight_decay", weight_decay), "weight_decay"),
            read_rate(entry["lr"]) if "lr" in entry else None,
        )
        if list(entry) != ["order_params"]:
            members += ((_trainable(parameter), group) for parameter in entry["params"])
    listed = {parameter for parameter, _ in members}
    if order and order.keys() != listed:
        raise InputError("must list the parameters of all groups, and no other", key="order_params")
    if not members:
        raise InputError("is empty; pass net.trainable_params()", key="params")
    if len(listed) < len(members):
        raise InputError("lists a parameter twice; keep one", key="params")
    return sorted(members, key=lambda member: order.get(member[0], 0))


def groups_by_name(members: Sequence[Member]) -> dict[str, ParameterGroup]:
    groups = {parameter.name: group for parameter, group in members}
    if len(groups) < len(members):
        problem = "two parameters share a name; take them from one cell's trainable_params()"
        raise InputError(problem, key="params")
    return groups


def _trainable(value: Any) -> Parameter:
    if not isinstance(value, Parameter):
        raise TypeError(f"params: expected net.trainable_params(), which has no {shown(value)}")
    return value
