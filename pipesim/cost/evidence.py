"""How far a prediction can be trusted: its error bars, and what no measured run stands behind."""

from __future__ import annotations

import tomllib
from functools import cache
from importlib import resources
from typing import Any

from pipesim.cost.setup import Setup
from pipesim.cost.table import ErrorBars
from pipesim.frameworks import framework_of
from pipesim.model.parts import Attending, MlpSpec, MoeSpec
from pipesim.spec.job import Workload

# Powers of the range. They are assumptions: by their nature no error is known for these.
UNMEASURED_WIDENING, UNPAIRED_WIDENING = 2, 1.5
NOTABLE_ATTENTION_GAIN = 1.5


@cache
def evidence() -> dict[str, Any]:
    """What the last fit to the published runs found."""
    file = resources.files("pipesim").joinpath("data", "evidence.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))


def job_kind(work: Workload) -> str:
    """Each kind has its own range."""
    parts = [part for layer in work.model.spec.kinds for part in layer.parts]
    if not all(isinstance(part, (Attending, MlpSpec, MoeSpec)) for part in parts):
        return "hybrid"
    return "experts" if work.model.experts else "dense"


def error_bars(setup: Setup) -> ErrorBars:
    kind, is_calibrated = job_kind(setup.work), setup.work.accelerator.calibrated_on_runs > 0
    fast, slow = evidence()["time_range"]["calibrated" if is_calibrated else kind]
    less, more = evidence()["memory_range"]
    power = UNPAIRED_WIDENING if _is_unpaired(setup) else 1
    power = UNMEASURED_WIDENING if _unmeasured(setup) else power
    return ErrorBars(time=(fast**power, slow**power), memory=(less - 1, more - 1))


def notes(setup: Setup) -> tuple[str, ...]:
    device, found = setup.work.accelerator, []
    if unmeasured := _unmeasured(setup):
        found.append(
            f"no measured run stands behind {_listed(unmeasured)}, so the range of time is doubled"
        )
    elif _is_unpaired(setup):
        kind = {"experts": "expert"}.get(name := job_kind(setup.work), name)
        found.append(
            f"few measured runs have {kind} models on {device.name}, so the range of time is wider"
        )
    derived = [name for name in features(setup) if name not in evidence()["features"]]
    measured = evidence()["accelerators"]
    if device.based_on in measured and not (device.name in measured or device.calibrated_on_runs):
        derived.insert(0, f"the accelerator {device.name}")
    if derived:
        found.append(f"no measured run has {_listed(derived)}, which the model derives from others")
    if _may_use_faster_attention(setup):
        found.append(
            "attention is priced as FlashAttention-2; if your PyTorch uses cuDNN's, as recent "
            "releases do on this chip, set training.framework.native_attention to true"
        )
    if device.calibrated_on_runs:
        runs = device.calibrated_on_runs
        found.append(f"calibrated on {runs} of your runs, so the range holds for runs like those")
    return tuple(found)


def _may_use_faster_attention(setup: Setup) -> bool:
    device, framework = setup.work.accelerator, setup.framework
    is_portable = setup.work.flash_attention and not framework.native_attention
    gain = device.attention_efficiency / device.portable_attention_efficiency
    return framework_of(framework).picks_attention and is_portable and gain > NOTABLE_ATTENTION_GAIN


def _unmeasured(setup: Setup) -> list[str]:
    """What rests on estimates alone."""
    device, framework = setup.work.accelerator, setup.framework
    own = device.calibrated_on_runs > 0
    known_device = own or {device.name, device.based_on} & set(evidence()["accelerators"])
    known_framework = own or {framework.name, framework.based_on} & set(evidence()["frameworks"])
    return _that_apply(
        {
            f"the accelerator {device.name}": not known_device,
            f"the framework {framework.name}": not known_framework,
        }
    )


def _is_unpaired(setup: Setup) -> bool:
    """Whether fewer than two sources have this kind of job on this chip or on its base."""
    device, known = setup.work.accelerator, evidence()["well_measured"][job_kind(setup.work)]
    return not (device.calibrated_on_runs or {device.name, device.based_on} & set(known))


def features(setup: Setup) -> list[str]:
    """What the job has that a measured run may or may not have tested."""
    work = setup.work
    return _that_apply(
        {
            **dict.fromkeys((part.title for part in work.model.spec.parts), True),
            "sparse attention": work.model.indexer is not None,
            "sliding windows": work.model.sliding_window is not None,
            "fp32": work.dtype == "fp32",
            "ZeRO-2": work.zero == 2,
            "offloading": bool(work.offload or work.offload_modules),
            "an offloaded optimizer": work.offload_optimizer,
            "a loss in chunks": work.loss_chunks > 1,
            "Muon": work.optimizer == "muon",
            "frozen layers": work.frozen_layers > 0,
            "sliced micro-batches": work.interleave_num > 1,
            "tensor parallelism across nodes": setup.tensor_group.port == "network",
            "a pipeline in torch": setup.framework.family == "torch" and setup.ranks > 1,
        }
    )


def _that_apply(conditions: dict[str, bool]) -> list[str]:
    return [name for name, applies in conditions.items() if applies]


def _listed(names: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
