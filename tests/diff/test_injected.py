"""Each fault, injected into a real pipelined step and found from the dumps alone."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import pipesim
from pipesim import nn
from pipesim.diff.diagnose import diagnose
from pipesim.resolve import simulate_scenario
from pipesim.runtime.messages.transport import InProcessTransport
from pipesim.verification.checks import Unsplit
from pipesim.verification.twin import twin_of

MICROBATCHES, DP = 4, 2
SCENARIO = {
    "model": {"preset": "llama3-8b", "layers": 3, "tied_embeddings": True},
    "cluster": {"accelerator": "h100", "devices": 3 * DP},
    "parallel": {"pp": 3, "zero": 0},
    "training": {"seq_len": 8, "global_batch": MICROBATCHES * DP},
    "schedules": "1f1b",
}


class DividesAtBoundaries(InProcessTransport):
    def send(self, source, target, tag, array):
        divided = (array / MICROBATCHES).astype(array.dtype)
        super().send(source, target, tag, divided if tag.purpose == "gradient" else array)


class SkipsTiedExchange(InProcessTransport):
    def collective(self, call, arrays):
        return arrays if call.purpose == "tied" else super().collective(call, arrays)


class AveragesAgain(InProcessTransport):
    def collective(self, call, arrays):
        results = super().collective(call, arrays)
        return [result / DP for result in results] if call.purpose == "reduce" else results


class Overwrites(InProcessTransport):
    """The gradients that reach the first stage, for these micro-batches."""

    def __init__(self, value, microbatches=range(MICROBATCHES)):
        super().__init__()
        self.value, self.microbatches = value, microbatches

    def send(self, source, target, tag, array):
        is_hit = tag[:2] == ("gradient", 0) and tag.microbatch in self.microbatches
        super().send(source, target, tag, np.full_like(array, self.value) if is_hit else array)


@pytest.fixture(scope="module")
def twin():
    twin = twin_of(simulate_scenario(pipesim.load(SCENARIO), "fast")[0], dtype=np.float32)
    return replace(twin, labels=np.roll(twin.tokens, -1, axis=1))


def gradients_of(twin, dtype, cell=nn.TrainGradAccuStepCell, mean=True, **options):
    """A step as MindSpore's users write it; the last stage dumps its own tied copy."""
    network = twin.network()
    network.to_float(dtype)
    piped = nn.PipelineCell(nn.WithLossCell(network, nn.CrossEntropyLoss()), MICROBATCHES)
    nn.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel",
        device_num=3 * DP,
        pipeline_stages=3,
        gradients_mean=mean,
    )
    try:
        step = cell(piped, nn.SGD(network.trainable_params()), gradient_dtype=dtype, **options)
        step(twin.tokens, twin.labels)
    finally:
        nn.reset_auto_parallel_context()
    run = step.execution
    head = run.reports[run.grid.devices[-1]].gradients["embedding.weight"].array
    return run.gradients | {"head.weight": head}


@pytest.fixture
def diagnosed(twin, tmp_path):
    save_file(Unsplit(twin).step().gradients, tmp_path / "reference.safetensors")

    def run(dtype, parts=None, **fault):
        with np.errstate(all="ignore"):
            np.savez(tmp_path / "candidate.npz", **gradients_of(twin, dtype, **fault))
        scenario = pipesim.load(SCENARIO, {"training.dtype": dtype})
        files = tmp_path / "reference.safetensors", tmp_path / "candidate.npz"
        return diagnose(*files, scenario, microbatches=parts)

    return run


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("fault", "kind", "ratio"),
    [
        ({"cell": nn.TrainOneStepCell}, "microbatches_summed", MICROBATCHES),
        ({"mean": False}, "dp_division_missing", DP),
        ({"transport": AveragesAgain()}, "dp_division_extra", 1 / DP),
        ({"transport": DividesAtBoundaries()}, "stage_boundary", MICROBATCHES**-2),
        ({"sens": 1024 / MICROBATCHES}, "loss_scale", 1024),
        ({"transport": SkipsTiedExchange()}, "tied", None),
        ({"transport": Overwrites(0)}, "missing", 0),
        ({"transport": Overwrites(np.inf, [2])}, "not_finite", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_fault_is_named(diagnosed, dtype, fault, kind, ratio):
    findings = diagnosed(dtype, **fault).findings
    assert {finding.kind for finding in findings} == {kind}
    assert findings[0].ratio == (ratio and pytest.approx(ratio, rel=0.02))


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_a_correct_run_raises_no_alarm(diagnosed, dtype):
    diagnosis = diagnosed(dtype)
    assert diagnosis.findings == ()
    assert diagnosis.largest_error > diagnosis.tolerance / 1000


def test_lost_microbatches_are_named_with_their_stage(diagnosed, twin, tmp_path):
    (parts := tmp_path / "parts").mkdir()
    rows = np.arange(len(twin.tokens)).reshape(DP, MICROBATCHES)
    for number, own in enumerate(rows.T):
        part = replace(twin, tokens=twin.tokens[own], labels=twin.labels[own])
        save_file(Unsplit(part).step().gradients, parts / f"{number}.safetensors")
    diagnosis = diagnosed("fp32", parts, transport=Overwrites(0, [0, 1, 2]))
    finding = diagnosis.findings[0]
    assert (finding.cause, diagnosis.stages_of(finding)) == (
        "micro-batches 0, 1, 2 are missing",
        [0],
    )
