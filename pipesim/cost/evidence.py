"""How far a prediction can be trusted: its error bars, and what no measured run stands behind."""

from __future__ import annotations

import tomllib
from functools import cache
from importlib import resources
from typing import Any

from pipesim.cost.setup import Setup
from pipesim.cost.table import ErrorBars
from pipesim.frameworks import framework_of

UNMEASURED_WIDENING = 2  # an assumption: by its nature no error is known for these
NOTABLE_ATTENTION_GAIN = 1.5


@cache
def evidence() -> dict[str, Any]:
    """What the last fit to the published runs found."""
    file = resources.files("pipesim").joinpath("data", "evidence.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))


def error_bars(setup: Setup) -> ErrorBars:
    calibrated = setup.work.accelerator.calibrated_on_runs > 0
    time = evidence()["calibrated_time_range" if calibrated else "time_range"]
    power = UNMEASURED_WIDENING if _unmeasured(setup) else 1
    (fast, slow), (less, more) = time, evidence()["memory_range"]
    return ErrorBars(time=(fast**power, slow**power), memory=(less**power, more**power))


def notes(setup: Setup) -> tuple[str, ...]:
    device, found = setup.work.accelerator, []
    if unmeasured := _unmeasured(setup):
        found.append(
            f"no measured run stands behind {_listed(unmeasured)}, so the range is doubled"
        )
    if derived := _derived(setup):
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
            "mixture of experts": setup.model.experts > 0,
        }
    )


def _derived(setup: Setup) -> list[str]:
    """What follows from measured constants by formulas that no run has tested."""
    work, device = setup.work, setup.work.accelerator
    measured = evidence()["accelerators"]
    sibling = device.name not in measured and device.based_on in measured
    return _that_apply(
        {
            f"the accelerator {device.name}": sibling and not device.calibrated_on_runs,
            "latent attention": work.model.latent_attention is not None,
            "sliding windows": work.model.sliding_window is not None,
            "fp32": work.dtype == "fp32",
            "ZeRO-2": work.zero == 2,
            "offloading": work.offload > 0,
            "sliced micro-batches": work.interleave_num > 1,
            "tensor parallelism across nodes": setup.tensor_group.port == "network",
            "a pipeline in torch": setup.framework.family == "torch" and setup.ranks > 1,
        }
    )


def _that_apply(conditions: dict[str, bool]) -> list[str]:
    return [name for name, applies in conditions.items() if applies]


def _listed(names: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
