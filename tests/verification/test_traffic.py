"""The bytes that a twin really moves are those that the cost model charges for it."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import pipesim
from pipesim.nn.decoder.assembly import step_of
from pipesim.resolve import simulate_job
from pipesim.verification.twin import twin_of
from tests.traffic import step_traffic

SMALL = {
    "model": {"preset": "llama3-8b", "layers": 4},
    "cluster": {"accelerator": "h100", "devices": 8},
    "parallel": {"pp": 2, "tp": 2, "zero": 0, "sequence_parallel": False},
    "training": {"framework": "mindspore", "seq_len": 64, "global_batch": 8, "dtype": "fp32"},
    "schedules": "1f1b",
}
PURPOSES = {
    "activation": "pipeline",
    "gradient": "pipeline",
    "tensor": "tensor",
    "partial": "tensor",
    "reduce": "data",
    "gather": "data",
    "tied": "tied",
}
SCALARS = {"tokens", "norm", "result"}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"parallel.sequence_parallel": True},
        {"parallel.sequence_parallel": True, "training.recompute": "full"},
        {"parallel.zero": 1, "model.tied_embeddings": True},
        {"parallel.zero": 1, "parallel.zero_threshold_kib": 1},
        {"parallel.zero": 2, "model.tied_embeddings": True, "schedules": "interleaved"},
        {"parallel.zero": 2, "parallel.tp": 1, "parallel.zero_group": 2},
        {"parallel.zero": 3, "training.recompute": "full", "schedules": "zb-v"},
        {"parallel.interleave_num": 2, "training.micro_batch": 2, "training.recompute": [1, 0]},
        {"training.dtype": "bf16", "parallel.zero": 1},
        {"training.dtype": "bf16", "training.framework.fp32_reductions": True},
        {"parallel.sequence_parallel": True, "training.framework.regathers_inputs": True},
        {"parallel.sequence_parallel": True, "training.framework": "megatron"}
        | {"training.framework.vocab_multiple": 1},
        {"model": "gpt3-175b"},
        {"model": "mixtral-8x7b"},
    ],
    ids=str,
)
def test_executed_bytes_are_the_charged_bytes(changes):
    (job,) = pipesim.load(SMALL, changes).jobs
    twin = twin_of(simulate_job(job, "fast"), dtype=np.float32)
    result = simulate_job(replace(job, work=twin.work), "fast")
    step = step_of(result)
    for _ in range(2):  # the first step also gathers the initial weights
        step(twin.tokens, twin.labels)
    moved = Counter()
    for device, _, operation, purpose, size_bytes in step.execution.traffic:
        if purpose in SCALARS:
            assert size_bytes <= 8
        else:
            collective = operation.replace("all_max", "all_reduce")
            moved[device, PURPOSES[purpose], collective] += size_bytes
    charged = step_traffic(result.job, twin.work)
    for device in step.execution.grid.devices:
        own = {flow[1:]: size for flow, size in moved.items() if flow[0] == device}
        assert own == {f[1:]: size for f, size in charged.items() if f.rank == device.rank}, device
