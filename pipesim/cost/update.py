"""The optimizer: its state on a device, and the time of its step."""

from __future__ import annotations

from collections import Counter

from pipesim.cost.buckets import Runs
from pipesim.cost.operators import Tensor
from pipesim.cost.replicas import Replicas
from pipesim.cost.setup import FP32_BYTES, Setup

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_LAUNCHES = 5  # in one step: three products and two sums
HOST_ADAM_BYTES = 28  # read and written for a parameter
HOST_BYTES_PER_S = 25e9  # an estimate: what two sockets sustain, shared by eight devices


def moment_bytes(replicas: Replicas, own: float, layers: Runs) -> float:
    """Of `own` trained parameters. Muon keeps one fp32 momentum for those of its matrices."""
    each = replicas.setup.moment_bytes
    matrices = sum(elements for _, elements in _muon_matrices(replicas, layers))
    return own * each + matrices * (FP32_BYTES - each)


def update_s(replicas: Replicas, own: float, layers: Runs) -> float:
    setup = replicas.setup
    orthogonalising_s = sum(
        elements * _newton_schulz_s(setup, tensor)
        for tensor, elements in _muon_matrices(replicas, layers)
    )
    if setup.work.offload_optimizer:  # gradients go to the host, and weights come back
        copying_s = setup.network.host_copy_s(2 * FP32_BYTES * own)
        return orthogonalising_s + copying_s + own * HOST_ADAM_BYTES / HOST_BYTES_PER_S
    # The state is read and written, and the framework's figure is for three values in fp32.
    state = max(setup.master_bytes, setup.value_bytes) * own + moment_bytes(replicas, own, layers)
    spared = 2 * (3 * FP32_BYTES * own - state)
    moved = max(0.0, own * setup.framework.update_traffic_bytes - spared)
    return orthogonalising_s + setup.kernels.stream_s(moved, 0)


def _muon_matrices(replicas: Replicas, layers: Runs) -> list[tuple[Tensor, float]]:
    """The layers' matrices, each with the elements of its kind that this device updates."""
    if replicas.setup.work.optimizer != "muon":
        return []
    return [
        (tensor, count * repeats * replicas.own_elements(replicas.share([tensor])))
        for block, count in layers
        for tensor, repeats in Counter(block.tensors).items()
        if tensor.whole
    ]


def _newton_schulz_s(setup: Setup, tensor: Tensor) -> float:
    """For one element. Tensor-parallel peers each repeat the work on the whole matrix."""
    short, long = sorted(tensor.whole)
    step_s = sum(
        setup.kernels.matmul_s((short, columns, depth), 2 * short * (short + columns + depth))
        for columns, depth in ((short, long), (short, short), (long, short))
    )
    step_s = max(step_s, NEWTON_SCHULZ_LAUNCHES * setup.launch_s)
    peers = 1 if tensor.partial else setup.work.expert_tp if tensor.routed else setup.work.tp
    return peers * NEWTON_SCHULZ_STEPS * step_s / (short * long)
