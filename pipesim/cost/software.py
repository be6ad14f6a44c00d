"""What a job's choice of software changes: its release, compiling, graphs and FP8's recipe."""

from __future__ import annotations

from typing import Any, NamedTuple

from pipesim.spec.job import Workload
from pipesim.spec.profiles import Framework

MOST_YEARS = 1.5  # no trend is carried further from a profile's own release
CUDNN_IN_TORCH = "2025-08"
COMPILED_LAUNCH_SHARE = 0.5  # an estimate: generated code launches without autograd's Python


class Recipe(NamedTuple):
    """Of one cast to FP8."""

    reads: int
    launches: int
    row_multiple: int  # an expert's rows are padded to this


FP8_RECIPES = {
    "delayed": Recipe(1, 1, 16),
    "tensorwise": Recipe(2, 2, 16),  # it finds the maximum first
    "blockwise": Recipe(1, 1, 16),
    "mxfp8": Recipe(1, 2, 32),  # its scales are rearranged for the tensor cores
}


def as_run(framework: Framework, work: Workload) -> Framework:
    launch_us, traffic = framework.launch_us, framework.elementwise_traffic
    changes: dict[str, Any] = {}
    if work.compile and framework.family == "torch":
        launch_us, traffic = COMPILED_LAUNCH_SHARE * launch_us, framework.compiled_traffic
        changes["fused_gate"] = True
    if "full_iteration" in work.cuda_graphs:
        launch_us = 0.0
        changes |= {"pass_us": 0.0, "message_us": 0.0}
    age_years = _years(framework.release) - _years(work.release or framework.release)
    if not changes and not age_years:
        return framework
    if framework.family == "torch" and (work.release or "") >= CUDNN_IN_TORCH:
        changes["native_attention"] = True
    age_years = min(max(age_years, -MOST_YEARS), MOST_YEARS)
    traffic *= (
        framework.yearly_traffic**age_years if traffic == framework.elementwise_traffic else 1
    )
    launch_us *= framework.yearly_overhead ** max(age_years, 0)
    changes |= {"launch_us": launch_us, "elementwise_traffic": traffic}
    return framework.model_copy(update=changes)


def graphed_modules(work: Workload) -> frozenset[str]:
    """Dispatch and the experts can be captured only where padding fixes their shapes."""
    named = frozenset[str](work.cuda_graphs)
    if "moe" in named and not work.expert_padding:
        return named - {"moe"} | {"moe_router", "moe_preprocess"}
    return named


def _years(month: str) -> float:
    return int(month[:4]) + int(month[5:]) / 12
