"""The gradient reducers. In a step cell they say how to reduce, and the devices do it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipesim.errors import InputError, shown
from pipesim.nn import checks
from pipesim.nn.parallel.communication import check_group
from pipesim.nn.parallel.context import ParallelContext, current_context
from pipesim.nn.parameter import Parameter
from pipesim.nn.tensor import as_tensor
from pipesim.runtime.devices import Grid
from pipesim.runtime.messages import fusion
from pipesim.runtime.messages.lockstep import Group, Lockstep
from pipesim.runtime.messages.transport import InProcessTransport
from pipesim.runtime.plan import Bucket
from pipesim.runtime.precision import Array, like, wide, wide_dtype


class DistributedGradReducer:
    """Sums gradients over the replicas and, with `mean`, divides by `degree`.

    Left out, `mean` follows `gradients_mean`, and `degree` is the number of replicas.
    """

    def __init__(
        self,
        parameters: Iterable[Parameter],
        mean: bool | None = None,
        degree: int | None = None,
        fusion_type: int = 1,
        group: str | None = None,
    ) -> None:
        check_group(group)
        if degree is not None and (type(degree) is not int or degree < 1):
            raise InputError(f"expected an int such as 2, not {shown(degree)}", key="degree")
        self.parameters = tuple(parameters)
        self.mean = None if mean is None else checks.flag(mean, "mean")
        self.degree = degree
        self.fusion_type = checks.whole(fusion_type, "fusion_type", low=0)

    def factor(self, replicas: int, context: ParallelContext) -> float:
        """What the sum is multiplied by."""
        is_mean = context.gradients_mean if self.mean is None else self.mean
        return 1 / (self.degree or replicas) if is_mean else 1.0

    def buckets(self, sizes_bytes: Mapping[str, int], context: ParallelContext) -> list[Bucket]:
        """Fuses parameters, given in the model's order. Buckets come in the backward's order."""
        names = list(sizes_bytes)
        ids = {p.name: p.comm_fusion for p in self.parameters}
        if not context.zero and len(set(ids.values())) > 1:
            numbers = [ids.get(name, 0) for name in names]
        elif not context.zero and self.fusion_type != 1:
            numbers = [0] * len(names)
        elif context.bucket_mib is None:
            numbers = np.searchsorted(context.bucket_ends or (), range(len(names))).tolist()
        else:
            numbers = _fill_from_the_end(list(sizes_bytes.values()), context.bucket_mib * 2**20)
        buckets: dict[int, Bucket] = {}
        for name, number in zip(reversed(names), reversed(numbers), strict=True):
            buckets[number] = (*buckets.get(number, ()), name)
        return list(buckets.values())

    def __call__(self, grads: Sequence[Any]) -> Any:
        """Takes one list of gradients for each replica, and returns each replica's result.

        A plain list is the sum over the context's replicas, as `value_and_grad` returns it, so it
        is only divided.
        """
        context = current_context()
        if len(grads) and isinstance(grads[0], (list, tuple)):
            return self._reduced(grads, self.factor(len(grads), context))
        if context.is_compiled and self.mean is None:  # `gradients_mean` has acted already
            return self._reduced([grads], 1.0)[0]
        replicas = max(1, context.device_num // context.pipeline_stages)
        return self._reduced([grads], self.factor(replicas, context))[0]

    def _reduced(self, grads: Sequence[Sequence[ArrayLike]], factor: float) -> list[Any]:
        if any(len(own) != len(self.parameters) for own in grads):
            raise InputError(f"each replica must give {len(self.parameters)} arrays", key="grads")
        devices, context = Grid(dp=len(grads)).devices, current_context()
        results = [[np.array(gradient) for gradient in own] for own in grads]
        with Lockstep(InProcessTransport(), devices) as lockstep:
            for device, own in zip(devices, results, strict=True):
                group = Group(devices, device.replica)
                lockstep.submit(device, self._reduce(own, group, factor, context.reduces_in_fp32))
        return [tuple(map(as_tensor, own)) for own in results]

    async def _reduce(self, own: list[Array], group: Group, factor: float, in_fp32: bool) -> None:
        sent = {
            str(n): wide(own[n]) if in_fp32 else own[n]
            for n, parameter in enumerate(self.parameters)
            if not parameter.layerwise_parallel
        }
        for n, total in (await fusion.all_reduce(group, sent, "reduce")).items():
            own[int(n)] = like(total * factor, own[int(n)])


def _fill_from_the_end(sizes_bytes: list[int], limit_bytes: float) -> list[int]:
    """Only a parameter that has a bucket to itself may exceed the limit."""
    numbers, number, filled = [], 0, 0
    for size_bytes in reversed(sizes_bytes):
        if filled + size_bytes > limit_bytes:
            number, filled = number + 1, 0
        numbers.append(number)
        filled += size_bytes
    return numbers[::-1]


class PipelineGradReducer:
    """Divides accumulated gradients by `scale_sense`, and clears them. It does not communicate.

    `value_and_grad` adds into `accu_grads`. With `opt_shard`, the argument is used instead.
    """

    def __init__(
        self,
        parameters: Iterable[Parameter],
        scale_sense: float = 1.0,
        opt_shard: bool | None = None,
    ) -> None:
        self.parameters = tuple(parameters)
        self.scale_sense = checks.number(scale_sense, "scale_sense", positive=True)
        follows = current_context().enable_parallel_optimizer
        self.opt_shard = follows if opt_shard is None else checks.flag(opt_shard, "opt_shard")
        self.accu_grads = tuple(map(_accumulator, self.parameters))
        self._clear()

    def _clear(self) -> None:
        """Replaces the contents, since multiplying by 0 would turn an inf into a lasting NaN."""
        for buffer in self.accu_grads:
            buffer.read_from(partial(np.zeros, buffer.shape, buffer.dtype))

    def __call__(self, grads: Sequence[ArrayLike]) -> tuple[Array, ...]:
        if len(grads) != len(self.parameters):
            raise InputError(f"got {len(grads)}; pass {len(self.parameters)} arrays", key="grads")
        sums: Sequence[ArrayLike] = grads if self.opt_shard else self.accu_grads
        scaled = tuple(as_tensor(np.asarray(total) / self.scale_sense) for total in sums)
        self._clear()
        return scaled


def _accumulator(parameter: Parameter) -> Parameter:
    """A parameter has one buffer, whichever reducer reads it. It takes no memory while empty."""
    if parameter.accu_grad is None:
        name, dtype = f"accu_grads.{parameter.name}", wide_dtype(parameter.dtype)
        parameter.accu_grad = Parameter(0, name, False, shape=parameter.shape, dtype=dtype)
    return parameter.accu_grad
